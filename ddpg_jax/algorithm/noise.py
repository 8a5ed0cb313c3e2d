"""Exploration noise. Every value of a built-in process is standard normal."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError

# Equal Ornstein-Uhlenbeck processes whose time constants are evenly spaced in the logarithm add up
# to a 1/f spectrum, here for periods from 2 to several thousand steps.
_PINK_CORRELATIONS = np.exp(-1 / (0.75 * 4.0 ** np.arange(7))).astype(np.float32)


def standard_normal(words: jax.Array) -> jax.Array:
    """One standard normal number from each random uint32."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(words) - 1)


def uniform(words: jax.Array) -> jax.Array:
    """One number strictly between 0 and 1 from each random uint32."""
    return (jnp.float32(words >> 9) + 0.5) / 2**23


def fresh_shape(config: Config, action_size: int) -> tuple[int, ...]:
    """Of the standard normal numbers that each step takes."""
    shape = config.num_envs, action_size
    return (len(_PINK_CORRELATIONS), *shape) if config.noise == "pink" else shape


def start(config: Config, fresh: jax.Array, key: jax.Array | None) -> Any:
    """The state of a process that has been running for ever. Only a user's own takes the key."""
    if isinstance(config.noise, str):
        return fresh
    assert key is not None
    state = config.noise.init(key, (config.num_envs, fresh.shape[-1]))
    # A loop's carry needs the types that a step gives.
    stepped, _ = jax.eval_shape(config.noise.step, key, state, config)
    return jax.tree.map(lambda x, like: jnp.asarray(x).astype(like.dtype), state, stepped)


def advance(
    config: Config, state: Any, fresh: jax.Array, key: jax.Array | None
) -> tuple[Any, jax.Array]:
    """The next state, and the noise."""
    if not isinstance(config.noise, str):
        assert key is not None
        state, value = config.noise.step(key, state, config)
        if jnp.shape(value) != fresh.shape:
            raise InputError(f"noise must step to shape {fresh.shape}, got {jnp.shape(value)}.")
        return state, jnp.asarray(value, jnp.float32)
    if config.noise == "pink":
        state = _correlated(state, fresh, _PINK_CORRELATIONS[:, None, None])
        return state, state.sum(0) / math.sqrt(len(state))
    if config.noise_correlation is not None:
        fresh = _correlated(state, fresh, config.noise_correlation)
    return fresh, fresh


def scale(config: Config) -> Any:
    """One number, or a column with one for each environment."""
    if config.noise_scale_min is None:
        return config.noise_scale
    share = np.linspace(0, 1, config.num_envs, dtype=np.float32)[:, None]
    return config.noise_scale_min + share * (config.noise_scale - config.noise_scale_min)


def warm_up(config: Config, value: jax.Array, fresh: jax.Array) -> jax.Array:
    """Actions uniform on [-1, 1], and as correlated in time as a built-in noise is."""
    return jax.lax.erf((value if isinstance(config.noise, str) else fresh) / math.sqrt(2))


def _correlated(state: jax.Array, fresh: jax.Array, correlation: Any) -> jax.Array:
    return correlation * state + jnp.sqrt(1 - correlation**2) * fresh
