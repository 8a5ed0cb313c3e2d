"""The conversion between an environment's units and the networks' own."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.spaces.bijectors import AffineBijector, TanhBijector

# A feature that has been constant until now would otherwise arrive as an enormous input.
_MOST_DEVIATIONS = 10.0
_SETTLED_COUNT = 30
# How far past the range of the others an observed number is an outlier: about as many deviations.
_MOST_RANGES = 3.0
# How many times the size of every other a lone reward may be.
_MOST_REWARDS = 30.0
# Below any number that replay keeps, and finite.
_NOTHING = -1e30


class RunningStatistics(struct.PyTreeNode):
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

    def clip_outliers(self, batch: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        """`batch` without outliers, one of which could swell the variance for the rest of a run.

        Until there is a deviation to go by, they are judged by the range from `low` to `high`.
        """
        settled = (self.count >= _SETTLED_COUNT) & (self.variance > 0)
        deviations, ranges = _MOST_DEVIATIONS * self._unit, _MOST_RANGES * (high - low)
        least = jnp.where(settled, self.mean - deviations, low - ranges)
        most = jnp.where(settled, self.mean + deviations, high + ranges)
        return jnp.clip(batch, least[None], most[None])

    @property
    def _unit(self) -> jax.Array:
        # The floor is relative, so that tiny features count and rounding noise does not.
        return jnp.sqrt(self.variance) + 1e-6 * abs(self.mean) + 1e-18


class Extremes(struct.PyTreeNode):
    """The two largest values so far of each observed number, of its negative, and of |reward|.

    No single step can move the second largest far. So it tells a glitch, which comes once, from a
    rare large value that is the point of a task, and comes again.
    """

    largest: jax.Array
    second: jax.Array

    @classmethod
    def empty(cls, observations: int) -> Self:
        nothing = jnp.array([_NOTHING] * 2 * observations + [0], jnp.float32)
        return cls(nothing, nothing)

    def including(self, obs: jax.Array, reward: jax.Array, valid: jax.Array) -> Self:
        def merged(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            runner_up = jnp.maximum(jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1]))
            return jnp.maximum(a[0], b[0]), runner_up

        values = jnp.concatenate([obs, -obs, abs(reward)[:, None]], 1)
        values, nothing = jnp.where(valid[:, None], values, _NOTHING), jnp.float32(_NOTHING)
        new = jax.lax.reduce((values, jnp.full_like(values, nothing)), (nothing,) * 2, merged, (0,))
        return type(self)(*merged((self.largest, self.second), new))

    @property
    def observation_range(self) -> tuple[jax.Array, jax.Array]:
        """Without the lowest value and the highest. It is empty until there have been three."""
        high, negated_low = jnp.split(self.second[:-1], 2)
        return -negated_low, high


class Units(struct.PyTreeNode):
    """Networks see actions in [-1, 1] and, unless switched off, scaled observations and rewards."""

    bounds: AffineBijector
    observations: RunningStatistics | None
    rewards: RunningStatistics | None
    # While training, if anything is scaled.
    extremes: Extremes | None = None

    def including(self, obs: jax.Array, reward: jax.Array, valid: jax.Array) -> Self:
        if self.extremes is None:
            return self
        units = self.replace(extremes=(extremes := self.extremes.including(obs, reward, valid)))
        if seen := self.observations:
            low, high = extremes.observation_range
            clipped = seen.clip_outliers(obs, low, high)
            units = units.replace(observations=seen.including(clipped, valid & (low <= high).all()))
        if self.rewards:
            # The largest stays out, and the one that it displaces comes in for it.
            is_largest = abs(reward) > extremes.second[-1]
            counted = jnp.where(is_largest, self.extremes.largest[-1], reward)
            units = units.replace(rewards=self.rewards.including(counted, valid))
        return units

    def without_outlier(self, reward: jax.Array, n_step: int = 1) -> jax.Array:
        """Sums of up to `n_step` rewards, clipped where one reward dwarfs all others so far.

        Replay keeps it as it was, so it counts in full once another like it has come.
        """
        if self.rewards is None or self.extremes is None:
            return reward
        limit = self._reward_limit * max(n_step / _MOST_REWARDS, 1)
        return jnp.clip(reward, -limit, limit)

    @property
    def _reward_limit(self) -> jax.Array:
        """If all other rewards have been zero, the largest is all that there is to learn from."""
        assert self.extremes
        second = self.extremes.second[-1]
        return jnp.where(second > 0, _MOST_REWARDS * second, jnp.inf)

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
        square = self.rewards.variance + self.rewards.mean**2
        if self.extremes is not None:
            largest = jnp.minimum(self.extremes.largest[-1], self._reward_limit)
            square += largest**2 / jnp.maximum(self.rewards.count, 1)
        size = jnp.sqrt(square)
        return jnp.where(size > 0, size, 1) / reward_scale
