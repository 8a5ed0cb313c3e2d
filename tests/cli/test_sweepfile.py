import collections
import json

import jax
import pytest
from toys import ROOT

import ddpg_jax as dj
from ddpg_jax.cli import main, sweepfile

CLEAN = """\
env: Pendulum-v1
config:
  steps: 1000000
  noise_correlation: null
  normalize_observations: false
  env_params:
    m: 2
space:
  actor_lr: [0.0003, 0.001]
  hidden: [[8], [8, 8]]
  env_params.g: [5, 9.8]
seeds: 3
"""
EXPECTED = {
    "env": ["Pendulum-v1"],
    "config": {
        "steps": 10**6,
        "noise_correlation": None,
        "normalize_observations": False,
        "env_params.m": 2,
    },
    "space": {"actor_lr": (3e-4, 1e-3), "hidden": ((8,), (8, 8)), "env_params.g": (5, 9.8)},
    "seeds": (0, 1, 2),
}
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12)
)
FIELDS = ["tau", "gamma", "actor_lr", "critic_lr", "noise_scale"]
HUGE = "".join(f"  {name}: {[i / 1000 for i in range(1000)]}\n" for name in FIELDS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("0.0003", "3e-4").replace("1000000", "1e6"),
        CLEAN.replace("0.0003", "'3E-4'").replace("1000000", "1_000_000").replace("0.001", ".001"),
        CLEAN.replace("null", "None").replace("false", "No"),
        CLEAN.replace("seeds: 3", "seeds:\n- 0  # first\n- 1\n- 2"),
        CLEAN.replace("env_params.g:", "env_params:\n    g:").replace(":\n    m", ".m"),
        CLEAN.replace("[[8], [8, 8]]", "[[&w 8], [*w, *w]]"),
        CLEAN.replace("  steps: 1000000", "  <<: {steps: 1e6, noise_correlation: 0.5}"),
        CLEAN.replace("env: Pendulum-v1\n", "---\n").replace(
            "seeds", "  env: [Pendulum-v1]\nseeds"
        ),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN + "search: null",
        CLEAN + "search:",
        CLEAN + "search: None",
        CLEAN.replace(", ", ",").replace("m: 2", "m: 2.000"),
    ],
    ids=range(15),
)
def test_a_file_as_people_type_it_reads_as_the_clean_one(content, tmp_path):
    (path := tmp_path / "a.yaml").write_bytes(
        content if type(content) is bytes else content.encode()
    )
    assert sweepfile.read(path) == EXPECTED


MISTAKES = [
    (CLEAN.replace("actor_lr", "actor_rl"), "line 9: Unknown configuration field 'actor_rl'. Did"),
    (CLEAN.replace("seeds", "seed"), "line 12: Unknown key 'seed'. Did you mean 'seeds'"),
    (CLEAN.replace("Pendulum-v1", "Pendulum-v0"), "Did you mean 'Pendulum-v1'"),
    (CLEAN.replace("env_params.g", "env_params.max_sped"), "Did you mean 'max_speed'"),
    (CLEAN + "preset: plane", "line 13: Unknown preset 'plane'. Did you mean 'plain'"),
    (CLEAN + "seeds: 4", "line 13: seeds is given twice, first on line 12"),
    (CLEAN.replace("hidden", "actor_lr"), "line 10: actor_lr is given twice"),
    (CLEAN.replace("space:", "  env_params.m: 3\nspace:"), "env_params.m is given twice"),
    (CLEAN + "tau: 0.1", "line 13: tau belongs under `config` or `space`"),
    (CLEAN.replace("seeds", "  seeds"), "line 12: seeds belongs at the top level"),
    (CLEAN.replace("0.001", "-1"), "line 9: actor_lr must be a number in [0, inf)"),
    (CLEAN.replace("0.001", ".nan"), "line 9: actor_lr must be a number"),
    (CLEAN.replace("0.001", "9" * 400), "line 9: actor_lr must be a number in"),
    (CLEAN.replace("seeds: 3", "  preset: [td3]\npreset: sac"), "preset is given twice"),
    (CLEAN.replace("0.001", "yes"), "line 9: actor_lr must be one number"),
    (CLEAN.replace("0.001", "3e-4"), "line 9: actor_lr lists 0.0003 twice"),
    (CLEAN.replace("0.001", "0,001"), "line 9: actor_lr has the number 001, which is ambiguous"),
    (CLEAN.replace("1000000", "1,000,000"), "line 3: steps has the number 1,000,000"),
    (CLEAN.replace("1000000", "100.000"), "line 3: steps has the number 100.000, which is ambi"),
    (CLEAN.replace("1000000", "1.000.000"), "line 3: steps has the number 1.000.000"),
    (CLEAN.replace("steps: 1000000", "lr_decay_steps: 2.500"), "lr_decay_steps has the number"),
    (CLEAN.replace("seeds: 3", "seeds: 1.000"), "line 12: seeds has the number 1.000"),
    (CLEAN + "search: {final_seeds: 1.000}", "line 13: final_seeds has the number 1.000"),
    (CLEAN.replace("seeds: 3", "  buffer_size: [2,500]"), "line 12: buffer_size has 2,500, which"),
    (CLEAN.replace("seeds: 3", "  warmup_steps: [12,500]"), "warmup_steps has 12,500"),
    (CLEAN.replace("seeds: 3", "  batch_size: {choice: [512, 2,560]}"), "batch_size has 2,560"),
    (CLEAN.replace("[5, 9.8]", "[5, 9,8]"), "line 11: env_params.g has 9,8"),
    (CLEAN.replace("seeds: 3", "  steps: [100, 200]"), "steps is in both config and space"),
    (CLEAN.replace("env_params.g", "env_params.m"), "env_params.m is in both config and space"),
    (CLEAN + "search: grid", "line 13: search must be a dict"),
    (CLEAN.replace("[5, 9.8]", "{uniform: [5, 9]}") + "search: null", "g has a range, so search"),
    (CLEAN.replace("1000000", "[1, 2]"), "line 3: steps must be a whole number"),
    (CLEAN.replace("1000000", "9\n  warmup_steps: 9"), "warmup_steps must be in [0, steps)"),
    (CLEAN.replace("null", ""), "line 4: noise_correlation has no value"),
    (CLEAN.replace("[0.0003, 0.001]", "0.1"), "line 9: actor_lr must be a list"),
    (CLEAN.replace("[[8], [8, 8]]", "[8, 16]"), "line 10: hidden must list at least one width"),
    (CLEAN.replace("[8, 8]", "(8, 8)"), "line 10: hidden needs square brackets"),
    (CLEAN.replace("  steps", "\tsteps"), "Indent with spaces"),
    (CLEAN.replace("9.8]", "9.8"), "from line 11"),
    (CLEAN + "---\n" + CLEAN, "line 13: This is not valid YAML"),
    (CLEAN.replace("1000000", "!!python/object/apply:os.getpid []"), "steps must be a whole"),
    (CLEAN.replace("env: Pendulum-v1", ""), "needs a line such as `env: Pendulum-v1`"),
    (CLEAN + "# caf\udce9\n", "not UTF-8"),
    ("", "needs a line such as"),
    ("env:Pendulum-v1", "line 1: A sweep file must hold lines of the form `name: value`"),
    (CLEAN + "#" * 2**20, "at most 1,048,576 bytes"),
    ("env: " + "[" * 99 + "]" * 99, "nests at most 16 deep"),
    ("env: &a [*a]", "*a is inside the value"),
    (BOMB, "at most 200,000 values"),
    ("env: Pendulum-v1\nspace:\n" + HUGE, "at most 1,000,000 members"),
    (CLEAN.replace("seeds: 3", "seeds: 1e12"), "line 12: seeds must be a whole number"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[m for _, m in MISTAKES])
def test_a_mistake_gives_one_line_with_the_file_and_the_cause(content, message, tmp_path, capsys):
    (path := tmp_path / "a.yaml").write_bytes(content.encode(errors="surrogateescape"))
    assert main(["sweep", str(path), "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(path) in line
    assert message in line
    assert not (tmp_path / "out").exists()


def test_commas_without_spaces_are_read_where_they_can_mean_only_one_thing(tmp_path):
    (path := tmp_path / "a.yaml").write_text("""
        env: Pendulum-v1
        config: {hidden: [256,256], env_params.g: 9.807, env_ranges.m: [1,500]}
        space: {batch_size: [64,128], buffer_size: {integer: [2,500]}}
        seeds: [0,1,2]
    """)
    found = sweepfile.read(path)
    assert list(found["config"].values()) == [(256, 256), 9.807, (1, 500)]
    assert found["space"] == {"batch_size": (64, 128), "buffer_size": {"integer": [2, 500]}}


@pytest.mark.parametrize(
    ("config", "space"),
    [
        ({"tau": 0.1}, {"tau": {"uniform": [0.1, 0.2]}}),
        ({"preset": "sac"}, {"preset": ["td3"]}),
        ({"env_params": {"g": 5}}, {"env_params.g": [9]}),
        ({"env_params.g": 5}, {"env_params": [{"m": 2}]}),
    ],
)
def test_in_python_too_a_change_that_an_axis_would_override_is_refused(config, space):
    with pytest.raises(dj.InputError, match=f"{next(iter(space))} is in both config and space"):
        dj.sweep("Pendulum-v1", config, space)


def foreign(value):
    """In containers that are neither lists nor dicts, as Hydra's are."""
    if isinstance(value, dict):
        return collections.UserDict({name: foreign(item) for name, item in value.items()})
    return collections.UserList(map(foreign, value)) if isinstance(value, list) else value


def test_any_sequence_or_mapping_will_do():
    settings = {"hidden": [8, 8], "extra": {"pair": [1, 2]}, "env_ranges": {"m": [1, 2]}}
    config = dj.Config(**foreign(settings))
    assert jax.tree.flatten(config) == jax.tree.flatten(dj.Config(**settings))
    arguments = {
        "env": ["Pendulum-v1"],
        "config": {"hidden": [8, 8], "env_ranges": {"m": [1, 2]}},
        "space": {"actor_hidden": [[4], [4, 4]], "tau": {"uniform": [0.1, 0.2]}},
        "seeds": [3, 5],
        "search": {"trials": 2},
    }
    first, second = (dj.sweep(**each, dry_run=True) for each in (arguments, foreign(arguments)))
    assert json.dumps(first.plan.as_json()) == json.dumps(second.plan.as_json())


EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.slow
def test_an_example_runs(path, tmp_path):
    steps = "10100" if "warmup_steps" in path.read_text() else "200"
    assert main(["sweep", str(path), "--out", str(tmp_path), "--steps", steps, "--seeds", "2"]) == 0
    runs = dj.load(tmp_path)
    assert (runs.remaining, runs.summary.failure_rate.max()) == (0, 0)
