"""The conversion between the environment's units and the networks' units.

The networks see actions in [-1, 1]. Unless the configuration turns it off, they also see
observations standardised by their running mean and variance, and rewards divided by their running
root mean square. Outliers are kept out of these statistics, since one could spoil a whole run.
Images for the encoder need no statistics, and are scaled to [-0.5, 0.5].
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float

from ddpg_jax.buffers.transitions import Action, Obs
from ddpg_jax.spaces.bijectors import AffineBijector, TanhBijector
from ddpg_jax.spaces.packing import Packing

type Reward = Float[Array, "*batch"]

# Standardised values are clipped to this. A feature that has been constant until now would
# otherwise arrive as an enormous input.
_MAX_STDS = 10.0
# After this many samples, the standard deviation is trusted to tell outliers.
_SETTLED_COUNT = 30
# Until then, an outlier is this many ranges beyond the range of the others, which is about as far.
_MAX_RANGES = 3.0
# The largest reward is clipped to this many times the second largest.
_MAX_REWARD_RATIO = 30.0
# Stands for minus infinity. It is below any number that replay keeps, but finite.
_LOWEST = -1e30


class RunningStatistics(struct.PyTreeNode):
    """A running mean and variance."""

    # A float, so that it cannot wrap. Once it stops rising, old data is slowly forgotten.
    count: Float[Array, ""]
    mean: Float[Array, "*features"]
    variance: Float[Array, "*features"]
    # Of `count`, the samples that each feature has not seen. None stands for zeros.
    unseen: Float[Array, "*features"] | None = None

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Self:
        """Returns the statistics of no samples."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(jnp.float32(0), zeros, zeros)

    def update(self, batch: Float[Array, " batch *features"], valid: Bool[Array, " batch"]) -> Self:
        """Merges in the rows of `batch` that are `valid`."""
        valid = jnp.expand_dims(valid, range(1, batch.ndim))
        new = self.replace(count=self.count + valid.sum(dtype=jnp.float32))
        weight = 1 / jnp.maximum(new.samples, 1)
        shift = weight * jnp.where(valid, batch - self.mean[None], 0).sum(0)
        mean = self.mean + shift
        squares = jnp.where(valid, (batch - mean[None]) ** 2, 0).sum(0)
        variance = weight * self.samples * (self.variance + shift**2) + weight * squares
        return new.replace(mean=mean, variance=variance)

    @property
    def samples(self) -> Array:
        """How many samples each feature has seen."""
        return self.count if self.unseen is None else self.count - self.unseen

    def standardize(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Returns (x - mean) / std, clipped to [-10, 10]."""
        factor = jnp.where(self.samples > 0, 1 / self._std, 1)
        mean, factor = (jnp.broadcast_to(value, x.shape) for value in (self.mean, factor))
        return jnp.clip((x - mean) * factor, -_MAX_STDS, _MAX_STDS)

    def clip_outliers(self, x: Obs, low: Float[Array, " obs"], high: Float[Array, " obs"]) -> Obs:
        """Clips outliers, one of which could inflate the variance for the rest of a run.

        Until the standard deviation can be trusted, they are judged by the range `low` to `high`.
        """
        settled = (self.samples >= _SETTLED_COUNT) & (self.variance > 0)
        std_margin, range_margin = _MAX_STDS * self._std, _MAX_RANGES * (high - low)
        lower = jnp.where(settled, self.mean - std_margin, low - range_margin)
        upper = jnp.where(settled, self.mean + std_margin, high + range_margin)
        return jnp.clip(x, lower[None], upper[None])

    @property
    def _std(self) -> Float[Array, "*features"]:
        # The floor is relative, so that tiny features count and rounding noise does not.
        return jnp.sqrt(self.variance) + 1e-6 * abs(self.mean) + 1e-18


class Extremes(struct.PyTreeNode):
    """The largest and second largest values so far of the vector `[obs, -obs, |reward|]`.

    No single step can move the second largest far. So it tells a glitch, which comes once, from a
    rare large value that is the point of a task, and comes again.
    """

    largest: Float[Array, " entries"]
    second: Float[Array, " entries"]

    @classmethod
    def empty(cls, obs_size: int) -> Self:
        """Returns the extremes before any step."""
        lowest = jnp.array([_LOWEST] * 2 * obs_size + [0], jnp.float32)
        return cls(lowest, lowest)

    def update(self, obs: Obs, reward: Reward, valid: Bool[Array, "*batch"]) -> Self:
        """Merges in the `valid` rows of one vector step."""

        def top_two(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
            runner_up = jnp.maximum(jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1]))
            return jnp.maximum(a[0], b[0]), runner_up

        values = jnp.concatenate([obs, -obs, abs(reward)[:, None]], 1)
        values, lowest = jnp.where(valid[:, None], values, _LOWEST), jnp.float32(_LOWEST)
        new = jax.lax.reduce((values, jnp.full_like(values, lowest)), (lowest,) * 2, top_two, (0,))
        return type(self)(*top_two((self.largest, self.second), new))

    @property
    def observation_range(self) -> tuple[Float[Array, " obs"], Float[Array, " obs"]]:
        """The second lowest value and the second highest. The range is empty before three steps."""
        high, negated_low = jnp.split(self.second[:-1], 2)
        return -negated_low, high


class Units(struct.PyTreeNode):
    """What converts observations, actions and rewards to the networks' units and back.

    Attributes:
        bounds: The map from [-1, 1] onto the action's bounds.
        observations: The observations' statistics, or None if they are not normalised.
        rewards: The rewards' statistics, or None if they are not scaled.
        extremes: What tells outliers while training. It is None if nothing is scaled.
        with_images: The observation's packing, if it has images for the encoder. The statistics are
            then those of its other parts.
    """

    bounds: AffineBijector
    observations: RunningStatistics | None
    rewards: RunningStatistics | None
    extremes: Extremes | None = None
    with_images: Packing | None = struct.field(pytree_node=False, default=None)

    def with_statistics(self, packing: Packing) -> Packing:
        """Returns the parts of an observation that the statistics cover."""
        return packing.vectors if self.with_images else packing

    def update(self, obs: Obs, reward: Reward, valid: Bool[Array, "*batch"]) -> Self:
        """Adds the `valid` rows of one vector step to the statistics."""
        if self.extremes is None:
            return self
        if packing := self.with_images:
            obs = packing.select(obs, packing.vectors)
        extremes = self.extremes.update(obs, reward, valid)
        observations, rewards = self.observations, self.rewards
        if observations:
            low, high = extremes.observation_range
            clipped = observations.clip_outliers(obs, low, high)
            observations = observations.update(clipped, valid & (low <= high).all())
        if rewards:
            # The largest reward so far is held back, and the one that it displaces is counted.
            is_largest = abs(reward) > extremes.second[-1]
            counted = jnp.where(is_largest, self.extremes.largest[-1], reward)
            rewards = rewards.update(counted, valid)
        return self.replace(observations=observations, rewards=rewards, extremes=extremes)

    def clip_reward(self, reward: Reward, n_step: int = 1) -> Reward:
        """Clips sums of up to `n_step` rewards, where one reward dwarfs all the others so far.

        Replay keeps the reward unclipped, so it counts in full once another like it has come.
        """
        if self.rewards is None or self.extremes is None:
            return reward
        limit = self._reward_limit * max(n_step / _MAX_REWARD_RATIO, 1)
        return jnp.clip(reward, -limit, limit)

    @property
    def _reward_limit(self) -> Float[Array, ""]:
        """If all other rewards have been zero there is none, or nothing could be learned."""
        assert self.extremes
        second = self.extremes.second[-1]
        return jnp.where(second > 0, _MAX_REWARD_RATIO * second, jnp.inf)

    def normalize_obs(self, obs: Obs) -> Obs:
        """Standardises flat raw observations, if the configuration normalises them."""
        if (packing := self.with_images) is None:
            return obs if self.observations is None else self.observations.standardize(obs)
        pieces = packing.pieces(obs)
        pieces |= {part: pieces[part] / 255 - 0.5 for part in packing.images}
        if self.observations is not None:
            vectors = self.observations.standardize(packing.select(obs, packing.vectors))
            pieces |= packing.vectors.pieces(vectors)
        return jnp.concatenate(list(pieces.values()), -1)

    def squash(self, pre_tanh: Action) -> Action:
        """Applies tanh to the actor's output, which gives the action as the critic takes it."""
        return self.mask_fixed(TanhBijector().forward(pre_tanh))

    def mask_fixed(self, x: Action) -> Action:
        """Zeroes the action dimensions that are fixed, because their two bounds are equal."""
        return jnp.where(jnp.broadcast_to(self.bounds.scale > 0, x.shape), x, 0)

    def value_unit(self, reward_scale: float | None) -> Float[Array, ""]:
        """Returns the reward that a critic's output of 1 stands for: RMS(reward) / reward_scale."""
        if self.rewards is None or reward_scale is None:
            return jnp.float32(1)
        # Rewards are not centred, as a shift would change what ending an episode is worth.
        mean_square = self.rewards.variance + self.rewards.mean**2
        if self.extremes is not None:  # Counts the reward that `update` held back.
            largest = jnp.minimum(self.extremes.largest[-1], self._reward_limit)
            mean_square += largest**2 / jnp.maximum(self.rewards.count, 1)
        rms = jnp.sqrt(mean_square)
        return jnp.where(rms > 0, rms, 1) / reward_scale
