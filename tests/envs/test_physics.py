"""A Playground environment of the user's own, against MuJoCo's C engine on an edited model."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import pytest
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import MjxEnv, State
from toys import assert_close

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.backends import keys

pytestmark = pytest.mark.slow

FACTORS = ("gravity_scale", "mass_scale", "friction_scale", "damping_scale", "strength_scale")
STEPS = 20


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

    def __init__(self, **config):
        super().__init__(ConfigDict({"ctrl_dt": 0.005, "sim_dt": 0.005, **config}))
        self._mj_model = model()
        self._mjx_model = mjx.put_model(self._mj_model, impl="jax")

    def reset(self, rng):
        data = mjx.make_data(self._mj_model, impl="jax").replace(qvel=jnp.ones(7).at[1].set(0))
        return State(data, jax.random.uniform(rng, (7,)), jnp.float32(0), jnp.float32(0), {}, {})

    def step(self, state, action):
        data = mjx.step(self._mjx_model, state.data.replace(ctrl=action))
        return state.replace(data=data, obs=data.qvel)


@functools.cache
def speeds():
    with jax.default_prng_impl("rbg"):  # Whose keys have four words, and not two.
        env, key = envs.resolve(Bench(episode_length=9)).env, keys.wrap(keys.root(0))

    def run(factors):
        def step(state, _):
            after = env.step(key, state, jnp.ones(5), factors)
            return after.state, after.obs

        return jax.lax.scan(step, env.reset(key, factors)[1], length=STEPS)[1][-1]

    return jax.jit(run)


def true_speeds(**factors):
    data = mujoco.MjData(edited := model(**factors))
    data.qvel, data.ctrl = [1, 0, 1, 1, 1, 1, 1], 1
    mujoco.mj_step(edited, data, STEPS)
    return data.qvel


@pytest.mark.parametrize("factor", FACTORS)
def test_a_factor_gives_the_physics_of_a_model_that_is_written_so(factor):
    truth = true_speeds(**{factor: 2.5})
    assert abs(truth - true_speeds()).max() > 0.05
    with jax.default_prng_impl("rbg"):
        assert_close(speeds()(dict.fromkeys(FACTORS, 1.0) | {factor: 2.5}), truth, 1e-3)


def test_a_missing_episode_length_is_named():
    with pytest.raises(dj.InputError, match="Bench needs an `episode_length`"):
        dj.train(Bench())


def test_physics_multiplies_in_float32_whatever_the_default():
    env, key = envs.resolve(Bench(episode_length=10)).env, keys.wrap(keys.root(0))
    _, state = jax.eval_shape(env.reset, key, env.default_params)
    with jax.default_matmul_precision("tensorfloat32"):
        text = jax.jit(env.step).lower(key, state, jnp.ones(5), env.default_params).as_text()
    matmuls = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert matmuls
    assert all("[HIGHEST, HIGHEST]" in line for line in matmuls)
