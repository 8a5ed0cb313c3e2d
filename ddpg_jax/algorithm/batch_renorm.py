"""Batch renormalisation (Ioffe 2017), with the settings of CrossQ's authors."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MOMENTUM, _EPSILON = 0.99, 1e-3
_LARGEST_R, _LARGEST_D = 3.0, 5.0
# For so many training passes it is plain batch normalisation, while the running statistics settle.
_WARMUP_PASSES = 100_000


class Affine(NamedTuple):
    """The map (x - mean) * factor + shift, of each feature."""

    mean: Float[Array, " size"]
    factor: Float[Array, " size"]
    shift: Float[Array, " size"]

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        mean, factor, shift = (jnp.broadcast_to(vector, x.shape) for vector in self)
        return (x.astype(jnp.float32) - mean) * factor + shift

    def folded_into(
        self, weights: Float[Array, "size outputs"], bias: Float[Array, " outputs"]
    ) -> tuple[Float[Array, "size outputs"], Float[Array, " outputs"]]:
        """Returns the dense layer that equals this map followed by the given layer."""
        return self.factor[:, None] * weights, (
            self.shift - self.mean * self.factor
        ) @ weights + bias


class BatchRenorm(nn.Module):
    """Batch normalisation whose training passes are corrected towards the running statistics.

        training:    y = scale * ((x - batch mean) / batch std * r + d) + bias
        otherwise:   y = scale * (x - running mean) / running std + bias

    r = batch std / running std and d = (batch mean - running mean) / running std. Both are
    clipped, and are constants to the gradient. It returns the map from x to y.

    Attributes:
        may_be_offset: Whether the mean may dwarf the spread, as a raw observation's may. Then the
            variance takes a second pass, since mean(x^2) - mean(x)^2 would lose its digits.
    """

    may_be_offset: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*batch size"], train: bool) -> Affine:
        size = x.shape[-1]
        scale = self.variable("params", "scale", jnp.ones, size, jnp.float32).value
        bias = self.variable("params", "bias", jnp.zeros, size, jnp.float32).value
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, size, jnp.float32)
        running_variance = self.variable("batch_stats", "variance", jnp.ones, size, jnp.float32)
        passes = self.variable("batch_stats", "passes", jnp.zeros, (), jnp.float32)
        running_factor = jax.lax.rsqrt(running_variance.value + _EPSILON)
        if not train:
            return Affine(running_mean.value, scale * running_factor, bias)

        rows = x.reshape(-1, size).astype(jnp.float32)
        mean = rows.mean(0)
        if self.may_be_offset:
            variance = rows.var(0)
        else:
            variance = jnp.maximum(jnp.square(rows).mean(0) - jnp.square(mean), 0)
        factor, is_warm = jax.lax.rsqrt(variance + _EPSILON), passes.value >= _WARMUP_PASSES
        r = jnp.clip(running_factor / factor, 1 / _LARGEST_R, _LARGEST_R)
        d = jnp.clip((mean - running_mean.value) * running_factor, -_LARGEST_D, _LARGEST_D)
        r, d = jax.lax.stop_gradient((jnp.where(is_warm, r, 1), jnp.where(is_warm, d, 0)))
        running_mean.value += (1 - _MOMENTUM) * (mean - running_mean.value)
        running_variance.value += (1 - _MOMENTUM) * (variance - running_variance.value)
        passes.value = jnp.minimum(passes.value + 1, _WARMUP_PASSES)
        return Affine(mean, scale * r * factor, scale * d + bias)
