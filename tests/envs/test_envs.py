import dataclasses
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces
from gymnax.wrappers import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper
from toys import TINY, Bandit, Constant, Slider, assert_close, stored

import ddpg_jax as dj
from ddpg_jax.envs import resolve
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task

Spec = dj.BoundedArraySpec
BOX_TASKS = {
    "Pendulum-v1": 200,
    "MountainCarContinuous-v0": 999,
    "PointRobot-misc": 100,
    "Reacher-misc": 100,
    "Swimmer-misc": 500,
}


@pytest.mark.parametrize("name", BOX_TASKS)
@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


class Proxy:
    """A wrapper with no base class, as many projects write their own."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(vars(self).get("_env"), name)


@pytest.mark.slow
def test_the_five_value_step_tells_a_time_limit_from_a_real_end():
    task = Task(
        resolve(Proxy(LegacyStepAPIWrapper(gymnax.make("CartPole-v1")[0]))).env, Variation({}, {})
    )
    key, step = jax.random.key(0), jax.jit(task.step)
    start = task.reset(key)
    for changes, ends in [({}, [0, 0]), ({"x": 9.0}, [1, 0]), ({"time": 499}, [0, 1])]:
        changes = {
            name: jnp.full_like(getattr(start.state, name), x) for name, x in changes.items()
        }
        episode = start.replace(state=start.state.replace(**changes))
        after, _, *got, _ = step(key, episode, jnp.float32([1, 0]))
        assert got == [bool(end) for end in ends]
        assert_close(after.obs[0], episode.state.x, 0.01)  # Never a reset's observation.

    class Old(Proxy):
        def step(self, *args):
            return *self._env.step(*args)[:4], {}

    with pytest.raises(dj.InputError, match=r"Old\.step gives one `done`"):
        resolve(Old(gymnax.make("CartPole-v1")[0]))


def test_a_wrapper_that_forgets_the_final_observation_is_refused():
    class Scaled(GymnaxWrapper):
        def step(self, *args):
            obs, *rest = self._env.step(*args)
            return 100 * obs, *rest

    with pytest.raises(dj.InputError, match=r"Scaled.step must treat info\['final_observation'\]"):
        dj.train(Scaled(gymnax.make("Pendulum-v1")[0]), TINY, 0)


@pytest.mark.parametrize("attribute", [lambda x: (x, 0), lambda x: np.full(2, x)])
def test_environments_compare_by_value_at_the_time_of_the_call(attribute):
    env = Bandit(best=attribute(1))
    before = resolve(env)
    assert {before} == {resolve(Bandit(best=attribute(1)))}
    env.best = attribute(2)
    assert resolve(env) != before


@pytest.mark.slow
def test_changing_an_environment_later_does_not_reach_an_equal_one():
    class Paid(Constant):
        def step(self, *args):
            return super().step(*args)._replace(reward=self.pay[0])

    first, second = Paid(), Paid()
    first.pay, second.pay = [1], [1]
    dj.sweep(first, TINY, quiet=True)
    first.pay[0] = 2
    assert dj.sweep(second, TINY.replace(batch_size=5), quiet=True).members.final_return[0] == 10


@struct.dataclass
class Params(gymnax.EnvParams):
    inner: Any = None
    limits: Any = None
    size: int = struct.field(pytree_node=False, default=2)


class Handwritten(gymnax.environments.environment.Environment):
    """Pays its nested parameter, with a Dict of observations and a scalar action."""

    @property
    def default_params(self):
        return Params(5, {"pay": 1.0}, jnp.array([-1.0, 1.0]))

    def observation_space(self, params):
        return spaces.Dict({"x": spaces.Box(0, 1, (params.size,)), "time": spaces.Discrete(9)})

    def action_space(self, params):
        return spaces.Box(params.limits[0], params.limits[1], ())

    def reset_env(self, key, params):
        return {"x": jnp.zeros(params.size), "time": 0}, gymnax.EnvState(0)

    def step_env(self, key, state, action, params):
        obs = {"x": jnp.zeros(params.size), "time": state.time + 1}
        return obs, gymnax.EnvState(state.time + 1), params.inner["pay"], False, {}


@pytest.mark.slow
def test_nested_and_array_parameters_can_be_traced():
    def run(pay):
        config = TINY.replace(env_params={"inner.pay": pay, "limits": (pay, 7.0)})
        result = dj.train(Handwritten(), config, 0)
        return result.returns[-1], result.policy({"x": [0, 0], "time": 1}), result.diverged

    with jax.checking_leaks():
        returns, actions, diverged = jax.jit(jax.vmap(run))(np.float32([2, 7, 8, np.nan]))
    assert returns[:2].tolist() == [10, 35]
    assert 2 <= actions[0] <= actions[1] == 7
    assert diverged.tolist() == [False, False, True, True]
    with pytest.raises(dj.InputError, match="size is static"):
        dj.train(Handwritten(), TINY.replace(env_params={"size": 3}), 0)


def test_float64_bounds_hold_exactly():
    env = changed(action_spec=lambda *_: Spec((3,), np.float64, [-0.1, 0.7, 0.1], [0.1, 0.9, 0.1]))
    bounds = Task(env, Variation({}, {})).bounds
    assert (np.float64(bounds.low)[:2] >= [-0.1, 0.7]).all()
    assert (np.float64(bounds.high)[:2] <= [0.1, 0.9]).all()
    assert bounds.low[2] == bounds.high[2] == np.float32(0.1)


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


@pytest.mark.slow
def test_scalars_and_vectors_of_one_are_the_same_run():
    scalar, vector = (dj.train(Shaped(shape), TINY.replace(steps=80), 0) for shape in [(), (1,)])
    assert_close(*(jax.tree.leaves(run.state.agent.learner) for run in (scalar, vector)))
    assert (scalar.policy(0.5).shape, vector.policy([0.5]).shape) == ((), (1,))
    assert scalar.policy(np.zeros(7)).shape == scalar.q(np.zeros(7), np.zeros(7)).shape == (7,)


class Nested(dj.Environment):
    """Shows a bit in each of four types, and pays for a matrix of actions that match them."""

    def observation_spec(self, params):
        pixels, count = Spec((2, 2), np.uint8), Spec((), np.int32, 0)
        return {"bit": Spec((), bool), "rest": (pixels, {"n": count, "x": Spec((1,), np.float64)})}

    def action_spec(self, params):
        return Spec((2, 2), np.float64, -1, [1, 3])

    def reset(self, key, params):
        bits = jax.random.bernoulli(key, shape=(4,))
        pixels = jnp.full((2, 2), jnp.where(bits[1], 255, 3), jnp.uint8)
        rest = {"n": jnp.where(bits[2], 7, 0), "x": jnp.where(bits[3:], 0.1, 0.2)}
        return {"bit": bits[0], "rest": (pixels, rest)}, bits.reshape(2, 2)

    def step(self, key, bits, action, params):
        assert action.shape == (2, 2)
        return dj.Step(*self.reset(key, params), jnp.where(bits, action, -action).mean(), True)


@pytest.mark.slow
def test_nested_observations_of_any_dtype_and_matrix_actions_train():
    env = Nested()
    run = dj.train(env, TINY.replace(steps=12_000, hidden=(32, 32)), 0)
    obs, bits = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 16), None)
    np.testing.assert_allclose(run.policy(obs), np.where(bits, [1, 3], -1), atol=0.4)


def changed(**methods):
    return type("Changed", (Constant,), methods)()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v0", "Did you mean 'Pendulum-v1'"),
        (gymnax.make("Pendulum-v1"), "env must be"),
        (changed(action_spec=lambda *_: {"a": Spec((), np.int32, 0, 1)}), "must be one array"),
        (changed(action_spec=lambda *_: Spec((), np.int32, 0)), "discrete with 2,147,483,648"),
        (changed(observation_spec=lambda *_: (3,)), "described by BoundedArraySpecs"),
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
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        run(env, TINY)
    assert not {"jit(_run)", "jit(init)", "jit(run)", "jit(evaluate)"} & set(compiles)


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
