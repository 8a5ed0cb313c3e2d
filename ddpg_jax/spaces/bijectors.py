"""Bijectors: elementwise monotone maps that take an actor's output to the action's bounds."""

import functools
import math
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from ddpg_jax.backends.types import AnyArray


class Interval(struct.PyTreeNode):
    """The finite numbers from `low` to `high`, inclusive."""

    low: ArrayLike = -math.inf
    high: ArrayLike = math.inf

    def check(self, value: ArrayLike) -> Bool[Array, "..."]:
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
    def domain(self) -> Interval:
        """The inputs that `forward` accepts."""

    @property
    def codomain(self) -> Interval:
        """The outputs that `forward` can give."""

    def forward(self, x: ArrayLike) -> Float[Array, "..."]:
        """Computes `y = f(x)`."""

    def inverse(self, y: ArrayLike) -> Float[Array, "..."]:
        """Computes the `x` for which `f(x) = y`."""

    def log_abs_det_jacobian(self, x: ArrayLike) -> Float[Array, "..."]:
        """Computes `log |f'(x)|` for each element. For a density, sum it over the action's axis."""


class TanhBijector(struct.PyTreeNode):
    """The map `y = tanh(x)`. Its codomain is closed, since floating-point tanh does reach 1."""

    sign = 1
    domain = Interval()
    codomain = Interval(-1.0, 1.0)

    def forward(self, x: ArrayLike) -> Float[Array, "..."]:
        """Computes `tanh(x)`."""
        return jnp.tanh(x)

    def inverse(self, y: ArrayLike) -> Float[Array, "..."]:
        """Computes `arctanh(y)`, which is kept finite on [-1, 1] and is NaN outside it."""
        (y,) = _broadcast(y)
        edge = min(0.99999997, 1 - float(jnp.finfo(y.dtype).epsneg))
        return jnp.arctanh(jnp.where(abs(y) <= 1, jnp.clip(y, -edge, edge), y))

    def log_abs_det_jacobian(self, x: ArrayLike) -> Float[Array, "..."]:
        """Computes `log(1 - tanh(x)^2)` for each element, as `2 (log 2 - x - softplus(-2x))`.

        This is the correction to a squashed Gaussian's log-density in SAC (Haarnoja et al., 2018).
        """
        # The obvious log(1 - tanh(x)**2) is -inf in float32 from about |x| = 9.
        (x,) = _broadcast(x)
        return 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))


class AffineBijector(struct.PyTreeNode):
    """The affine map that takes -1 to `low` and 1 to `high`.

    It is `y = (low + high) / 2 + scale * x`. Rounding never carries a value across those ends, in
    either direction. Where they are equal, the map is constant and the inverse of that is 0.

    Attributes:
        low: The image of -1, which broadcasts against the input.
        high: The image of 1, likewise.
    """

    low: AnyArray
    high: AnyArray

    domain = Interval()
    codomain = Interval()

    @property
    def scale(self) -> Float[Array, "..."]:
        """The slope, `(high - low) / 2`."""
        low, high = _broadcast(self.low, self.high)
        return high / 2 - low / 2

    @property
    def sign(self) -> Float[Array, "..."]:
        return jnp.sign(self.scale)

    def forward(self, x: ArrayLike) -> Float[Array, "..."]:
        """Maps [-1, 1] onto the interval from `low` to `high`, and extrapolates beyond it."""
        x, low, high, scale = _broadcast(x, self.low, self.high, self.scale)
        y = (low / 2 + high / 2) + scale * jnp.where(scale == 0, 0, x)
        inside = jnp.clip(y, jnp.minimum(low, high), jnp.maximum(low, high))
        y = jnp.where(abs(x) < 1, inside, y)
        end = jnp.where(x > 0, high, low)
        return jnp.where(abs(x) == 1, end + scale * (x - jnp.sign(x)), y)

    def inverse(self, y: ArrayLike) -> Float[Array, "..."]:
        """Maps the interval from `low` to `high` onto [-1, 1], and extrapolates beyond it."""
        y, low, high, scale = _broadcast(y, self.low, self.high, self.scale)
        inside = (jnp.minimum(low, high) <= y) & (y <= jnp.maximum(low, high))
        x = (y - (low / 2 + high / 2)) / jnp.where(inside & (scale == 0), 1, scale)
        return jnp.where(inside & (abs(x) > 1), jnp.sign(x), x)

    def log_abs_det_jacobian(self, x: ArrayLike) -> Float[Array, "..."]:
        """Computes `log |scale|` for each element of `x`."""
        _, scale = _broadcast(x, self.scale)
        return jnp.log(abs(scale))


class Chain(struct.PyTreeNode):
    """The composition of `bijectors`, which are applied from first to last."""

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

    def forward(self, x: ArrayLike) -> Float[Array, "..."]:
        """Applies each bijector, from first to last."""
        for link in self.bijectors:
            x = link.forward(x)
        return jnp.asarray(x)

    def inverse(self, y: ArrayLike) -> Float[Array, "..."]:
        """Applies each bijector's inverse, from last to first."""
        for link in reversed(self.bijectors):
            y = link.inverse(y)
        return jnp.asarray(y)

    def log_abs_det_jacobian(self, x: ArrayLike) -> Float[Array, "..."]:
        """Sums the bijectors' log-derivatives for each element, by the chain rule."""
        terms = []
        for link in self.bijectors:
            terms.append(link.log_abs_det_jacobian(x))
            x = link.forward(x)
        return functools.reduce(jnp.add, _broadcast(*terms))


def _broadcast(*values: ArrayLike) -> list[jax.Array]:
    """Converts to float arrays of one shape and dtype, which even strict promotion accepts."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(float, *(x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)))
    return list(jnp.broadcast_arrays(*(array.astype(dtype) for array in arrays)))
