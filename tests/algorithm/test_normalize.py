import jax
import numpy as np
import pytest

import ddpg_jax as dj
from ddpg_jax.algorithm.normalize import RunningStatistics

update = jax.jit(RunningStatistics.update)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e4, 0), (1e-6, 0), (0.05, 1e3)])
@pytest.mark.parametrize("rows", [1, 7])
def test_moments_equal_numpys_over_the_valid_rows(scale, offset, rows):
    rng = np.random.default_rng(0)
    data = np.float32(offset + scale * rng.normal(size=(300, rows, 2)))
    valid = rng.random((300, rows)) < 0.8
    valid[0], data[~valid] = False, np.nan
    stats = RunningStatistics.empty((2,))
    for batch, mask in zip(data, valid, strict=True):
        stats = update(stats, batch, mask)
    kept = np.float64(data[valid])
    assert stats.count == len(kept)
    np.testing.assert_allclose(stats.mean, kept.mean(0), atol=0.02 * scale)
    np.testing.assert_allclose(stats.variance, kept.var(0), rtol=0.01)
    np.testing.assert_allclose(stats.standardize(data[valid]).std(0), 1, rtol=0.03)


def test_a_constant_feature_stays_near_zero_and_a_surprise_stays_bounded():
    constants = np.tile(np.float32([0, 0.1, -1234.567]), (7, 1))
    stats = RunningStatistics.empty((3,))
    for _ in range(50):
        stats = update(stats, constants, np.ones(7, bool))
    assert abs(stats.standardize(constants)).max() < 0.2
    np.testing.assert_array_equal(stats.standardize(constants + 1), 10)


def observed(obs, rewards, num_envs=1):
    """The units after these steps."""
    config, spec = dj.Config(num_envs=num_envs), dj.BoundedArraySpec((obs.shape[1],), "f", -1, 1)
    steps = dj.Transition.of(obs, obs, rewards, obs, False)
    steps = steps._replace(outcome=np.zeros(len(obs), np.int32))
    steps = jax.tree.map(lambda x: x.reshape(-1, num_envs, *x.shape[1:]), steps)
    return observe(config, dj.learner.init(config, 0, spec, spec), steps).units


observe = jax.jit(dj.learner.observe)


@pytest.mark.parametrize("num_envs", [1, 8])
@pytest.mark.parametrize("place", [0, 1, 17, 3000])
@pytest.mark.parametrize("glitch", [-1e6, 1e15])
def test_no_single_value_spoils_a_scale_wherever_it_comes(glitch, place, num_envs):
    rng = np.random.default_rng(0)
    obs, rewards = 5 + rng.normal(size=(16_000, 2)), rng.normal(-5, 3, 16_000)
    obs[:4000, 1] = 5  # Constant until long after the glitch.
    deviations, size = obs.std(0), np.sqrt(np.mean(rewards**2))
    obs[place], rewards[place] = glitch, glitch
    units = observed(obs, rewards, num_envs)
    np.testing.assert_allclose(np.sqrt(units.observations.variance), deviations, rtol=0.25)
    assert units.value_unit(1.0) == pytest.approx(size, rel=0.25)
    assert abs(units.clip_reward(np.float32(glitch))) < 100 * size


@pytest.mark.parametrize(
    "rewards",
    [[0, 0, 1e4, 0], [0, 0, 0, 1e-4], [-0.1, 100, -0.1, 100], [1, 2, 3, -20], [0, 7, 0, 7]],
)
def test_sparse_rewards_count_in_full(rewards):
    rewards = np.float32(rewards)
    units = observed(np.zeros((4, 1)), rewards)
    np.testing.assert_array_equal(units.clip_reward(rewards), rewards)
    assert units.value_unit(1.0) == pytest.approx(np.sqrt(np.mean(rewards**2)), rel=1e-5)
