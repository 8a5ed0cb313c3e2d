"""A counter that does not wrap at 2**31, without JAX's 64-bit mode."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


class Counter(struct.PyTreeNode):
    """An unsigned 64-bit count, as two uint32 words."""

    high: Any
    low: Any

    @classmethod
    def at(cls, count: int) -> Self:
        return cls(*map(np.uint32, divmod(count, 2**32)))

    def plus(self, amount: jax.Array) -> Self:
        low = self.low + amount.astype(jnp.uint32)
        return type(self)(self.high + (low < self.low).astype(jnp.uint32), low)

    def modulo(self, divisor: int) -> jax.Array:
        """As int32, for a divisor below 2**16."""
        remainder = self.high % divisor * (2**32 % divisor) + self.low % divisor
        return (remainder % divisor).astype(jnp.int32)

    def as_float(self) -> jax.Array:
        return jnp.float32(self.high) * 2.0**32 + jnp.float32(self.low)
