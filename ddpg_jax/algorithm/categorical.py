"""Distributions of returns over evenly spaced atoms (Bellemare et al. 2017)."""

from typing import Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

# Returns still to come can pass those seen, which are summed backwards in time.
_MARGIN = 1.25


def mean(logits: jax.Array, support: jax.Array) -> jax.Array:
    """From `[..., atoms]` to `[...]`."""
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    return (weights * jnp.broadcast_to(support, logits.shape)).sum(-1) / weights.sum(-1)


def project(values: jax.Array, chances: jax.Array, support: jax.Array) -> jax.Array:
    """Shares the chance of each of `values` `[B, N]` between its two nearest atoms: `[B, atoms]`.

    A value beyond the support goes to its end.
    """
    chex.assert_rank([values, chances, support], [2, 2, 1])
    last = len(support) - 1
    place = jnp.clip((values - support[0]) * (last / (support[-1] - support[0])), 0, last)
    distance = abs(place[:, :, None] - jnp.arange(last + 1, dtype=jnp.float32)[None, None])
    return (chances[:, :, None] * jnp.maximum(1 - distance, 0)).sum(1)


class ReturnRange(struct.PyTreeNode):
    """The extremes of the rewards and discounted sums of rewards so far, and always 0."""

    sums: jax.Array
    low: jax.Array
    high: jax.Array

    @classmethod
    def empty(cls, num_envs: int) -> Self:
        return cls(jnp.zeros(num_envs, jnp.float32), jnp.float32(0), jnp.float32(0))

    def including(self, reward: jax.Array, terminated: jax.Array, gamma: float) -> Self:
        sums = gamma * self.sums + reward
        low = jnp.minimum(self.low, jnp.minimum(sums, reward).min())
        high = jnp.maximum(self.high, jnp.maximum(sums, reward).max())
        # A sum runs on through a time limit, as values do.
        return type(self)(jnp.where(terminated, 0, sums), low, high)

    @property
    def ends(self) -> tuple[jax.Array, jax.Array]:
        return _MARGIN * self.low, jnp.where(self.high > self.low, _MARGIN * self.high, 1)
