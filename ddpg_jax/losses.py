"""The objectives of DDPG. Every `weight` is `[B]`, with 0 for a dropped transition."""

import chex
import jax
import jax.numpy as jnp


def critic_loss(q: jax.Array, target: jax.Array, weight: jax.Array) -> jax.Array:
    """Mean squared error of the values `[B]` against their targets `[B]`."""
    chex.assert_equal_shape([q, target, weight])
    return jnp.mean(weight * (q - target) ** 2)


def actor_loss(
    q: jax.Array, pre_tanh: jax.Array, weight: jax.Array, saturation_penalty: float | None
) -> jax.Array:
    """Minus the value `[B]` of the actor's actions, plus a penalty on its output `[B, A]`.

    Deep in tanh's tails the gradient vanishes, and an actor that got there early would stay.
    """
    chex.assert_equal_shape_prefix([q, pre_tanh, weight], 1)
    loss = -q
    if saturation_penalty is not None:
        loss += saturation_penalty * jnp.mean(pre_tanh**2, -1)
    return jnp.mean(weight * loss)
