"""`make` and `Wrapper`, against the environments that they wrap."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import LogWrapper
from host_toys import Walk
from toys import TINY, assert_close, assert_same_bits, stored

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs.card_game import CardGame

KEY = jax.random.key(0)


class Angle(dj.Wrapper):
    """The pendulum's angle and speed, and a reward that is scaled."""

    scale = 2.0

    def observation_spec(self, params):
        return dj.BoundedArraySpec((2,), np.float32)

    def observation(self, obs, state, params):
        return jnp.stack([state.theta, state.theta_dot])

    def step(self, key, state, action, params):
        step = super().step(key, state, action, params)
        return step._replace(reward=self.scale * step.reward)


@as_libraries_expect()
def test_a_made_environment_steps_as_gymnaxs_does():
    (theirs, params), ours = gymnax.make("Pendulum-v1"), dj.make("Pendulum-v1")
    assert isinstance(ours, dj.Environment)
    _, state = start = theirs.reset_env(KEY, params)
    assert_same_bits(ours.reset(KEY, ours.default_params), start)
    inputs = KEY, state, jnp.ones(1), params
    assert_same_bits(tuple(ours.step(*inputs)[:4]), theirs.step_env(*inputs)[:4])
    assert envs.resolve(dj.make(theirs)) == envs.resolve("Pendulum-v1")


def test_a_plain_wrapper_passes_everything_on():
    class Slow(CardGame):
        default_params, costly_reset, step_seconds = {"limit": 7}, True, 2.0

        def time_limit(self, params):
            return params["limit"]

        def render(self, state, params):
            return np.full((1, 1, 3), state)

    wrapped = dj.Wrapper(dj.Wrapper(Slow()))
    assert envs.resolve(wrapped) == envs.resolve(Slow()) != envs.resolve(CardGame())
    assert (wrapped.time_limit(wrapped.default_params), wrapped.step_seconds) == (7, 2.0)
    assert wrapped.render(5, None).tolist() == [[[5, 5, 5]]]
    assert envs.class_name(envs.resolve(wrapped)) == "Wrapper(Wrapper(Slow))"
    wrapped.default_params = {"limit": 9}
    assert (wrapped.default_params, wrapped.env.default_params) == ({"limit": 9}, {"limit": 7})


def test_a_change_to_an_inner_layer_reaches_only_later_runs():
    outer = dj.Wrapper(inner := Angle("Pendulum-v1"))
    before = envs.resolve(outer)
    inner.scale = 3.0
    assert before.env.env.scale == 2.0
    assert envs.resolve(outer) != before
    assert envs.class_name(before) == "Wrapper(Angle(Pendulum))"


@pytest.mark.slow
def test_training_sees_the_wrappers_observation_and_reward_under_the_inner_parameters():
    kept = stored(dj.train(Angle("Pendulum-v1"), TINY.replace(env_params={"g": 3.5}), 0))
    (angle, speed), torque = kept["obs"].T, kept["action"][:, 0]
    expected = np.clip(speed + 0.05 * (1.5 * 3.5 * np.sin(angle) + 3 * torque), -8, 8)
    assert_close(kept["next_obs"][:, 1], expected)
    cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    assert_close(kept["reward"], -2 * cost)


@pytest.mark.parametrize("env", ["gymnasium:Hopper-v5", "dm_control:cheetah-run", Walk])
def test_a_host_environment_is_refused_with_the_way_to_wrap_it(env):
    with pytest.raises(dj.InputError, match=r"host environment.*gymnasium\.make"):
        dj.Wrapper(env)


def test_options_reach_gymnaxs_constructor():
    env = dj.make("DeepSea-bsuite", size=4)
    assert env.observation_spec(env.default_params).shape == (4, 4)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {"gravity": 3}, "could not be made with {'gravity': 3}"),
        ("Pendulum-v2", {"gravity": 3}, "Did you mean 'Pendulum-v1'"),
        (CardGame(), {"cards": 3}, "cards need a name"),
        ("Pendulum-v1", {"randomize": True}, "set `env_ranges`"),
        ("brax:hopper", {"randomize": True}, "must be a function"),
        ("playground:CheetahRun", {"randomize": None}, "must be a function"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("playground:CheetahRun", {"randomize": True}, "These have one: .*Go1Getup"),
                ("playground:CheetahRun+wrap", {}, "Did you mean 'warp'"),
                ("playground:CheetahRun", {"impl": "wrap"}, "Did you mean 'warp'"),
                ("playground:CheetahRun", {"episode_lenght": 3}, "episode_length"),
            ]
        ),
    ],
)
def test_a_wrong_option_is_named(env, options, message):
    with pytest.raises(dj.InputError, match=message):
        dj.make(env, **options)


@pytest.mark.parametrize("wrap", [lambda env: env, LogWrapper], ids=["bare", "logged"])
def test_gymnaxs_info_is_passed_on_without_its_bookkeeping(wrap):
    env = dj.make(wrap(gymnax.make("Snake-misc")[0]))

    @jax.jit
    def first_step(key):
        return env.step(key, env.reset(key, env.default_params)[1], 0, env.default_params)

    assert jax.eval_shape(first_step, KEY).info.keys() == {"length"}
