"""The card game of TF-Agents' tutorial on environments, in pure JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ddpg_jax.backends.types import PRNGKey
from ddpg_jax.envs.protocol import Environment, EnvParams, EnvState, Step
from ddpg_jax.spaces.specs import BoundedArraySpec


class CardGame(Environment):
    """Draw cards worth 1 to 10, and stop as close to 21 as possible without going over.

    Action 1 draws a card and action 0 stops. The final reward is the total minus 21, or -21 for a
    total above 21.
    """

    def observation_spec(self, params: EnvParams) -> BoundedArraySpec:
        return BoundedArraySpec((1,), jnp.int32, minimum=0, name="observation")

    def action_spec(self, params: EnvParams) -> BoundedArraySpec:
        return BoundedArraySpec((), jnp.int32, minimum=0, maximum=1, name="action")

    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Int[Array, "1"], Int[Array, ""]]:
        return jnp.zeros(1, jnp.int32), jnp.int32(0)

    def step(self, key: PRNGKey, state: EnvState, action: jax.Array, params: EnvParams) -> Step:
        total = state + action * jax.random.randint(key, (), 1, 11, jnp.int32)
        is_over = (action == 0) | (total >= 21)
        reward = jnp.where(total > 21, -21, total - 21)
        return Step(total[None], total, jnp.where(is_over, reward, 0), is_over)
