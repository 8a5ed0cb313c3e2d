"""The conversion between an environment's units and the networks' own."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.spaces.bijectors import AffineBijector, TanhBijector

# A feature that has been constant until now would otherwise arrive as an enormous input.
_MOST_DEVIATIONS = 10.0
_SETTLED_COUNT = 30


class Moments(struct.PyTreeNode):
    """A running mean and variance."""

    # A float, so that it cannot wrap. Once it stops rising, old data is slowly forgotten.
    count: jax.Array
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Self:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(jnp.float32(0), zeros, zeros)

    def including(self, batch: jax.Array, valid: jax.Array) -> Self:
        """Merges in the rows of `batch` `[N, ...]` that are `valid` `[N]`."""
        valid = jnp.expand_dims(valid, range(1, batch.ndim))
        count = self.count + valid.sum(dtype=jnp.float32)
        share = 1 / jnp.maximum(count, 1)
        shift = share * jnp.where(valid, batch - self.mean[None], 0).sum(0)
        mean = self.mean + shift
        squares = jnp.where(valid, (batch - mean[None]) ** 2, 0).sum(0)
        variance = share * self.count * (self.variance + shift**2) + share * squares
        return type(self)(count, mean, variance)

    def standardize(self, x: jax.Array) -> jax.Array:
        factor = jnp.where(self.count > 0, 1 / self._unit, 1)
        mean, factor = (jnp.broadcast_to(value, x.shape) for value in (self.mean, factor))
        return jnp.clip((x - mean) * factor, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def tamed(self, batch: jax.Array) -> jax.Array:
        """`batch` without outliers, one of which could swell the variance for the rest of a run."""
        settled = (self.count >= _SETTLED_COUNT) & (self.variance > 0)
        reach = jnp.where(settled, _MOST_DEVIATIONS * self._unit, jnp.inf)
        return jnp.clip(batch, (self.mean - reach)[None], (self.mean + reach)[None])

    @property
    def _unit(self) -> jax.Array:
        # The floor is relative, so that tiny features count and rounding noise does not.
        return jnp.sqrt(self.variance) + 1e-6 * abs(self.mean) + 1e-18


class Units(struct.PyTreeNode):
    """Networks see actions in [-1, 1] and, unless switched off, scaled observations and rewards."""

    bounds: AffineBijector
    observations: Moments | None
    rewards: Moments | None

    def including(self, obs: jax.Array, reward: jax.Array, valid: jax.Array) -> Self:
        # Rewards are not tamed: a rare large one is often the point of the task.
        seen = self.observations
        return self.replace(
            observations=seen and seen.including(seen.tamed(obs), valid),
            rewards=self.rewards and self.rewards.including(reward, valid),
        )

    def observation(self, obs: jax.Array) -> jax.Array:
        return obs if self.observations is None else self.observations.standardize(obs)

    def squash(self, pre_tanh: jax.Array) -> jax.Array:
        """An actor's output as the critic takes it: 0 in a dimension whose bounds are equal."""
        return self.where_free(TanhBijector().forward(pre_tanh))

    def where_free(self, x: jax.Array) -> jax.Array:
        return jnp.where(jnp.broadcast_to(self.bounds.scale > 0, x.shape), x, 0)

    def value_unit(self, reward_scale: float | None) -> jax.Array:
        """What a critic's output of 1 is worth in the environment's rewards."""
        if self.rewards is None or reward_scale is None:
            return jnp.float32(1)
        # Not centred: a shift in rewards would change what ending an episode is worth.
        size = jnp.sqrt(self.rewards.variance + self.rewards.mean**2)
        return jnp.where(size > 0, size, 1) / reward_scale
