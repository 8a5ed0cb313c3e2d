"""Exploration noise: white, Ornstein-Uhlenbeck, pink, or a custom process.

A built-in process filters `white`, an array of fresh standard normal numbers. Each of its values is
standard normal too, so the processes differ only in their correlation over time.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from ddpg_jax.backends.types import PRNGKey, PyTree, Scalar
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError

type Noise = Float[Array, "envs action"]
# Pink noise has a leading axis, for the processes that it sums.
type WhiteNoise = Float[Array, "*processes envs action"]

# Equal Ornstein-Uhlenbeck processes whose time constants are evenly spaced in the logarithm add up
# to a 1/f spectrum, here for periods from 2 to several thousand steps.
_PINK_CORRELATIONS = np.exp(-1 / (0.75 * 4.0 ** np.arange(7))).astype(np.float32)


def standard_normal(words: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Turns each random uint32 into a standard normal number."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(words) - 1)


def uniform(words: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Turns each random uint32 into a uniform number strictly between 0 and 1."""
    return (jnp.float32(words >> 9) + 0.5) / 2**23


def white_shape(config: Config, action_size: int) -> tuple[int, ...]:
    """Returns the shape of the white noise that `init` and `step` take."""
    shape = config.vector_size, action_size
    return (len(_PINK_CORRELATIONS), *shape) if config.noise == "pink" else shape


def init(config: Config, white: WhiteNoise, key: PRNGKey | None) -> PyTree:
    """Returns the first state: stationary for a built-in process, and from `key` for a custom."""
    if isinstance(config.noise, str):
        return white
    assert key is not None
    state = config.noise.init(key, (config.vector_size, white.shape[-1]))
    # A loop's carry needs the dtypes that a step gives.
    stepped, _ = jax.eval_shape(config.noise.step, key, state, config)
    return jax.tree.map(lambda x, like: jnp.asarray(x).astype(like.dtype), state, stepped)


def step(
    config: Config, state: PyTree, white: WhiteNoise, key: PRNGKey | None
) -> tuple[PyTree, Noise]:
    """Advances the process by one step, and returns its next state and the unscaled noise."""
    if not isinstance(config.noise, str):
        assert key is not None
        state, noise = config.noise.step(key, state, config)
        if jnp.shape(noise) != white.shape:
            raise InputError(f"noise must step to shape {white.shape}, got {jnp.shape(noise)}.")
        return state, jnp.asarray(noise, jnp.float32)
    if config.noise == "pink":
        state = _ornstein_uhlenbeck(state, white, _PINK_CORRELATIONS[:, None, None])
        return state, state.sum(0) / math.sqrt(len(state))
    if config.noise_correlation is None:
        return white, white
    state = _ornstein_uhlenbeck(state, white, config.noise_correlation)
    return state, state


def scale(config: Config) -> Scalar:
    """Returns the noise's standard deviation: one number, or `[envs, 1]` if they differ."""
    if config.noise_scale_min is None:
        return config.noise_scale
    fraction = np.linspace(0, 1, config.vector_size, dtype=np.float32)[:, None]
    return config.noise_scale_min + fraction * (config.noise_scale - config.noise_scale_min)


def warmup_actions(config: Config, noise: Noise, white: WhiteNoise) -> Float[Array, "envs action"]:
    """Returns actions that are uniform on [-1, 1], and as correlated in time as built-in noise."""
    return jax.lax.erf((noise if isinstance(config.noise, str) else white) / math.sqrt(2))


def _ornstein_uhlenbeck(state: WhiteNoise, white: WhiteNoise, correlation: Scalar) -> WhiteNoise:
    """One step of x' = c x + sqrt(1 - c^2) white, which keeps the variance at 1."""
    return correlation * state + jnp.sqrt(1 - correlation**2) * white
