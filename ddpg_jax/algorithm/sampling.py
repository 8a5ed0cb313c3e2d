"""Sampling a batch from the replay buffer, and updating its priorities afterwards.

Prioritised replay is the proportional variant of Schaul et al. 2016.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from ddpg_jax.algorithm import encoder, models, noise
from ddpg_jax.algorithm.hindsight import Goals
from ddpg_jax.algorithm.losses import Info
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import keys
from ddpg_jax.backends.types import Predicate, PRNGKey
from ddpg_jax.buffers import priorities
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Action, Batch, Obs
from ddpg_jax.config.config import Config
from ddpg_jax.spaces.packing import Packing

# Errors are clipped, so that every row can be drawn and no sum of priorities overflows.
_ERROR_RANGE = (1e-6, 1e20)


class Draws(NamedTuple):
    """All the random numbers of one update. Those that a configuration does not use are None.

    They are drawn ahead for many updates at once, which is faster than splitting a key in each.

    Attributes:
        bits: Random integers that pick the rows in uniform sampling.
        uniforms: Numbers that pick the rows in prioritised sampling, one for each tree level.
        noise: The standard normal numbers of `Batch.noise`.
        key: A key for custom parts and for parameter noise.
        goal_bits: Random integers that pick hindsight's future steps, and the rows that use them.
    """

    bits: UInt32[Array, " batch"]
    uniforms: Float[Array, "levels batch"] | None
    noise: Float[Array, "draws batch action"] | None
    key: PRNGKey | None
    goal_bits: UInt32[Array, "words batch"]


def shapes(config: Config, actions: Packing) -> list[tuple[int, ...]]:
    """Returns the shapes of the four arrays of random uint32 words that `draws` takes."""
    in_both_losses = models.samples_actions(config, actions) or config.update_noise_clip is not None
    noises, size = 2 if in_both_losses else int(config.target_noise is not None), config.batch_size
    goal_words = 0 if config.hindsight is None else 2
    key_words = 2 if config.priority_exponent is not None or _needs_key(config) else 0
    return [(size,), (noises, size, actions.size), (key_words,), (goal_words, size)]


def draws(
    config: Config, capacity: int, bits: Array, noise_bits: Array, key_bits: Array, goal_bits: Array
) -> Draws:
    """Turns random uint32 words, of the sizes that `shapes` gives, into one update's draws."""

    def level_uniforms(level: UInt32[Array, ""]) -> Float[Array, " batch"]:
        # The offset keeps these keys apart from those that a custom loss derives.
        key = jax.random.fold_in(keys.wrap(key_bits), 2**30 + level)
        return noise.uniform(*keys.words(key, (config.batch_size,)))

    uniforms, levels = None, priorities.depth(capacity)
    if config.priority_exponent is not None:
        uniforms = jax.vmap(level_uniforms)(jnp.arange(levels, dtype=jnp.uint32))
    normals = noise.standard_normal(noise_bits) if noise_bits.size else None
    key = keys.wrap(key_bits) if _needs_key(config) else None
    return Draws(bits, uniforms, normals, key, goal_bits)


@jax.named_scope("sampling")
def sample(
    config: Config,
    replay: Replay,
    cursor: Cursor,
    draws: Draws,
    state: LearnerState | None,
    data: Replay | None = None,
    goals: Goals | None = None,
) -> Batch:
    """Samples a batch of n-step transitions, in the environment's units.

    Sampling is uniform, unless `replay` has priorities and `draws` has uniforms. Row i is then
    drawn with probability p_i / sum(p), and has the importance weight (min(p) / p_i)^beta, where
    beta is `config.importance_exponent` and the minimum is over the batch.

    Given `state`, a window of discrete actions ends before one that its policy would not take.

    Given logged `data`, the batch's first `config.data_share` is drawn uniformly from that.

    Given `goals`, each transition is relabelled with probability `config.hindsight`.
    """

    def windows(source: Replay, cursor: Cursor, rows: priorities.Rows) -> Batch:
        relabelling = None
        if goals and config.hindsight is not None:
            relabelling = goals.relabelling(source, cursor, rows, draws.goal_bits, config.hindsight)
        return source.windows(cursor, rows, config.n_step, config.gamma, is_off_policy, relabelling)

    importance = is_off_policy = None
    if replay.priorities is None or draws.uniforms is None:
        rows = draws.bits % jnp.uint32(cursor.filled)
    else:
        rows, priority = replay.priorities.draw(draws.uniforms)
        importance = (priority.min() / priority) ** config.importance_exponent
    if state and state.actions.choices:
        is_off_policy = functools.partial(_is_off_policy, config, state)
    batch = windows(replay, cursor, rows)._replace(rows=rows, importance=importance)
    if data is not None:
        start, whole = draws.bits % jnp.uint32(data.capacity), Cursor(0, data.capacity)
        batch = _mixed(config, windows(data, whole, start), batch)
    if config.random_shift and config.encodes(replay.layout.observations):
        batch = _augmented(config, replay.layout.observations, batch, draws)
    return batch._replace(noise=draws.noise, key=draws.key)


def _augmented(config: Config, observations: Packing, batch: Batch, draws: Draws) -> Batch:
    """Shifts the images of `obs` and `next_obs` independently, with a key hashed from the draws."""
    keys_of_both = jax.random.split(keys.wrap(jnp.stack([draws.bits[0], draws.bits[-1]])))
    obs, next_obs = (
        encoder.randomly_shifted(key, observations, obs, config.random_shift)
        for key, obs in zip(keys_of_both, (batch.obs, batch.next_obs), strict=True)
    )
    return batch._replace(obs=obs, next_obs=next_obs)


def _mixed(config: Config, logged: Batch, online: Batch) -> Batch:
    """Selects from two whole batches, so that the share can be traced."""
    size = config.batch_size
    if config.is_offline:
        return logged._replace(is_logged=jnp.ones(size, bool))
    assert config.data_share is not None
    assert online.rows is not None
    is_logged = jnp.arange(size, dtype=jnp.float32) < jnp.round(config.data_share * size)
    # A logged transition has no priority. It repeats the last row, to whose priority it is inert.
    logged = logged._replace(
        rows=jnp.full_like(online.rows, online.rows[-1]),
        importance=None if online.importance is None else jnp.ones_like(online.importance),
    )
    mixed = jax.tree.map(functools.partial(jax.vmap(jnp.where), is_logged), logged, online)
    return mixed._replace(is_logged=is_logged)


@jax.named_scope("sampling")
def reprioritize(
    config: Config, replay: Replay, batch: Batch, info: Info, is_taken: Predicate = True
) -> Replay:
    """Sets the priorities of the batch's rows to |error|^`priority_exponent`, if `is_taken`."""
    if replay.priorities is None or config.priority_exponent is None:
        return replay
    assert batch.rows is not None
    # A dropped row has weight 0. It keeps an ordinary priority, so as not to skew the importances.
    error = jnp.clip(jnp.nan_to_num(abs(info["error"])), *_ERROR_RANGE)
    priority = jnp.where(batch.weight > 0, error, error.mean()) ** config.priority_exponent
    if batch.is_logged is not None:
        priority = jnp.where(batch.is_logged, priority[-1], priority)
    return replay.replace(priorities=replay.priorities.update(batch.rows, priority, is_taken))


def _is_off_policy(
    config: Config, state: LearnerState, obs: Obs, action: Action
) -> Bool[Array, "*batch"]:
    """Whether a stored discrete action is not the greedy one, as in Watkins's Q(lambda).

    Unlike a noisy continuous action, another discrete action is no small step from the policy's.
    """
    rows = models.observed(state, obs.reshape(-1, obs.shape[-1]))
    greedy = models.choose(config, state, state.actor.weights, rows).action.reshape(action.shape)
    return ((greedy > 0) != (action > 0)).any(-1)


def _needs_key(config: Config) -> bool:
    custom = config.actor_loss, config.critic_loss, config.metrics, config.update
    return any(custom) or config.after_update is not None or config.parameter_noise is not None
