import dataclasses
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper
from toys import TINY, Bandit, Constant, Slider, assert_close, stored

import ddpg_jax as dj
from ddpg_jax.envs import resolve

Spec = dj.BoundedArraySpec
BOX_TASKS = {
    "Pendulum-v1": 200,
    "MountainCarContinuous-v0": 999,
    "PointRobot-misc": 100,
    "Reacher-misc": 100,
    "Swimmer-misc": 500,
}


@pytest.mark.parametrize("name", BOX_TASKS)
def test_every_gymnax_box_task_trains_by_name_or_as_an_object(name, count_compiles):
    config = TINY.replace(steps=4000, noise_scale=0.01, warmup_steps=0, actor_lr=0)
    by_name = dj.train(name, config, 0)
    env, params = gymnax.make(name)
    with count_compiles() as compiles:
        np.testing.assert_array_equal(dj.train(env, config, 0).returns, by_name.returns)
    assert compiles == []
    assert np.isfinite(by_name.returns).all()
    assert np.flatnonzero(stored(by_name)["outcome"][::4])[0] == BOX_TASKS[name] - 1
    obs, _ = env.reset(jax.random.key(0), params)
    assert env.action_space(params).contains(by_name.policy(obs))


def test_env_params_reach_training_evaluation_and_the_action_bounds():
    def run(**changes):
        params = {"g": 10, "max_torque": 2, "max_steps_in_episode": 200} | changes
        return dj.train("Pendulum-v1", TINY.replace(actor_lr=0, env_params=params), 0)

    kept = stored(run(g=3.5, max_torque=7, max_steps_in_episode=25))
    (_, sin, speed), torque = kept["obs"].T, kept["action"][:, 0]
    expected = np.clip(speed + 0.05 * (1.5 * 3.5 * sin + 3 * torque), -8, 8)
    np.testing.assert_allclose(kept["next_obs"][:, 2], expected, atol=1e-4)
    assert 6 < abs(torque).max() <= 7
    assert np.count_nonzero(kept["outcome"]) == 400 // 25
    # The actor never changes, so only evaluation's own use of the parameters can differ.
    assert run(g=0).returns[-1] != run().returns[-1]
    assert -17 < run(max_steps_in_episode=1).returns[-1] < 0


def test_a_wrapper_is_not_bypassed():
    class Bonus(GymnaxWrapper):
        def step(self, *args):
            obs, state, reward, *rest = self._env.step(*args)
            return obs, state, reward + 100, *rest

    env = Bonus(LogWrapper(gymnax.make("Pendulum-v1")[0]))
    kept = stored(dj.train(env, TINY.replace(env_params={"max_steps_in_episode": 10}), 0))
    assert (kept["reward"] > 80).all()
    assert np.count_nonzero(kept["outcome"]) == 40
    assert abs(kept["next_obs"] - kept["obs"])[:, :2].max() < 0.5  # Never a reset's observation.


def test_environments_compare_by_value_at_the_time_of_the_call():
    env = Bandit(best=np.array([0.1, 15]))
    before = resolve(env)
    assert before == resolve(Bandit(best=np.array([0.1, 15])))
    env.best = np.array([0.2, 15])
    assert resolve(env) != before
    assert before.env.best[0] == 0.1


@dataclasses.dataclass
class Shaped(Slider):
    """The slider, with every array in one given shape."""

    shape: Any = ()

    def observation_spec(self, params):
        return Spec(self.shape, np.float32)

    def action_spec(self, params):
        return Spec(self.shape, np.float32, -1, 1)

    def observe(self, x, params):
        return x.reshape(self.shape)

    def step(self, key, x, action, params):
        assert action.shape == self.shape
        step = super().step(key, x, action.reshape(1), params)
        return step._replace(reward=step.reward.reshape(self.shape))


def test_scalars_and_vectors_of_one_are_the_same_run():
    scalar, vector = (dj.train(Shaped(shape), TINY.replace(steps=80), 0) for shape in [(), (1,)])
    assert_close(scalar.state.agent.learner, vector.state.agent.learner)
    assert (scalar.policy(0.5).shape, vector.policy([0.5]).shape) == ((), (1,))
    assert scalar.policy(np.zeros(7)).shape == scalar.q(np.zeros(7), np.zeros(7)).shape == (7,)


class Nested(dj.Environment):
    """Shows a bit, in the midst of other types, and pays for a matrix of actions that match it."""

    def observation_spec(self, params):
        pixels, count = Spec((2, 2), np.uint8), Spec((), np.int32, 0)
        return {"bit": Spec((), bool), "rest": (pixels, {"n": count, "x": Spec((1,), np.float64)})}

    def action_spec(self, params):
        return Spec((2, 3), np.float64, -1, [1, 2, 3])

    def reset(self, key, params):
        bit, pixels = jax.random.bernoulli(key), jnp.full((2, 2), 255, jnp.uint8)
        return {"bit": bit, "rest": (pixels, {"n": 7, "x": np.ones(1)})}, bit

    def step(self, key, bit, action, params):
        assert action.shape == (2, 3)
        return dj.Step(*self.reset(key, params), jnp.where(bit, 1, -1) * action.mean(), True)


def test_nested_observations_of_any_dtype_and_matrix_actions_train():
    env = Nested()
    run = dj.train(env, TINY.replace(steps=4000), 0)
    obs, bits = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 8), None)
    best = np.where(bits[:, None, None], np.ones((2, 1)) * [1, 2, 3], -1)
    np.testing.assert_allclose(run.policy(obs), best, atol=0.3)


def changed(**methods):
    return type("Changed", (Constant,), methods)()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v0", "Did you mean 'Pendulum-v1'"),
        ("CartPole-v1", "continuous actions"),
        (Constant, "env must be"),
        (Bandit(high=(1, np.inf)), "dimension 1 is unbounded.*finite minimum and maximum"),
        (Bandit(low=(np.finfo(np.float32).min, 0)), "dimension 0 is unbounded"),
        (
            changed(reset=lambda *_: (jnp.zeros(3), 0)),
            r"observation is declared with shape \(1,\), but has shape \(3,\)",
        ),
        (
            changed(observation_spec=lambda *_: {"x": Spec((1,), np.float32)}),
            "observation is declared as.*'x'",
        ),
        (
            changed(step=lambda *_: dj.Step(jnp.zeros(()), 0, 1, False)),
            r"declared with shape \(1,\), but has shape \(\)",
        ),
        (changed(step=lambda *_: dj.Step(jnp.zeros(1), 0, jnp.ones(2), False)), r"reward.*\(2,\)"),
        (changed(step=lambda *_: dj.Step(jnp.zeros(1), jnp.ones(2), 1, False)), "state has shape"),
    ],
)
@pytest.mark.parametrize("run", [dj.train, dj.sweep])
def test_a_bad_environment_is_refused_before_any_compile(run, env, message, count_compiles):
    import ddpg_jax.envs.gymnax  # noqa: F401 (its import compiles)

    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        run(env, TINY)
    assert not {"jit(_run)", "jit(init)", "jit(advance)", "jit(evaluate)"} & set(compiles)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_torqe": 1}, "Did you mean 'max_torque'"),
        ({"g": "9.8"}, "env_params.g must be a number"),
        ({"g": np.nan}, "env_params.g must be a number"),
        ({"g": [1, 2]}, r"env_params.g must have shape \(\)"),
        ({"max_torque": np.inf}, "dimension 0 is unbounded"),
        ({"max_torque": -1}, "minimum <= maximum"),
    ],
)
def test_bad_env_params_are_refused(params, message):
    with pytest.raises(dj.InputError, match=message):
        dj.train("Pendulum-v1", TINY.replace(env_params=params), 0)
