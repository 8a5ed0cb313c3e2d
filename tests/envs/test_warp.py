"""Playground on MJX's Warp implementation, against the library's own batches."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco_playground import registry
from toys import TINY, assert_close, assert_same_bits, sweep

import ddpg_jax as dj
from ddpg_jax.agent import rollout
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.runs.storage import files

pytestmark = pytest.mark.slow

KEYS = jax.random.split(jax.random.key(0), 3)
SHORT = TINY.replace(steps=80, buffer_size=80, eval_episodes=2)


def cartpole():
    return registry.load("CartpoleBalance", config_overrides={"episode_length": 6})


@as_libraries_expect()
def test_a_batch_with_contacts_steps_as_the_librarys_does_while_one_episode_restarts():
    raw = registry.load("BallInCup", config_overrides={"naconmax": 64})
    task = Task(dj.make(raw), Variation({}, {}))
    reset, our_step, their_step = (jax.jit(jax.vmap(f)) for f in (task.reset, task.step, raw.step))
    ours, theirs = reset(KEYS), jax.jit(jax.vmap(raw.reset))(jax.random.key_data(KEYS))
    start, contacts, history = ours, 0, []
    actions = np.random.default_rng(0).uniform(-1, 1, (4, 3, 2)).astype("f").repeat(10, 0)
    for action in actions:
        ours, theirs = our_step(KEYS, ours, action).episode, their_step(theirs, action)
        assert_same_bits(ours.obs, theirs.obs)
        contacts += int(theirs.data._impl.nacon[0])
        history.append(ours)
    assert contacts > 0

    ours = rollout.where(jnp.array([False, True, False]), start, history[19])
    for i in range(20):
        action = np.stack([actions[20 + i, 0], actions[i, 1], actions[20 + i, 2]])
        ours = our_step(KEYS, ours, action).episode
        assert_same_bits(ours.obs[::2], history[20 + i].obs[::2])
        assert_same_bits(ours.obs[1], history[i].obs[1])


def test_members_under_vmap_each_have_their_own_physics():
    env, gravities = dj.make(cartpole()), np.float32([0, 1, 5])

    def fall(key, gravity):
        params = {"gravity_scale": gravity, "damping_scale": 0.0}
        obs, state = env.reset(key, params)
        return env.step(key, state, jnp.zeros(1), params).obs[-1] - obs[-1]

    falls = jax.jit(jax.vmap(jax.vmap(fall, (0, None)), (None, 0)))(KEYS, gravities)
    assert abs(falls[1]).min() > 1e-4
    assert_close(falls, np.outer(gravities, falls[1]), 1e-5)


def test_a_sensor_beyond_a_32_bit_mask_reads_as_in_mujoco():
    env = dj.make("playground:HopperHop", impl="warp", naconmax=64)
    _, state = jax.jit(env.reset)(KEYS[0], {})
    ours, theirs = env._expand(state).data, mujoco.MjData(model := env.env.mj_model)
    theirs.qpos, theirs.qvel = ours.qpos, ours.qvel
    for _ in range(2):
        state = jax.jit(env.step)(KEYS[0], state, jnp.zeros(4), {}).state
    mujoco.mj_step(model, theirs, 2 * env.env.n_substeps)
    truth = theirs.sensor("torso_subtreelinvel")
    assert abs(truth.data).max() > 0.1
    assert_close(
        env._expand(state).data.sensordata[model.sensor_adr[truth.id] :][:3], truth.data, 1e-2
    )


def test_it_learns_as_on_jax_and_continues_exactly():
    whole = dj.train(cartpole(), SHORT, 0)
    on_jax = dj.train(dj.make("playground:CartpoleBalance", episode_length=6), SHORT, 0)
    assert_close(whole.returns, on_jax.returns, 1e-3)
    half = dj.train(cartpole(), SHORT.replace(steps=48), 0)
    assert_same_bits(dj.train(cartpole(), SHORT, 0, state=half.state).state, whole.state)


def test_a_sweep_over_two_devices_resumes_in_another_process(tmp_path):
    space = {"env_params.gravity_scale": [1, 30, 60, 90]}
    # That process traces Warp's functions in another order, and so numbers them otherwise.
    script = f"""if True:
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        import ddpg_jax as dj
        from ddpg_jax.population.placement import Placement
        Placement.choose = lambda config, members, devices, *_: Placement(tuple(devices), 2, False)
        env = dj.make("playground:CartpoleBalance+warp", episode_length=6)
        config = dj.Config(48, num_envs=4, warmup_steps=40, batch_size=16, hidden=(16, 16),
                           evals=1, eval_episodes=2, buffer_size=80)
        dj.sweep(env, config, {space}, out={str(tmp_path)!r}, keep_state=True)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert files.read_json(tmp_path / "run.json")["layouts"]["0"]["devices"] == 2
    resumed = sweep(cartpole(), SHORT.replace(evals=1), space, out=tmp_path, keep_state=True)
    whole = sweep(cartpole(), SHORT.replace(evals=1), space)
    assert abs(np.diff(whole.members.final_return)).min() > 1e-3
    assert_close(resumed.members.final_return.values, whole.members.final_return.values, 1e-5)
    assert whole.curves["reward/upright"].notna().all()


def test_check_passes():
    assert "ready to train" in dj.check(cartpole())
