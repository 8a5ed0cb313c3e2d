import dataclasses
import re
import shlex
from pathlib import Path

import pytest
from toys import Wide, slow

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.cli import main
from ddpg_jax.runs.plan import Plan
from ddpg_jax.sweeps.groups import SHARE_OF_MEMORY, grouped

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
MANY_COMPILES = [
    "coming-from.md",
    "custom-algorithms.md",
    "pretraining.md",
    "index.md",
    "accelerators.md",
    "environments.md",
    "goals.md",
    "host-environments.md",
    "pixels.md",
    "policies.md",
    "playground.md",
    "wrappers.md",
    "own-parts.md",
    "research-code.md",
    "search.md",
    "sweeps.md",
]
COMMAND = re.compile(r"^(?:python3 scripts/run.py )?ddpg-jax (.*)", re.M)


def pages_with(pattern, slow_ones=()):
    names = sorted(name for name, text in PAGES.items() if re.search(pattern, text))
    return [slow(name)[0] if name in slow_ones else name for name in names]


def blocks(language, name):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name], re.S)


@pytest.fixture(autouse=True)
def _in_a_checkout(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", pages_with("```python", ["README.md", *MANY_COMPILES]))
def test_a_pages_examples_run(name):
    exec("\n".join(blocks("python", name)), {"__name__": name})


@pytest.mark.parametrize(
    "name",
    pages_with(
        COMMAND,
        [
            "accelerators.md",
            "environments.md",
            "configuration.md",
            "goals.md",
            "index.md",
            "playground.md",
            "policies.md",
            "pretraining.md",
            "sweeps.md",
        ],
    ),
)
def test_a_pages_commands_run(name):
    for words in map(shlex.split, COMMAND.findall(PAGES[name])):
        shorter = ["--steps", "200"] if words[0] in ("train", "sweep") else []
        assert main([*words, *shorter]) == 0


@pytest.mark.parametrize("name", pages_with("```yaml"))
def test_a_pages_sweep_files_are_accepted(name):
    for text in blocks("yaml", name):
        Path("a.yaml").write_text(text)
        assert main(["sweep", "a.yaml", "--dry-run"]) == 0


def test_every_field_is_documented_with_its_default():
    custom_parts = re.search(r"## What you can replace(.*?)\n## ", PAGES["own-parts.md"], re.S)[1]
    for name, default in dataclasses.asdict(dj.Config()).items():
        has_row = f"| `{name}` | `{default!r}` |" in PAGES["configuration.md"]
        assert has_row or (default is None and f"`{name}`" in custom_parts)


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_source_files_that_a_page_names_exist(name):
    paths = re.findall(r"(\.?\w+/[\w/]+\.(?:py|sh))\b", PAGES[name])
    assert paths
    assert not [x for x in paths if not ((ROOT / x).exists() or (ROOT / "ddpg_jax" / x).exists())]


def test_the_sizing_table_is_the_sweeps_own_estimate():
    rows = re.findall(r"^\|((?: [\d,.]+ \|){9})$", PAGES["accelerators.md"], re.M)
    assert len(rows) == 6
    for row in rows:
        *sizes, megabytes, small, _, _ = map(float, row.replace(",", "").split("|")[:-1])
        observation, action, hidden, batch, steps = map(int, sizes)
        plan = Plan.of(["a"], dj.Config(steps, hidden=(hidden, hidden), batch_size=batch), {}, 1)
        (group,) = grouped(plan, {"a": envs.resolve(Wide(observation, action))})
        assert round(group.footprint.total / 1e6, 1) == megabytes
        assert int(0.75 * SHARE_OF_MEMORY * 16e9 / group.footprint.total) == small
