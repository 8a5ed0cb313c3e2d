"""A Playground environment of the user's own, against MuJoCo's C engine on an edited model."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import MjxEnv, State
from mujoco_playground._src.wrapper import Wrapper
from toys import assert_close

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.backends import keys

pytestmark = pytest.mark.slow

FACTORS = ("gravity_scale", "mass_scale", "friction_scale", "damping_scale", "strength_scale")
STEPS = 20
KEY = keys.wrap(keys.root(0))
on_both = pytest.mark.parametrize("impl", ["jax", "warp"])


def model(gravity_scale=1, mass_scale=1, friction_scale=1, damping_scale=1, strength_scale=1):
    """A puck that slides on the floor, and a body for each way to drive a joint and to limit it."""
    limit, mass = f"{-strength_scale} {strength_scale}", f'mass="{mass_scale}"'

    def body(name, settings=""):
        return f"""<body pos="0 0 5"><geom size=".1" {mass} contype="0" conaffinity="0"/>
            <joint name="{name}" type="slide" axis="1 0 0" {settings}/></body>"""

    return mujoco.MjModel.from_xml_string(f"""<mujoco>
        <option gravity="0 0 {-9.81 * gravity_scale}" timestep="0.005"/>
        <default><geom friction="{0.2 * friction_scale}"/></default>
        <worldbody>
            <geom type="plane" size="9 9 1"/>
            <body pos="0 0 .0995"><geom size=".1" {mass}/>
                <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/></body>
            {body("joint", f'actuatorfrcrange="{limit}" damping="{2 * damping_scale}"')}
            {body("tendon")}{body("motor")}{body("servo", f'armature="{mass_scale}"')}
            {body("muscle")}
        </worldbody>
        <tendon><fixed name="t" actuatorfrclimited="true" actuatorfrcrange="{limit}"
            damping="{3 * damping_scale}" armature="{mass_scale}">
            <joint joint="tendon" coef="1"/></fixed></tendon>
        <actuator>
            <position joint="joint" kp="{100 * strength_scale}"/>
            <position tendon="t" kp="{100 * strength_scale}"/>
            <position joint="motor" kp="{100 * strength_scale}" forcerange="{limit}"/>
            <position joint="servo" kp="{5 * strength_scale}"/>
            <muscle joint="muscle" force="{20 * strength_scale}" lengthrange="-1 1"/>
        </actuator></mujoco>""")


class Bench(MjxEnv):
    xml_path, action_size = "", 5
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, impl="jax", naconmax=64, **config):
        config = {"ctrl_dt": 0.005, "sim_dt": 0.005, "episode_length": 9} | config
        super().__init__(ConfigDict(config))
        self._mj_model, self._sizes = model(), {"impl": impl, "naconmax": naconmax}
        self._mjx_model = mjx.put_model(self._mj_model, impl=impl)

    def reset(self, rng):
        data = mjx.make_data(self._mj_model, **self._sizes).replace(qvel=jnp.ones(7).at[1].set(0))
        zero = jnp.float32(0)
        metrics = {"friction": zero, "steps": zero, "first_friction": self.friction()}
        return State(data, jax.random.uniform(rng, (7,)), zero, zero, metrics, {"steps": zero})

    def step(self, state, action):
        data = mjx.step(self._mjx_model, state.data.replace(ctrl=action))
        info = {"steps": state.info["steps"] + 1}  # Only a metric reads it.
        metrics = state.metrics | info | {"friction": self.friction()}
        return state.replace(data=data, obs=data.qvel, metrics=metrics, info=info)

    def friction(self):
        return self._mjx_model.geom_friction[0, 0]


class Doubled(Wrapper):
    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(obs=2 * state.obs)


def slippery(model, keys):
    """A randomiser in Playground's form, which sets every friction to one value."""
    draw = jax.vmap(lambda key: jax.random.uniform(key, minval=0.05, maxval=0.4))
    friction = jax.vmap(lambda value: model.geom_friction.at[:, 0].set(value))(draw(keys))
    axes = jax.tree.map(lambda _: None, model).replace(geom_friction=0)
    return model.replace(geom_friction=friction), axes


def last_step(env, key, factors):
    def step(state, _):
        after = env.step(key, state, jnp.ones(5), factors)
        return after.state, after._replace(state=None)

    played = jax.lax.scan(step, env.reset(key, factors)[1], length=STEPS)[1]
    return jax.tree.map(lambda x: x[-1], played)


@functools.cache
def speeds(impl):
    with jax.default_prng_impl("rbg"):  # Whose keys have four words, and not two.
        env = dj.make(Bench(impl))
    return jax.jit(lambda factors: last_step(env, KEY, factors).obs)


def true_speeds(**factors):
    data = mujoco.MjData(edited := model(**factors))
    data.qvel, data.ctrl = [1, 0, 1, 1, 1, 1, 1], 1
    mujoco.mj_step(edited, data, STEPS)
    return data.qvel


@on_both
@pytest.mark.parametrize("factor", FACTORS)
def test_a_factor_gives_the_physics_of_a_model_that_is_written_so(factor, impl):
    truth = true_speeds(**{factor: 2.5})
    assert abs(truth - true_speeds()).max() > 0.05
    with jax.default_prng_impl("rbg"):
        assert_close(speeds(impl)(dict.fromkeys(FACTORS, 1.0) | {factor: 2.5}), truth, 1e-3)


@on_both
def test_each_episode_of_each_member_has_its_own_model_through_every_wrapper(impl):
    env = dj.Wrapper(dj.make(Doubled(Wrapper(Bench(impl))), randomize=slippery))

    def member(mass, friction):
        factors = env.default_params | {"mass_scale": mass, "friction_scale": friction}
        return jax.vmap(lambda key: last_step(env, key, factors))(jax.random.split(KEY, 3))

    masses, frictions = np.float32([1, 3]), np.float32([1, 0.5])
    steps = jax.device_get(jax.jit(jax.vmap(member))(masses, frictions))
    drawn = steps.info["friction"]
    assert len(set(drawn[0])) == 3
    assert_close(drawn[1], drawn[0] / 2)
    assert_close(steps.info["first_friction"], drawn)
    for i, j in np.ndindex(2, 3):
        truth = true_speeds(mass_scale=masses[i], friction_scale=drawn[i, j] / 0.2)
        assert_close(steps.obs[i, j], 2 * truth, 2e-3)


def test_a_wrapper_that_would_ignore_a_varied_model_has_no_factors():
    class Compiled(Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.step = jax.jit(env.step)

    assert dj.make(Compiled(Bench())).default_params == {}
    with pytest.raises(dj.InputError, match="Compiled cannot be randomised"):
        dj.make(Compiled(Bench()), randomize=slippery)


def test_a_held_action_reports_the_metrics_of_its_last_step_or_of_the_episodes_end():
    class EndsAtSeven(Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(done=jnp.float32(state.data.time > 6.5 * self.dt))

    env = dj.make(EndsAtSeven(Bench(action_repeat=3)))
    state, step, seen = env.reset(KEY, {})[1], jax.jit(env.step), []
    for _ in range(3):
        _, state, _, terminated, _, info = step(KEY, state, jnp.ones(5), {})
        seen.append((float(info["steps"]), bool(terminated)))
    assert seen == [(3, False), (6, False), (7, True)]


def test_contacts_that_do_not_fit_in_warps_buffer_make_a_step_invalid(without_nan_check):
    env = dj.make(Bench("warp", naconmax=3))

    def rewards(worlds):
        step = jax.vmap(lambda action: env.step(KEY, env.reset(KEY, {})[1], action, {}).reward)
        return jax.jit(step)(jnp.ones((worlds, 5)))

    with without_nan_check():
        assert np.isfinite(rewards(3)).all()
        assert np.isnan(rewards(4)).all()


def test_a_randomiser_that_gives_no_axes_is_refused():
    with pytest.raises(dj.InputError, match="must return a batch of models and its `in_axes`"):
        dj.make(Bench(), randomize=lambda model, keys: model)


def test_a_missing_episode_length_is_named():
    with pytest.raises(dj.InputError, match="Bench needs an `episode_length`"):
        dj.train(Bench(episode_length=None))


def test_physics_multiplies_in_float32_whatever_the_default():
    env, key = envs.resolve(Bench(episode_length=10)).env, keys.wrap(keys.root(0))
    _, state = jax.eval_shape(env.reset, key, env.default_params)
    with jax.default_matmul_precision("tensorfloat32"):
        text = jax.jit(env.step).lower(key, state, jnp.ones(5), env.default_params).as_text()
    matmuls = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert matmuls
    assert all("[HIGHEST, HIGHEST]" in line for line in matmuls)
