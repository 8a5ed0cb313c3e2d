"""Exploration noise, as a process whose every value is standard normal."""

import math

import jax
import jax.numpy as jnp


def standard_normal(words: jax.Array) -> jax.Array:
    """One standard normal number from each random uint32."""
    inside_unit_interval = (jnp.float32(words >> 9) + 0.5) / 2**23
    return math.sqrt(2) * jax.lax.erf_inv(2 * inside_unit_interval - 1)


def advance(noise: jax.Array, fresh: jax.Array, correlation: float | None) -> jax.Array:
    """One step of an Ornstein-Uhlenbeck process, or of white noise if `correlation` is None."""
    if correlation is None:
        return fresh
    return correlation * noise + jnp.sqrt(1 - correlation**2) * fresh


def as_uniform(noise: jax.Array) -> jax.Array:
    """Uniform on [-1, 1], and as correlated in time as the noise is: the warm-up's actions."""
    return jax.lax.erf(noise / math.sqrt(2))
