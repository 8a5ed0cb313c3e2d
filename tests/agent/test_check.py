"""`check` passes valid environments, and says what is wrong with the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from host_toys import AgentsWalk, DmWalk, Lab, Unseeded, Walk, changed
from toys import Constant, Slider

import ddpg_jax as dj
from ddpg_jax.cli import main


def in_jax(step=None, **methods):
    steps = {"step": lambda self, key, time, action, params: step(time, action)} if step else {}
    return type("Changed", (Constant,), methods | steps)()


@pytest.mark.parametrize(
    "env",
    [
        *["CardGame-v0", "Pendulum-v1", Slider(), Walk, DmWalk, AgentsWalk],
        *["gymnasium:Blackjack-v1", "gymnasium:Hopper-v5", "dm_control:pendulum-swingup"],
        "playground:CartpoleBalance",
        "brax:inverted_pendulum",
        "CartPole-v1",
    ],
)
@pytest.mark.slow
def test_a_valid_environment_passes(env):
    report = dj.check(env)
    assert "is ready to train" in report
    assert "will not repeat" not in report


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            in_jax(lambda time, action: dj.Step(jnp.zeros(1), time, 1 if action[0] else 0, False)),
            r"TracerBoolConversionError under jit at .*test_check.py:\d+.*jnp.where",
        ),
        (
            in_jax(lambda time, action: dj.Step(np.sin(action), time, 0, False)),
            "jax.numpy in place of NumPy",
        ),
        (
            in_jax(
                lambda time, _: dj.Step(jnp.zeros(1), time, np.random.default_rng().random(), False)
            ),
            "Take all randomness from `key`",
        ),
        (
            in_jax(
                lambda time, action: dj.Step(
                    jax.pure_callback(np.sin, action, action), time, 0, False
                )
            ),
            "under vmap",
        ),
        (
            in_jax(lambda time, _: dj.Step(jnp.zeros(2), time, 0, False)),
            r"declared with shape \(1,\), but has shape \(2,\)",
        ),
        (
            in_jax(observation_spec=lambda *_: dj.BoundedArraySpec((1,), np.float32, 1, 2)),
            r"observation breaks its spec after reset: .* must lie in \[1.0, 2.0\]",
        ),
        (
            in_jax(lambda time, _: dj.Step(jnp.log(2 - time)[None], time + 1, 1 / time, False)),
            "after step 3: It is not finite.\n- A reward was inf",
        ),
        (changed(observation_space=spaces.Box(-9, 9, (2,), np.int32)), "must have dtype int32"),
        (
            changed(observation_space=spaces.Box(-3, 3, (2,), np.float64)),
            "after step 4.* must lie in",
        ),
        (Lab(raise_at_step=5), r"ZeroDivisionError in step at .*host_toys.py:\d+: the solver"),
    ],
)
@pytest.mark.without_nan_check
def test_a_fault_is_named(env, message):
    with pytest.raises(dj.InputError, match=f"(?s)needs fixing:.*{message}"):
        dj.check(env)


def test_what_is_allowed_but_doubtful_gets_a_note():
    endless = in_jax(
        lambda time, _: dj.Step(jnp.zeros(1), time, 0, False), time_limit=lambda *_: 10**5
    )
    for words in ("no episode ended", "began alike", "no reward"):
        assert words in dj.check(endless)
    assert "will not repeat" in dj.check(Unseeded)
    assert "Note" not in dj.check(Walk)
    with pytest.warns(RuntimeWarning):
        assert "close raised OSError" in dj.check(Lab(on_close="raise"))


def test_an_error_in_the_constructor_is_a_fault_too():
    with pytest.raises(dj.InputError, match="ZeroDivisionError when it was first made"):
        dj.check(lambda: 1 / 0)


def test_the_command_finds_a_module_in_the_working_directory(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_walks.py").write_text(
        "from host_toys import Lab\nsound, bad = Lab(), Lab(nan_at_step=3)"
    )
    monkeypatch.chdir(tmp_path)
    assert main(["check", "my_walks:sound"]) == 0
    assert "Parameters: pay." in capsys.readouterr().out
    assert main(["check", "my_walks:bad"]) == 2
    assert "A reward was nan" in capsys.readouterr().err
