"""Categorical distributions of returns over evenly spaced atoms.

See Bellemare et al. 2017, "A distributional perspective on reinforcement learning".
"""

from typing import Self

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float

# Future returns can exceed the observed sums, which are discounted backwards in time.
_MARGIN = 1.25


def mean(
    logits: Float[Array, "*batch atoms"], support: Float[Array, " atoms"]
) -> Float[Array, "*batch"]:
    """Returns the expected value, sum_i softmax(logits)_i support_i."""
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    return (weights * jnp.broadcast_to(support, logits.shape)).sum(-1) / weights.sum(-1)


def project(
    values: Float[Array, "batch n"], probs: Float[Array, "batch n"], support: Float[Array, " atoms"]
) -> Float[Array, "batch atoms"]:
    """Projects a distribution over `values` onto the atoms (Bellemare et al. 2017, equation 7).

    Each value's probability is split between its two nearest atoms z, which are dz apart:

        projected_i = sum_j probs_j max(1 - |clip(values_j, z_min, z_max) - z_i| / dz, 0)
    """
    chex.assert_rank([values, probs, support], [2, 2, 1])
    last = len(support) - 1
    position = jnp.clip((values - support[0]) * (last / (support[-1] - support[0])), 0, last)
    distance = abs(position[:, :, None] - jnp.arange(last + 1, dtype=jnp.float32)[None, None])
    return (probs[:, :, None] * jnp.maximum(1 - distance, 0)).sum(1)


class ReturnRange(struct.PyTreeNode):
    """A running estimate of the range of returns, which places the atoms if `Config` does not.

    Attributes:
        sums: Each environment's running sum, `gamma * sum + reward`.
        low: The lowest reward or sum so far, and at most 0.
        high: The highest reward or sum so far, and at least 0.
    """

    sums: Float[Array, " envs"]
    low: Float[Array, ""]
    high: Float[Array, ""]

    @classmethod
    def empty(cls, num_envs: int) -> Self:
        """Returns the range before any reward."""
        return cls(jnp.zeros(num_envs, jnp.float32), jnp.float32(0), jnp.float32(0))

    @classmethod
    def with_ends(cls, lowest: float, highest: float) -> Self:
        """Inverts `ends`, for no environments."""
        return cls(
            jnp.zeros(0, jnp.float32), *(jnp.float32(x / _MARGIN) for x in (lowest, highest))
        )

    def update(
        self, reward: Float[Array, " envs"], terminated: Bool[Array, " envs"], gamma: float
    ) -> Self:
        """Widens the range to include one vector step."""
        sums = gamma * self.sums + reward
        low = jnp.minimum(self.low, jnp.minimum(sums, reward).min())
        high = jnp.maximum(self.high, jnp.maximum(sums, reward).max())
        # A sum continues through a time limit, since values bootstrap through it too.
        return type(self)(jnp.where(terminated, 0, sums), low, high)

    @property
    def ends(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The lowest atom and the highest: the range with a margin, and never empty."""
        return _MARGIN * self.low, jnp.where(self.high > self.low, _MARGIN * self.high, 1)
