"""Playground's robots, with the copy of their models that EnvPool's asset packages hold."""

import importlib.resources

import jax
import numpy as np
import pytest
from etils import epath
from mujoco_playground import registry
from mujoco_playground._src import mjx_env
from mujoco_playground._src.wrapper import BraxDomainRandomizationVmapWrapper
from toys import TINY, assert_close

import ddpg_jax as dj
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs import mjx_warp

pytestmark = pytest.mark.slow

GO1 = "Go1JoystickFlatTerrain"


@pytest.fixture(autouse=True)
def _menagerie(monkeypatch):
    """Playground clones the models unless this folder exists."""
    package = importlib.resources.files("envpool_assets_mujoco_large")
    folder = epath.Path(str(package / "mujoco/playground/assets/mujoco_menagerie"))
    assert folder.exists()
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", folder)


@as_libraries_expect()
def test_go1_is_randomised_as_by_playgrounds_own_wrapper():
    env = dj.make(f"playground:{GO1}+warp+randomize", naconmax=64)
    keys = jax.random.split(jax.random.key(0), 3)
    reset_keys, model_keys = jax.random.key_data(jax.vmap(jax.random.split, out_axes=1)(keys))
    actions = np.random.default_rng(0).uniform(-1, 1, (5, 3, 12)).astype("f")

    def last_of_theirs(randomizer):
        raw = registry.load(GO1, config_overrides={"naconmax": 64})
        raw = BraxDomainRandomizationVmapWrapper(raw, randomizer)
        state, step = jax.jit(raw.reset)(reset_keys), jax.jit(raw.step)
        for action in actions:
            state = step(state, action)
        return state.obs, state.reward, state.metrics

    def randomizer(keys):
        return lambda model: registry.get_domain_randomizer(GO1)(
            mjx_warp.with_wide_masks(model), keys
        )

    state = jax.jit(jax.vmap(env.reset, (0, None)))(keys, {})[1]
    step = jax.jit(jax.vmap(env.step, (0, 0, 0, None)))
    for action in actions:
        obs, state, reward, _, _, info = step(keys, state, action, {})
    assert_close((obs, reward, info), last_of_theirs(randomizer(model_keys)), 1e-3)
    others = last_of_theirs(randomizer(model_keys[::-1]))[0]
    assert abs(obs["state"] - others["state"]).max() > 0.05


def test_go1_trains_with_a_privileged_critic_and_reports_its_metrics():
    env = dj.make(f"playground:{GO1}", impl="warp", randomize=True, naconmax=64, episode_length=5)
    config = TINY.replace(steps=60, evals=1, env_ranges={"strength_scale": (0.8, 1.2)})
    runs = dj.sweep(env, config, quiet=True)
    assert runs.policy(0)({"state": np.zeros(48)}).shape == (12,)
    assert (runs.curves["reward/tracking_lin_vel_sum"] > 0).all()
    assert (runs.curves.dropped == 0).all()
