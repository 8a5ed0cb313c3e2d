"""The best policy of a run so far, by the mean return of its evaluations."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from ddpg_jax.algorithm import learner
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.algorithm.normalize import Units
from ddpg_jax.backends import loops
from ddpg_jax.backends.types import Params


class Best(struct.PyTreeNode):
    """A policy's arrays, and its score. Until an evaluation has a return, it is the latest policy.

    Attributes:
        score: The highest mean return so far, or minus infinity.
    """

    score: Float[Array, ""]
    weights: Params
    units: Units

    @classmethod
    def of(cls, state: LearnerState, score: Float[Array, ""] | float = -jnp.inf) -> Self:
        """Takes a learner's current policy."""
        return cls(jnp.asarray(score, jnp.float32), *learner.policy_arrays(state))

    def updated(self, state: LearnerState, mean_return: Float[Array, ""]) -> Self:
        """Takes the current policy if it has scored higher. The earlier one wins a tie."""
        new = self.of(state, jnp.where(jnp.isnan(mean_return), -jnp.inf, mean_return))
        return loops.kept_if((new.score > self.score) | jnp.isneginf(self.score), new, self)
