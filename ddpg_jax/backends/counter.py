"""A counter that does not wrap at 2**31, without JAX's 64-bit mode."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, Shaped, UInt32

from ddpg_jax.backends.types import AnyArray


class Counter(struct.PyTreeNode):
    """An unsigned 64-bit count, as two uint32 words."""

    high: UInt32[AnyArray, ""]
    low: UInt32[AnyArray, ""]

    @classmethod
    def at(cls, count: int) -> Self:
        """Returns the counter that holds a Python integer."""
        return cls(*map(np.uint32, divmod(count, 2**32)))

    def plus(self, amount: Shaped[Array, "..."]) -> Self:
        """Adds an amount from 0 to 2**32 - 1. An array of amounts gives an array of counts."""
        low = self.low + amount.astype(jnp.uint32)
        return type(self)(self.high + (low < self.low).astype(jnp.uint32), low)

    def modulo(self, divisor: int) -> Int[Array, "..."]:
        """Returns the count's remainder as int32, for a divisor below 2**16."""
        remainder = self.high % divisor * (2**32 % divisor) + self.low % divisor
        return (remainder % divisor).astype(jnp.int32)

    def as_float(self) -> Float[Array, "..."]:
        """Returns the count, rounded to float32."""
        return jnp.float32(self.high) * 2.0**32 + jnp.float32(self.low)
