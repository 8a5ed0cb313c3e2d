"""Exploration by perturbing the actor's weights (Plappert et al. 2018).

Each environment acts with weights + scale * direction. Its direction is standard normal, and lasts
for an episode. The scale adapts, so that the actions move by `Config.parameter_noise`.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from ddpg_jax.algorithm import models, modules
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import loops
from ddpg_jax.backends.types import PRNGKey
from ddpg_jax.buffers.transitions import Action, Obs
from ddpg_jax.config.config import Config

# The paper's factor, by which each adaptation changes the scale.
_ADAPTATION = 1.01
# If the distance is out of reach, as for one discrete choice, the scale must still be finite.
_SCALE_RANGE = (1e-8, 1e3)


class Perturbation(struct.PyTreeNode):
    """The state of parameter noise.

    Attributes:
        scale: The standard deviation of the noise on each weight.
        directions: For each environment, a number for each of the actor's parameters.
    """

    scale: Float[Array, ""]
    directions: Float[Array, "envs parameters"]

    @classmethod
    def init(cls, config: Config, state: LearnerState) -> Self:
        """Starts with a scale that equals the wanted distance, as the authors' code does."""
        flat, _ = ravel_pytree(modules.trainable(state.actor.weights))
        directions = jnp.zeros((config.vector_size, len(flat)), jnp.float32)
        return cls(jnp.asarray(config.parameter_noise, jnp.float32), directions)

    def redrawn(self, key: PRNGKey, starts: Bool[Array, " envs"]) -> Self:
        """Draws a new direction for each environment whose episode `starts`."""

        def redraw(old: Array) -> Array:
            return jnp.where(starts[:, None], jax.random.normal(key, old.shape, old.dtype), old)

        is_needed = loops.for_any_member(starts.any())
        directions = jax.lax.cond(is_needed, redraw, lambda old: old, self.directions)
        return self.replace(directions=directions)

    def act(
        self, config: Config, state: LearnerState, obs: Float[Array, "envs obs"]
    ) -> Float[Array, "envs action"]:
        """Maps raw observations to the perturbed actors' actions, on [-1, 1]."""

        def of_one(direction: Float[Array, " parameters"], obs: Obs) -> Action:
            return self._actions(config, state, direction, obs[None])[0]

        return jax.vmap(of_one)(self.directions, models.observed(state, obs))

    def adapted_scale(
        self, config: Config, state: LearnerState, obs: Obs, key: PRNGKey
    ) -> Float[Array, ""]:
        """Returns the next scale, from how far a fresh perturbation moves a batch's actions."""
        obs = models.observed(state, obs)
        direction = jax.random.normal(key, self.directions.shape[1:], jnp.float32)
        plain = models.choose(config, state, state.actor.weights, obs).action
        distance = jnp.sqrt(jnp.mean((self._actions(config, state, direction, obs) - plain) ** 2))
        assert config.parameter_noise is not None
        factor = jnp.where(distance > config.parameter_noise, 1 / _ADAPTATION, _ADAPTATION)
        return jnp.clip(self.scale * factor, *_SCALE_RANGE)

    def _actions(
        self, config: Config, state: LearnerState, direction: Float[Array, " parameters"], obs: Obs
    ) -> Action:
        flat, unravel = ravel_pytree(modules.trainable(state.actor.weights))
        perturbed = unravel(flat + (self.scale * direction).astype(flat.dtype))
        weights = modules.with_trainable(state.actor.weights, perturbed)
        return models.choose(config, state, weights, obs).action
