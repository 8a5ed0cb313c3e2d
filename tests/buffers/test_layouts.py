"""Replay that stores each frame once, against a plain list of what was added."""

import functools

import jax
import numpy as np
import pytest
from toys import Wide

import ddpg_jax as dj
from ddpg_jax.agent import agent
from ddpg_jax.buffers.layout import Layout
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.envs import resolve
from ddpg_jax.spaces.framing import Framing
from ddpg_jax.spaces.packing import Packing

SPEC = {
    "bytes": dj.BoundedArraySpec((3, 4), np.uint8),
    "flags": dj.BoundedArraySpec((2,), bool),
    "floats": dj.BoundedArraySpec((3,), np.float32),
    "room": dj.DiscreteSpec((), np.int64, 5, 8),
}
ENVS = 3
add = jax.jit(Replay.add)


def layout(stack, episode_length=1):
    stacked = Packing.of_observation(Framing(stack).stacked_spec(SPEC))
    return Layout(stacked, Packing.of_observation(SPEC), 1, episode_length, is_packed=False)


def episodes(seed, steps, stack, ends):
    """Transitions `[steps, envs]` of episodes that end with probability `ends` at each step."""
    rng = np.random.default_rng(seed)

    def frame():  # Some are alike, as in a scene at rest.
        source = np.random.default_rng(0) if rng.random() < 0.3 else rng
        parts = source.integers(256, size=12), source.integers(2, size=2), source.normal(size=3)
        return *parts, np.eye(4)[source.integers(4)]

    def flat(frames):
        return np.concatenate([np.concatenate(part) for part in zip(*frames, strict=True)])

    def of_env():
        frames, rows = [frame()] * stack, []
        for _ in range(steps):
            after = [*frames[1:], frame()]
            outcome = rng.choice([1, 2, 3]) if rng.random() < ends else 0
            kept = outcome != Outcome.DROPPED
            rows.append(
                (flat(frames) * kept, rng.normal(size=1), rng.normal(), outcome, flat(after))
            )
            frames = [frame()] * stack if outcome else after
        return [np.array(column) for column in zip(*rows, strict=True)]

    columns = (np.stack(x, 1) for x in zip(*(of_env() for _ in range(ENVS)), strict=True))
    return Transition(
        *(x.astype(np.int32 if x.ndim == 2 and x.dtype == int else "f") for x in columns)
    )


def filled(layout, capacity, history, replay=None, cursor=None):
    replay, cursor = replay or Replay.empty(capacity, ENVS, layout), cursor or Cursor()
    for step in zip(*history, strict=True):
        replay, cursor = add(replay, cursor, Transition(*step)), cursor.advance(ENVS, capacity)
    return replay, cursor


def compare(replay, cursor, history):
    """Checks that nothing is false. Returns which steps `[steps, envs]` lost anything."""
    steps = cursor.filled // ENVS
    got = jax.device_get(jax.jit(Replay.newest, static_argnums=2)(replay, cursor, steps))
    wanted = Transition(*(x[-steps:] for x in history))
    is_kept = got.outcome != Outcome.DROPPED
    has_next = (got.next_obs == wanted.next_obs).all(-1)
    assert (has_next | (wanted.outcome == Outcome.TERMINATED))[is_kept].all()
    for name in ("obs", "action", "reward", "outcome"):
        np.testing.assert_array_equal(getattr(got, name)[is_kept], getattr(wanted, name)[is_kept])
    return (wanted.outcome != Outcome.DROPPED) & ~(is_kept & has_next)


@pytest.mark.parametrize(("stack", "steps"), [(1, 130), (3, 40), (3, 130)])
def test_every_transition_comes_back_in_spite_of_ends_drops_and_wrapping(stack, steps):
    history = episodes(steps, steps, stack, ends=0.2)
    replay, cursor = filled(layout(stack), 50 * ENVS, history)
    is_lost = compare(replay, cursor, history)
    assert not is_lost[stack - 1 if steps > 50 else 0 :].any()  # The oldest may lack older frames.
    dtypes = {name[13:-2]: x.dtype for name, x in replay.narrow.items()}
    assert dtypes == {"bytes": np.uint8, "flags": bool, "room": np.int32}


@pytest.mark.parametrize("stack", [1, 3])
def test_episodes_too_short_for_the_table_lose_only_their_oldest_ends(stack):
    history = episodes(0, 700, stack, ends=0.4)
    replay, cursor = filled(layout(stack, 16), 600 * ENVS, history)
    is_lost, outcome = compare(replay, cursor, history), history.outcome[-600:]
    is_last = (outcome != Outcome.RUNNING) | (np.roll(outcome, -1, 0) == Outcome.DROPPED)
    assert is_lost.any()
    assert not is_lost[-150:].any()
    assert not (is_lost & ~is_last)[stack:].any()


@pytest.mark.parametrize(("steps", "before", "after"), [(30, 40, 90), (70, 40, 90), (70, 90, 20)])
def test_a_resized_buffer_goes_on(steps, before, after):
    history = episodes(1, steps + 10, 2, ends=0.2)
    first, rest = (
        Transition(*(x[part] for x in history)) for part in (slice(steps), slice(steps, None))
    )
    replay, cursor = filled(layout(2), before * ENVS, first)
    replay, kept = replay.resized(cursor, after * ENVS), min(steps, before, after) * ENVS
    replay, cursor = filled(None, after * ENVS, rest, replay, Cursor().advance(kept, after * ENVS))
    assert not compare(replay, cursor, history)[1:].any()


def test_windows_are_the_same_in_each_layout():
    history = episodes(2, 130, 1, ends=0.2)
    packed, cursor = filled(layout(1).as_packed(), 50 * ENVS, history)
    rows = np.arange(50 * ENVS, dtype=np.uint32)
    windows = jax.jit(
        functools.partial(Replay.windows, cursor=cursor, start=rows, n_step=4, gamma=0.9)
    )
    wanted, got = (
        jax.device_get(windows(x)) for x in (packed, packed.in_layout(cursor, layout(1)))
    )
    np.testing.assert_array_equal(got.weight, wanted.weight)
    is_kept = wanted.weight > 0
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x[is_kept], y[is_kept]), got, wanted)


def replay_bytes(env, config):
    env = resolve(env)
    shapes = agent.init.eval_shape(env, 100_000, agent.prepare(env, config), np.zeros(2, "uint32"))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes.replay))


@pytest.mark.parametrize(("obs", "action"), [(17, 6), (27, 8), (348, 17)])
def test_wide_observations_take_under_065_of_two_copies(obs, action):
    assert replay_bytes(Wide(obs, action), dj.Config()) <= 0.65 * 4e5 * (2 * obs + action + 2)


def test_a_stack_of_three_images_takes_the_room_of_one():
    class Camera(Wide):
        def observation_spec(self, params):
            return dj.BoundedArraySpec((84, 84, 3), np.uint8)

        def reset(self, key, params):
            return np.zeros((84, 84, 3), np.uint8), ()

        def step(self, key, state, action, params):
            return dj.Step(*self.reset(key, params), 0.0, False)

    assert replay_bytes(Camera(1, 6), dj.Config.preset("drq")) <= 2.4e9


def test_values_that_their_declared_dtype_cannot_hold_are_refused():
    class Mislabelled(Wide):
        def observation_spec(self, params):
            return dj.BoundedArraySpec((20,), np.uint8)

        def reset(self, key, params):
            return np.full(20, 0.5, np.float32), ()

    with pytest.raises(dj.InputError, match="declared as uint8, in which replay stores it"):
        dj.train(Mislabelled(20, 1))


def test_a_value_that_its_dtype_cannot_hold_drops_its_step():
    history = episodes(0, 4, 1, ends=0)
    history.next_obs[1, 0, 0] = history.obs[2, 0, 0] = 0.5
    replay, cursor = filled(layout(1), 4 * ENVS, history)
    assert (replay.newest(cursor, 4).outcome == int(Outcome.DROPPED))[:, 0].tolist() == [0, 1, 1, 0]


def test_the_steps_that_are_lost_are_counted():
    history = episodes(0, 700, 1, ends=0.4)
    replay, cursor = filled(layout(1, 16), 600 * ENVS, history)
    is_lost = compare(replay, cursor, history) & (history.outcome[-600:] != Outcome.TERMINATED)
    assert replay.count_lost(cursor) == is_lost.sum() > 0


def test_a_run_that_sets_its_time_limit_keeps_every_final_observation():
    class Timed(Wide):
        default_params = {"time_limit": 1000}  # noqa: RUF012

    config = dj.Config(env_params={"time_limit": 4})
    assert replay_bytes(Timed(20, 1), config) == 4e5 * (2 * 20 + 3)


def test_a_buffer_of_images_takes_steps_that_do_not_follow_one_another():
    config, image = dj.Config(num_envs=1, buffer_size=4), dj.BoundedArraySpec((16, 16), np.uint8)
    action = dj.BoundedArraySpec((1,), np.float32, -1, 1)
    buffer = dj.Buffer.empty(
        config, jax.eval_shape(lambda: dj.learner.init(config, 0, image, action))
    )
    for shade in (1, 10, 11):
        obs = np.full((1, 16, 16), shade)
        buffer = jax.jit(dj.Buffer.add)(buffer, dj.Transition.of(obs, [[0]], [0], obs + 1, [False]))
    log = buffer.replay.newest(buffer.cursor, 3)
    assert log.next_obs[:, 0, 0].tolist() == [2, 11, 12]
    assert log.outcome[:, 0].tolist() == [Outcome.TRUNCATED, Outcome.RUNNING, Outcome.RUNNING]


@pytest.mark.slow
def test_a_shuffled_log_is_not_prefilled_where_it_would_be_lost():
    obs = np.random.default_rng(0).random((2, 5000, 17))
    log = dj.Transition.of(obs[0], np.zeros((5000, 1)), np.zeros(5000), obs[1], np.zeros(5000))
    with pytest.raises(dj.InputError, match="mean_episode_length=1"):
        dj.prefill(Wide(17, 1), dj.Config(), 0, log)
    state = dj.prefill(Wide(17, 1), dj.Config(mean_episode_length=1), 0, log)
    np.testing.assert_array_equal(state.agent.replay.log(state.cursor).next_obs, log.next_obs)
