"""Discrete actions and observations."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from toys import TINY, assert_close, slow, sweep

import ddpg_jax as dj
from ddpg_jax.buffers.layout import Layout
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.config.presets import PRESETS
from ddpg_jax.envs.card_game import CardGame
from ddpg_jax.spaces.choices import Choices
from ddpg_jax.spaces.packing import Packing

SUMS = np.arange(21)[:, None]


def card_values(asks=None):
    """By dynamic programming: of the policy that `asks` at each sum, or else of the best."""
    values = np.array([*np.zeros(22), *np.full(9, -21)])
    for total in range(20, -1, -1):
        both = total - 21, values[total + 1 : total + 11].mean()
        values[total] = max(both) if asks is None else both[asks[total]]
    return values


def test_the_card_game_follows_its_rules():
    env, keys = CardGame(), jax.random.split(jax.random.key(0), 20_000)
    assert env.action_spec(None) == dj.BoundedArraySpec((), np.int32, 0, 1, "action")
    assert env.observation_spec(None) == dj.BoundedArraySpec((1,), np.int32, 0, None, "observation")
    step = jax.vmap(env.step, (0, None, None, None))
    asked, stopped = (step(keys, jnp.int32(15), jnp.int32(action), None) for action in (1, 0))
    totals, counts = np.unique(asked.obs, return_counts=True)
    assert totals.tolist() == list(range(16, 26))
    np.testing.assert_allclose(counts, 2000, rtol=0.1)
    assert (asked.terminated == (asked.obs[:, 0] >= 21)).all()
    assert (asked.reward == np.where(asked.obs[:, 0] > 21, -21, 0)).all()
    assert (stopped.terminated & (stopped.reward == -6) & (stopped.obs[:, 0] == 15)).all()


@pytest.mark.slow
def test_the_default_learns_the_card_game(tmp_path):
    best = card_values()[0]
    assert best == pytest.approx(-5.141, abs=5e-4)
    assert best == card_values((SUMS[:, 0] < 14).astype(int))[0]
    runs = sweep("CardGame-v0", dj.Config(), seeds=3, out=tmp_path)
    for member in range(3):
        asks = dj.load(tmp_path).policy(member)(SUMS)
        assert (asks.shape, asks.dtype) == ((21,), np.int32)
        assert card_values(np.asarray(asks))[0] > best - 0.1
    assert runs.evaluate([0], 20_000)["return"][0] == pytest.approx(best, abs=0.3)


@dataclasses.dataclass
class Guess(dj.Environment):
    """Pays for each element of the action that is right, in one of three rooms."""

    shape: Any
    dtype: Any
    low: Any
    high: Any

    def observation_spec(self, params):
        return dj.DiscreteSpec((), np.int32, 7, 9)

    def action_spec(self, params):
        return dj.BoundedArraySpec(self.shape, self.dtype, self.low, self.high)

    def best(self, room):
        low, high = np.int32(self.low), np.int32(self.high)
        return jnp.broadcast_to(low + (room * 2) % (high - low + 1), self.shape)

    def reset(self, key, params):
        return (room := jax.random.randint(key, (), 7, 10)), room

    def step(self, key, room, action, params):
        assert (action.shape, action.dtype) == (
            self.shape,
            jax.dtypes.canonicalize_dtype(self.dtype),
        )
        return dj.Step(room, room, jnp.sum(jnp.int32(action) == jnp.int32(self.best(room))), True)


def assert_solved(env, config):
    result = dj.train(env, config.replace(steps=6000), 0)
    for room in (7, 8, 9):
        action = result.policy(room)
        assert (action.shape, action.dtype) == (env.shape, env.dtype)
        np.testing.assert_array_equal(action, env.best(room))
        assert result.q(room, action) == pytest.approx(action.size, abs=0.3)
    taken = np.asarray(result.transitions.action)
    assert set(taken.flat) <= {0, 1}
    assert (taken.sum(1) == action.size).all()


@pytest.mark.parametrize(
    "env",
    [
        Guess((3,), np.int64, (-3, 5, 2**30 + 1), (1, 5, 2**30 + 4)),
        *slow(Guess((), np.int8, -128, -124), Guess((1,), np.uint8, 250, 255)),
        *slow(Guess((2, 2), bool, False, True), Guess((), np.int32, 4, 4)),
    ],
)
@pytest.mark.slow
def test_integer_actions_of_any_shape_and_minimum_are_learned(env):
    assert_solved(env, TINY)


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"default"}))
@pytest.mark.slow
def test_every_preset_learns_discrete_actions(preset):
    sizes = {"hidden": (32, 32), "actor_hidden": None, "batch_size": 32, "evals": 1}
    config = dj.Config.preset(preset, **sizes, frame_stack=1, critic_lr=2e-3, temperature_lr=3e-3)
    assert_solved(Guess((), np.int32, 1, 3), config)


@pytest.mark.slow
def test_one_hot_vectors_and_their_neighbours():
    rng = np.random.default_rng(0)
    for _ in range(5):
        lows, counts = rng.integers(-9, 9, 4), rng.integers(1, 4, 4)
        choices = Choices(tuple(lows.tolist()), tuple(counts.tolist()))
        values = np.int32(lows + rng.integers(counts))
        hot = np.concatenate([np.eye(n)[i] for n, i in zip(counts, values - lows, strict=True)])
        np.testing.assert_array_equal(choices.one_hot(values), hot)
        np.testing.assert_array_equal(choices.values(hot, np.int32), values)
        assert np.isnan(choices.one_hot(np.int32([lows - 1, lows + counts]))).all()
        near = choices.neighbours(jnp.array([hot]), jnp.array([2]), choices.num_neighbours)[:, 0]
        every = itertools.product(*map(range, lows, lows + counts))
        expected = [list(other) for other in every if (other != values).sum() == 1]
        assert sorted(choices.values(near, np.int32).tolist()) == expected


@pytest.mark.slow
def test_exploration_samples_the_softmax_and_the_gradient_follows_the_values():
    config, spec = TINY.replace(noise_scale=0.5, saturation_penalty=None), Guess((), np.int32, 0, 7)
    state = dj.learner.init(config, 0, *dj.specs_of(spec))
    logits, obs = np.linspace(-1, 1, 8, dtype=np.float32), np.full(40_000, 7)
    weights = jax.tree.map(jnp.zeros_like, state.actor.weights)
    weights["params"]["b3"] = jnp.asarray(logits)
    state = state.replace(actor=state.actor.replace(weights=weights))
    actions = jax.jit(dj.learner.act)(config, state, obs, jax.random.key(0))
    assert_close(np.bincount(actions) / len(obs), special.softmax(logits / 0.5), 0.01)

    rng, values = (
        np.random.default_rng(0),
        dj.learner.q_function(config, state)(obs[:8], np.arange(8)),
    )
    noise = rng.normal(size=(2, len(obs), 8)).astype(np.float32)
    ones, one_hot = np.ones(len(obs), np.float32), np.float32(np.eye(3)[obs - 7])
    batch = dj.Batch(one_hot, None, None, None, None, ones, noise=noise)
    slope, _ = jax.jit(jax.grad(dj.losses.actor_loss, has_aux=True))(weights, config, state, batch)
    soft = special.softmax(logits + rng.gumbel(size=(10**6, 8)), 1)
    values = np.asarray(values / state.units.value_unit(config.reward_scale))
    expected = -(soft * (values - (soft @ values)[:, None])).mean(0)
    np.testing.assert_allclose(slope["params"]["b3"], expected, atol=0.05 * abs(expected).max())


def test_a_window_ends_before_an_off_policy_action():
    number = Packing.of_observation(dj.BoundedArraySpec((1,), np.float32))
    replay = Replay.empty(6, 1, Layout(number, number, 1))
    for row, action in enumerate([1, 0, 0, 1, 0, 0]):
        step = dj.Transition.of([[row]], [[action]], [10**row], [[row + 1]], [False])
        replay = replay.add(Cursor(row, row), step)
    starts = jnp.arange(4, dtype=jnp.uint32)
    batch = replay.windows(Cursor(0, 6), starts, 3, 1.0, lambda _, action: action[..., 0] > 0)
    assert batch.reward.tolist() == [111, 110, 100, 111_000]
    assert batch.next_obs[:, 0].tolist() == [3, 3, 3, 6]


def test_a_discrete_spec_holds_integers():
    with pytest.raises(dj.InputError, match="cannot have dtype float32"):
        dj.DiscreteSpec((), np.float32, 0, 1)
    with pytest.raises(dj.InputError, match="fit in 32 bits"):
        dj.specs_of(Guess((), np.int64, 2**40, 2**40 + 1))


@pytest.mark.slow
def test_the_default_solves_cartpole():
    runs = sweep("CartPole-v1", dj.Config(steps=100_000, evals=1, eval_episodes=128), seeds=8)
    assert runs.summary.iqm[0] >= 475
