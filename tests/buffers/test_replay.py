import jax
import numpy as np
import pytest
from scipy import stats

import ddpg_jax as dj
from ddpg_jax import Config
from ddpg_jax.algorithm import sampling
from ddpg_jax.buffers.layout import Layout
from ddpg_jax.buffers.priorities import Priorities, depth
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.spaces.packing import Packing

VECTOR = Packing.of_observation(dj.BoundedArraySpec((2,), np.float32))
PACKED = Layout(VECTOR, VECTOR, 3)
add = jax.jit(Replay.add)
windows = jax.jit(Replay.windows, static_argnames="n_step")


@jax.jit
def sample(config, replay, cursor):
    size = replay.layout.action_size
    actions = Packing.of_action(dj.BoundedArraySpec((size,), np.float32, -1, 1))
    return dj.Buffer(replay, cursor, actions).sample(config, jax.random.key(0))


def filled(rng, capacity, num_envs, steps, prioritized=False):
    """A buffer, and the same history as a plain list. `obs` holds each row's step and env."""
    replay, cursor, history = Replay.empty(capacity, num_envs, PACKED, prioritized), Cursor(), []
    for step in range(steps):
        transition = Transition(
            obs=np.float32([[step, env] for env in range(num_envs)]),
            action=np.float32(rng.normal(size=(num_envs, 3))),
            reward=np.float32(rng.normal(size=num_envs)),
            outcome=rng.choice(4, num_envs, p=[0.76, 0.08, 0.08, 0.08]),
            next_obs=np.float32(rng.normal(size=(num_envs, 2))),
        )
        replay, cursor = add(replay, cursor, transition), cursor.advance(num_envs, capacity)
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
    rows = np.arange(cursor.filled, dtype=np.uint32)
    batch = jax.device_get(windows(replay, cursor, rows, n_step=n_step, gamma=gamma))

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
    batch = sample(Config(batch_size=20_000), replay, cursor)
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


@pytest.mark.parametrize(("capacity", "steps"), [(14, 9), (700, 60), (700, 130)])
def test_priorities_set_the_probabilities_and_the_importances(capacity, steps):
    rng = np.random.default_rng(0)
    config = Config(batch_size=300_000, priority_exponent=0.7, importance_exponent=0.5)
    replay, cursor, history = filled(rng, capacity, 7, steps, prioritized=True)
    rows, errors = rng.permutation(cursor.filled)[:-3], rng.lognormal(size=cursor.filled - 3)
    batch = dj.Batch(*[None] * 5, weight=np.ones(len(rows)), rows=np.uint32(rows))
    replay = sampling.reprioritize(config, replay, batch, {"error": -np.float32(errors)})
    expected = np.ones(min(cursor.filled + 7, capacity))
    expected[rows] = errors**0.7
    expected[cursor.row : cursor.row + 7] = expected.max()  # New rows get the highest so far.

    batch = sample(config, add(replay, cursor, history[0]), cursor.advance(7, capacity))
    counts = np.bincount(batch.rows, minlength=len(expected))
    assert stats.chisquare(counts, expected / expected.sum() * counts.sum()).pvalue > 0.001
    weights = (len(expected) * expected[batch.rows] / expected.sum()) ** -0.5
    np.testing.assert_allclose(batch.importance, weights / weights.max(), rtol=1e-4)


@pytest.mark.parametrize("capacity", [5, 16, 17, 70_000])
def test_the_tree_never_drifts_and_never_draws_an_empty_row(capacity):
    rng, leaves = np.random.default_rng(capacity), np.zeros(capacity, np.float32)
    tree, write = Priorities.of(leaves, np.float32(1)), jax.jit(Priorities.update)
    for _ in range(200):
        rows = rng.choice(capacity - 1, 4, replace=False).astype(np.uint32)
        leaves[rows] = 10 ** rng.uniform(-6, 12, 4)
        tree = write(tree, rows, leaves[rows])
    jax.tree.map(np.testing.assert_array_equal, tree.levels, Priorities.of(leaves, 1).levels)
    extremes = rng.choice(np.float32([2**-24, 0.5, 1 - 2**-24]), (depth(capacity), 500))
    rows, priorities = jax.jit(Priorities.draw)(tree, extremes)
    assert (leaves[rows] > 0).all()
    np.testing.assert_array_equal(priorities, leaves[rows])
