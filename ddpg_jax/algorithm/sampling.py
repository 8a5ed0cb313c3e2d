"""From replay to the batch of one update, and from its errors back to priorities."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ddpg_jax.algorithm import models, noise
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import keys
from ddpg_jax.buffers import priorities
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Batch
from ddpg_jax.config.config import Config
from ddpg_jax.spaces.packing import Packing

# Every row keeps some chance, and no sum of priorities overflows.
_ERRORS = (1e-6, 1e20)


class Draws(NamedTuple):
    """Everything random about an update. What a configuration does not use is None."""

    bits: jax.Array
    uniforms: jax.Array | None
    noise: jax.Array | None
    key: jax.Array | None


def shapes(config: Config, actions: Packing) -> list[tuple[int, ...]]:
    """Of the random words that `draws` takes."""
    noises = 2 if models.samples(config, actions) else int(config.target_noise is not None)
    has_key = config.priority_exponent is not None or _runs_own_code(config)
    return [(config.batch_size,), (noises, config.batch_size, actions.size), (2 * has_key,)]


def draws(
    config: Config, capacity: int, bits: jax.Array, normal: jax.Array, key: jax.Array
) -> Draws:
    uniforms = None
    if config.priority_exponent is not None:

        def of_level(level: jax.Array) -> jax.Array:
            own = jax.random.fold_in(keys.wrap(key), 2**30 + level)  # Far from a user's splits.
            return noise.uniform(*keys.words(own, (config.batch_size,)))

        uniforms = jax.vmap(of_level)(jnp.arange(priorities.depth(capacity), dtype=jnp.uint32))
    normals = noise.standard_normal(normal) if normal.size else None
    return Draws(bits, uniforms, normals, keys.wrap(key) if _runs_own_code(config) else None)


def draws_from(config: Config, capacity: int, actions: Packing, key: jax.Array) -> Draws:
    return draws(config, capacity, *keys.words(key, *shapes(config, actions)))


@jax.named_scope("sampling")
def sample(
    config: Config, replay: Replay, cursor: Cursor, drawn: Draws, state: LearnerState | None
) -> Batch:
    """Uniformly, unless both replay and the draws are prioritised."""
    importance = None
    if replay.priorities is None or drawn.uniforms is None:
        rows = drawn.bits % jnp.uint32(cursor.filled)
    else:
        rows, priority = replay.priorities.draw(drawn.uniforms)
        importance = (priority.min() / priority) ** config.importance_exponent
    strays = functools.partial(_strays, config, state) if state and state.actions.choices else None
    batch = replay.windows(cursor, rows, config.n_step, config.gamma, strays)
    return batch._replace(rows=rows, importance=importance, noise=drawn.noise, key=drawn.key)


@jax.named_scope("sampling")
def reprioritized(
    config: Config, replay: Replay, batch: Batch, info: dict[str, jax.Array], is_taken: Any = True
) -> Replay:
    if replay.priorities is None or config.priority_exponent is None:
        return replay
    # A dropped row has weight 0. It keeps an ordinary priority, so as not to skew the importances.
    error = jnp.clip(jnp.nan_to_num(abs(info["error"])), *_ERRORS)
    priority = jnp.where(batch.weight > 0, error, error.mean()) ** config.priority_exponent
    return replay.replace(priorities=replay.priorities.written(batch.rows, priority, is_taken))


def _strays(config: Config, state: LearnerState, obs: jax.Array, action: jax.Array) -> jax.Array:
    """As in Watkins's Q(lambda). Another discrete action is no small step from the policy's own."""
    rows = state.units.observation(obs.reshape(-1, obs.shape[-1]))
    own = models.choose(config, state, state.actor.weights, rows).action.reshape(action.shape)
    return ((own > 0) != (action > 0)).any(-1)


def _runs_own_code(config: Config) -> bool:
    return any((config.actor_loss, config.critic_loss, config.metrics))
