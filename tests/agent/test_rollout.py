"""What the environment sees and what replay keeps: noise, resets, faults, evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import TINY, Bandit, Constant, Slider, stored

import ddpg_jax as dj
from ddpg_jax.buffers.transitions import Outcome

# The actor never moves from the centre, so actions show the noise alone.
STILL = TINY.replace(steps=20_000, warmup_steps=0, actor_lr=0, noise_scale=0.1)
CENTRE, HALF_WIDTH = np.array([0.5, 7.5]), np.array([0.5, 12.5])


def noise(seed=0, **changes):
    """`[steps, envs, dimensions]`, in half-widths."""
    actions = stored(dj.train(Bandit(), STILL.replace(**changes), seed))["action"]
    return ((actions - CENTRE) / HALF_WIDTH).reshape(-1, STILL.num_envs, 2)


@pytest.mark.parametrize("correlation", [None, 0.85])
@pytest.mark.slow
def test_noise_has_its_scale_and_correlation_in_every_dimension(correlation):
    x = noise(noise_correlation=correlation)
    np.testing.assert_allclose(x.mean((0, 1)), 0, atol=0.01)
    np.testing.assert_allclose(x.std((0, 1)), 0.1, rtol=0.05)
    for lag in (1, 4):
        found = np.corrcoef(x[lag:].ravel(), x[:-lag].ravel())[0, 1]
        assert found == pytest.approx((correlation or 0) ** lag, abs=0.03)


@pytest.mark.slow
def test_noises_are_independent_across_dimensions_envs_and_seeds():
    streams = np.hstack([noise(seed, noise_correlation=None).reshape(-1, 8) for seed in (0, 1)])
    np.testing.assert_allclose(np.corrcoef(streams.T), np.eye(16), atol=0.06)


def test_warm_up_actions_are_uniform_over_the_bounds():
    x = noise(noise_correlation=None, warmup_steps=19_996)[:-1]
    assert stats.kstest(x.ravel(), stats.uniform(-1, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize("change", [{"noise_scale": 10}, {"actor_lr": 1e30, "critic_lr": 1e30}])
def test_the_env_sees_only_bounded_actions_and_replay_keeps_those(change):
    env = Bandit()
    run = dj.train(env, TINY.replace(**change), 0)
    kept = stored(run)
    np.testing.assert_array_equal(kept["action"], kept["next_obs"])
    assert ((env.low <= kept["action"]) & (kept["action"] <= env.high)).all()
    assert run.diverged == ("actor_lr" in change)


def test_episodes_start_afresh_and_replay_keeps_their_true_last_observation():
    kept = {name: x.reshape(100, 4, -1) for name, x in stored(dj.train(Slider(), TINY, 0)).items()}
    assert len(np.unique(kept["obs"][::20, :, 0])) == 5 * 4
    np.testing.assert_array_equal(kept["outcome"][:, 0, 0], np.arange(100) % 20 == 19)
    moved = kept["obs"][..., :1] + 0.2 * kept["action"]
    np.testing.assert_allclose(kept["next_obs"][..., :1], moved, atol=1e-6)


def test_termination_wins_over_the_time_limit():
    outcomes = stored(dj.train(Constant(terminates=True), TINY, 0))["outcome"]
    np.testing.assert_array_equal(outcomes[::4], (np.arange(100) % 10 == 9) * Outcome.TERMINATED)


class Rooted(Slider):
    """Its faults are the square roots of its parameters, which cannot be NaN themselves."""

    def step(self, key, x, action, params):
        roots = {name: jnp.sqrt(params[name]) for name in ("bad_obs", "bad_reward")}
        return super().step(key, x, action, params | roots)


@pytest.mark.without_nan_check
@pytest.mark.parametrize("name", ["bad_obs", "bad_reward"])
@pytest.mark.parametrize("square", [np.inf, 1e38, -1], ids=["infinite", "enormous", "NaN"])
def test_a_bad_transition_is_dropped_and_counted_and_the_env_resets(name, square):
    faults = {"bad_obs": 0, "bad_reward": 0, "fault_rate": 0.02, name: square}
    run = dj.train(Rooted(), TINY.replace(steps=6000, eval_episodes=256, env_params=faults), 0)
    kept = stored(run)
    dropped = np.flatnonzero(kept["outcome"] == Outcome.DROPPED)
    assert run.metrics["dropped"][-1] == len(dropped) == pytest.approx(120, abs=35)
    # Each fault restarts the time limit, so a truncation comes only after 20 clean steps.
    for row in np.flatnonzero(kept["outcome"] == Outcome.TRUNCATED):
        assert (kept["outcome"][row - 19 * 4 : row : 4] == Outcome.RUNNING).all()
    outputs = {name: curve[1:] for name, curve in run.metrics.items()}, run.state
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outputs))
    assert run.metrics["broken_episodes"][-1] > 0
    assert np.isnan(run.returns[-1])
    assert dj.evaluate(Slider(), run.policy, 256).mean() > -1.5
    assert not run.diverged


@pytest.mark.slow
def test_a_few_enormous_observations_do_not_spoil_the_rest():
    faults = {"bad_obs": 1e8, "bad_reward": 0, "fault_rate": 1e-3}
    run = dj.train(Slider(), TINY.replace(steps=6000, eval_episodes=256, env_params=faults), 0)
    assert stored(run)["obs"].max() > 1e7
    assert run.returns[-1] > -1.5


class Glitch(Constant):
    """Costs 1 a step, but observes NaN from step `first` to step `last` of every episode."""

    default_params = {"first": 0, "last": 0}  # noqa: RUF012

    def step(self, key, time, action, params):
        bad = (params["first"] <= time) & (time <= params["last"])
        return dj.Step(jnp.full(1, jnp.where(bad, np.nan, 0)), time + 1, -1, False)


@pytest.mark.without_nan_check
@pytest.mark.slow
def test_one_bad_observation_changes_no_return_and_a_breakdown_gives_none():
    config = TINY.replace(env_params={"first": 3})
    runs = dj.sweep(Glitch(), config, {"env_params.last": [99, 4, 3, 0]}, quiet=True)
    np.testing.assert_array_equal(runs.members.final_return, [np.nan, np.nan, -10, -10])
    assert runs.summary.failure_rate.to_dict() == {2: 0, 3: 0, 0: 1, 1: 1}


class ShortOrLong(Constant):
    """Half of the episodes last 5 steps and half 500, unless their last reward is NaN instead."""

    default_params = {"short_breaks": False}  # noqa: RUF012

    def time_limit(self, params):
        return 1000

    def reset(self, key, params):
        return jnp.zeros(1), (0, jnp.where(jax.random.bernoulli(key), 5, 500))

    def step(self, key, state, action, params):
        time, length = state[0] + 1, state[1]
        reward = jnp.where(params["short_breaks"] & (time == length) & (length == 5), np.nan, -1)
        return dj.Step(jnp.zeros(1), (time, length), reward, time == length)


@pytest.mark.without_nan_check
@pytest.mark.slow
def test_evaluation_favours_neither_short_episodes_nor_broken_ones():
    def run(breaks):
        config = TINY.replace(eval_episodes=2000, env_params={"short_breaks": breaks})
        return dj.train(ShortOrLong(), config, 0)

    returns = run(False).returns
    np.testing.assert_allclose(returns, -252.5, atol=3 * 247.5 / np.sqrt(2000))
    assert returns[0] != returns[1]
    assert np.isnan(run(True).returns).all()
