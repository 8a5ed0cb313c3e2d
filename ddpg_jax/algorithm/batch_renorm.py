"""Batch renormalisation (Ioffe 2017), with the settings of CrossQ's authors."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MOMENTUM, _EPSILON = 0.99, 1e-3
_LARGEST_R, _LARGEST_D = 3.0, 5.0
# For so many training passes it is plain batch normalisation, while the running statistics settle.
WARMUP_PASSES = 100_000


class BatchRenorm(nn.Module):
    """Batch normalisation whose training passes are corrected towards the running statistics.

        training:    y = scale * ((x - batch mean) / batch std * r + d) + bias
        otherwise:   y = scale * (x - running mean) / running std + bias

    r = batch std / running std and d = (batch mean - running mean) / running std. Both are
    clipped, and are constants to the gradient.
    """

    @nn.compact
    def __call__(self, x: Float[Array, "*batch size"], train: bool) -> Float[Array, "*batch size"]:
        size, axes, x = x.shape[-1], tuple(range(x.ndim - 1)), x.astype(jnp.float32)
        scale = self.variable("params", "scale", jnp.ones, size, jnp.float32).value
        bias = self.variable("params", "bias", jnp.zeros, size, jnp.float32).value
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, size, jnp.float32)
        running_variance = self.variable("batch_stats", "variance", jnp.ones, size, jnp.float32)
        passes = self.variable("batch_stats", "passes", jnp.zeros, (), jnp.int32)
        running_factor = jax.lax.rsqrt(running_variance.value + _EPSILON)

        def rows(vector: Float[Array, " size"]) -> Float[Array, "*batch size"]:
            return jnp.broadcast_to(vector, x.shape)

        if not train:
            return (x - rows(running_mean.value)) * rows(scale * running_factor) + rows(bias)
        mean = x.mean(axes)
        variance = jnp.square(x - rows(mean)).mean(axes)
        factor, is_warm = jax.lax.rsqrt(variance + _EPSILON), passes.value >= WARMUP_PASSES
        r = jnp.clip(running_factor / factor, 1 / _LARGEST_R, _LARGEST_R)
        d = jnp.clip((mean - running_mean.value) * running_factor, -_LARGEST_D, _LARGEST_D)
        r, d = jax.lax.stop_gradient((jnp.where(is_warm, r, 1), jnp.where(is_warm, d, 0)))
        running_mean.value += (1 - _MOMENTUM) * (mean - running_mean.value)
        running_variance.value += (1 - _MOMENTUM) * (variance - running_variance.value)
        passes.value = jnp.minimum(passes.value + 1, WARMUP_PASSES)
        return (x - rows(mean)) * rows(scale * r * factor) + rows(scale * d + bias)
