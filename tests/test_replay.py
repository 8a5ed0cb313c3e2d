import jax
import numpy as np
import pytest
from scipy import stats

from ddpg_jax.replay import Cursor, Outcome, Replay, Transition

add = jax.jit(Replay.add)
sample = jax.jit(Replay.sample, static_argnames="n_step")


def filled(rng, capacity, num_envs, steps):
    """A buffer, and the same history as a plain list. `obs` holds each row's step and env."""
    replay, cursor, history = Replay.empty(capacity, num_envs, 2, 3), Cursor(), []
    for step in range(steps):
        transition = Transition(
            obs=np.float32([[step, env] for env in range(num_envs)]),
            action=np.float32(rng.normal(size=(num_envs, 3))),
            reward=np.float32(rng.normal(size=num_envs)),
            outcome=rng.choice(4, num_envs, p=[0.76, 0.08, 0.08, 0.08]),
            next_obs=np.float32(rng.normal(size=(num_envs, 2))),
        )
        replay, cursor = add(replay, cursor, transition), cursor.moved(num_envs, capacity)
        history.append(transition)
    return replay, cursor, history


def window(history, step, env, n_step, gamma):
    reward, discount = 0.0, 1.0
    for transition in history[step : step + n_step]:
        if transition.outcome[env] == Outcome.DROPPED:
            break
        reward += discount * transition.reward[env]
        discount *= 0 if transition.outcome[env] == Outcome.TERMINATED else gamma
        next_obs = transition.next_obs[env]
        if transition.outcome[env] != Outcome.RUNNING:
            break
    return reward, discount, next_obs


@pytest.mark.parametrize(
    ("capacity", "num_envs", "steps"), [(1001, 7, 500), (1001, 7, 143), (50, 1, 30), (6, 3, 9)]
)
@pytest.mark.parametrize(("n_step", "gamma"), [(1, 0.9), (3, 0.9), (8, 1.0), (2, 0.0)])
def test_every_window_equals_the_oracle(capacity, num_envs, steps, n_step, gamma):
    replay, cursor, history = filled(np.random.default_rng(steps), capacity, num_envs, steps)
    bits = np.arange(capacity, dtype=np.uint32)
    batch = jax.device_get(sample(replay, cursor, bits, n_step=n_step, gamma=gamma))

    starts = [tuple(map(int, obs)) for obs in batch.obs]
    newest = range(max(steps - capacity // num_envs, 0), steps)
    assert set(starts) == {(step, env) for step in newest for env in range(num_envs)}
    for row, (step, env) in enumerate(starts):
        assert batch.weight[row] == (history[step].outcome[env] != Outcome.DROPPED)
        if batch.weight[row]:
            reward, discount, next_obs = window(history, step, env, n_step, gamma)
            assert batch.reward[row] == pytest.approx(reward, abs=1e-5)
            assert batch.discount[row] == pytest.approx(discount, abs=1e-6)
            np.testing.assert_array_equal(batch.next_obs[row], next_obs)
            np.testing.assert_array_equal(batch.action[row], history[step].action[env])


def test_sampling_is_uniform_over_what_is_filled():
    replay, cursor, _ = filled(np.random.default_rng(0), 70, 7, 6)
    batch = sample(replay, cursor, jax.random.bits(jax.random.key(0), (20_000,)), 1, 0.9)
    _, counts = np.unique(batch.obs, axis=0, return_counts=True)
    assert len(counts) == 42
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("steps", [4, 10, 27])
@pytest.mark.parametrize("capacity", [6, 21, 60])
def test_resizing_keeps_the_newest_rows_in_order(steps, capacity):
    replay, cursor, _ = filled(np.random.default_rng(0), 30, 3, steps)
    rows = np.asarray(replay.resized(cursor, capacity).rows)
    kept = min(steps, 10, capacity // 3)
    assert len(rows) == capacity
    assert rows[: 3 * kept, :2].tolist() == [[s, e] for s in range(steps)[-kept:] for e in range(3)]
