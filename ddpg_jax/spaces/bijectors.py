"""Elementwise monotone maps that carry an actor's output onto the action bounds."""

import functools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike


class Interval(struct.PyTreeNode):
    """The finite numbers from `low` to `high`, inclusive."""

    low: Any = -math.inf
    high: Any = math.inf

    def check(self, value: ArrayLike) -> jax.Array:
        """Whether each element of `value` lies in the interval."""
        value, low, high = _broadcast(value, self.low, self.high)
        return jnp.isfinite(value) & (low <= value) & (value <= high)

    __call__ = check


class Bijector(Protocol):
    """An elementwise monotone map from `domain` onto `codomain`."""

    @property
    def sign(self) -> ArrayLike:
        """1 where the map increases, -1 where it decreases."""

    @property
    def domain(self) -> Interval: ...

    @property
    def codomain(self) -> Interval: ...

    def forward(self, x: ArrayLike) -> jax.Array: ...

    def inverse(self, y: ArrayLike) -> jax.Array: ...

    def log_abs_det_jacobian(self, x: ArrayLike) -> jax.Array:
        """`log |d forward / dx|` of each element. Sum over an action's axis for a density."""


class TanhBijector(struct.PyTreeNode):
    """`y = tanh(x)`. The codomain is closed, as floating-point tanh does reach 1."""

    sign = 1
    domain = Interval()
    codomain = Interval(-1.0, 1.0)

    def forward(self, x: ArrayLike) -> jax.Array:
        return jnp.tanh(x)

    def inverse(self, y: ArrayLike) -> jax.Array:
        """Finite on [-1, 1], and NaN outside it."""
        (y,) = _broadcast(y)
        edge = min(0.99999997, 1 - float(jnp.finfo(y.dtype).epsneg))
        return jnp.arctanh(jnp.where(abs(y) <= 1, jnp.clip(y, -edge, edge), y))

    def log_abs_det_jacobian(self, x: ArrayLike) -> jax.Array:
        # The obvious log(1 - tanh(x)**2) is -inf in float32 from about |x| = 9.
        (x,) = _broadcast(x)
        return 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))


class AffineBijector(struct.PyTreeNode):
    """The straight line that takes -1 to `low` and 1 to `high`.

    Rounding never carries a value across those ends, in either direction. Where they are equal,
    the map is constant and the inverse of that constant is 0.
    """

    low: Any
    high: Any

    domain = Interval()
    codomain = Interval()

    @property
    def scale(self) -> jax.Array:
        low, high = _broadcast(self.low, self.high)
        return high / 2 - low / 2

    @property
    def sign(self) -> jax.Array:
        return jnp.sign(self.scale)

    def forward(self, x: ArrayLike) -> jax.Array:
        x, low, high, scale = _broadcast(x, self.low, self.high, self.scale)
        y = (low / 2 + high / 2) + scale * jnp.where(scale == 0, 0, x)
        inside = jnp.clip(y, jnp.minimum(low, high), jnp.maximum(low, high))
        y = jnp.where(abs(x) < 1, inside, y)
        end = jnp.where(x > 0, high, low)
        return jnp.where(abs(x) == 1, end + scale * (x - jnp.sign(x)), y)

    def inverse(self, y: ArrayLike) -> jax.Array:
        y, low, high, scale = _broadcast(y, self.low, self.high, self.scale)
        inside = (jnp.minimum(low, high) <= y) & (y <= jnp.maximum(low, high))
        x = (y - (low / 2 + high / 2)) / jnp.where(inside & (scale == 0), 1, scale)
        return jnp.where(inside & (abs(x) > 1), jnp.sign(x), x)

    def log_abs_det_jacobian(self, x: ArrayLike) -> jax.Array:
        _, scale = _broadcast(x, self.scale)
        return jnp.log(abs(scale))


class Chain(struct.PyTreeNode):
    """Applies `bijectors` from first to last."""

    bijectors: tuple[Bijector, ...]

    @property
    def sign(self) -> ArrayLike:
        return functools.reduce(jnp.multiply, _broadcast(*(link.sign for link in self.bijectors)))

    @property
    def domain(self) -> Interval:
        return self.bijectors[0].domain

    @property
    def codomain(self) -> Interval:
        ends = self.forward(self.domain.low), self.forward(self.domain.high)
        return Interval(jnp.minimum(*ends), jnp.maximum(*ends))

    def forward(self, x: ArrayLike) -> jax.Array:
        for link in self.bijectors:
            x = link.forward(x)
        return jnp.asarray(x)

    def inverse(self, y: ArrayLike) -> jax.Array:
        for link in reversed(self.bijectors):
            y = link.inverse(y)
        return jnp.asarray(y)

    def log_abs_det_jacobian(self, x: ArrayLike) -> jax.Array:
        terms = []
        for link in self.bijectors:
            terms.append(link.log_abs_det_jacobian(x))
            x = link.forward(x)
        return functools.reduce(jnp.add, _broadcast(*terms))


def _broadcast(*values: Any) -> list[jax.Array]:
    """Floating arrays of one shape and dtype, so that strict promotion has nothing to refuse."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(float, *(x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)))
    return list(jnp.broadcast_arrays(*(array.astype(dtype) for array in arrays)))
