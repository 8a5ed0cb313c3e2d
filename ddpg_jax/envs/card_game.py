"""The card game of TF-Agents' tutorial on environments, in pure JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from ddpg_jax.envs.protocol import Environment, Step
from ddpg_jax.spaces.specs import BoundedArraySpec


class CardGame(Environment):
    """Ask for cards of 1 to 10, and stop as near to 21 as you dare."""

    def observation_spec(self, params: Any) -> BoundedArraySpec:
        return BoundedArraySpec((1,), jnp.int32, minimum=0, name="observation")

    def action_spec(self, params: Any) -> BoundedArraySpec:
        return BoundedArraySpec((), jnp.int32, minimum=0, maximum=1, name="action")

    def reset(self, key: jax.Array, params: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(1, jnp.int32), jnp.int32(0)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array, params: Any) -> Step:
        total = state + action * jax.random.randint(key, (), 1, 11, jnp.int32)
        is_over = (action == 0) | (total >= 21)
        payment = jnp.where(total > 21, -21, total - 21)
        return Step(total[None], total, jnp.where(is_over, payment, 0), is_over)
