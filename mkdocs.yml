site_name: ddpg_jax
strict: true
theme: {name: readthedocs, highlightjs: false}
hooks: [docs/site_hooks.py]
exclude_docs: site_hooks.py
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            inherited_members: true
            show_source: false
            filters: ["!^_"]
            separate_signature: true
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - research-code.md
  - own-parts.md
  - custom-algorithms.md
  - pretraining.md
  - sweeps.md
  - search.md
  - Environments:
      [environments.md, host-environments.md, playground.md, wrappers.md, goals.md, pixels.md]
  - policies.md
  - accelerators.md
  - kernels.md
  - coming-from.md
  - benchmarks.md
  - Reference: [configuration.md, algorithms.md, run-folder.md, api.md]
  - Developing: [architecture.md, contributing.md]
