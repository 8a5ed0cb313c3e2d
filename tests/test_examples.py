"""The scripts in examples/: each is short, resumes exactly, and learns."""

import runpy

import pytest
from toys import ROOT, TINY, assert_same_runs, sweep

import ddpg_jax as dj

EXAMPLES = {path.stem: path for path in sorted((ROOT / "examples").glob("*.py"))}
# The others are sweeps of parts that tests of their own stop and resume.
OF_HOOKS = ["resets", "droq", "tqc", "rnd", "rlpd", "td7_encoder", "fine_tuning"]


class Arguments(Exception):
    """Ends an example at its first sweep."""


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_uses_only_documented_names(name):
    source = EXAMPLES[name].read_text()
    assert len(source.splitlines()) < 40
    assert "ddpg_jax." not in source
    assert "._" not in source.replace("batch._replace", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_HOOKS)
def test_an_example_stops_and_resumes_to_the_same_bits(name, monkeypatch, tmp_path):
    def caught(env, config, space=None, seeds=1, out=None, **options):
        raise Arguments(env, config, space, options)

    with monkeypatch.context() as patch:
        patch.setattr(dj, "sweep", caught)
        patch.setattr(dj, "train", lambda env, _, seed, train=dj.train: train(env, dj.Config(400)))
        with pytest.raises(Arguments) as ended:
            runpy.run_path(str(EXAMPLES[name]))
    env, config, space, options = ended.value.args
    if name == "resets":  # So that there are several resets, before the stop and after it.
        space = {"variant": {"resets": space["variant"]["resets"] | {"extra.period": 300}}}
    config = config.replace(steps=TINY.steps, warmup_steps=80, evals=20, eval_episodes=1)

    def run(**more):
        return sweep(env, config, space, **options, **more)

    stopped = run(out=tmp_path, callback=lambda row: row["step"] > 100)
    assert stopped.remaining
    assert any(tmp_path.glob("checkpoints/*"))
    assert_same_runs(run(out=tmp_path), run())


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_learns(name):
    assert runpy.run_path(str(EXAMPLES[name]))["score"] > (80 if name == "rnd" else -250)
