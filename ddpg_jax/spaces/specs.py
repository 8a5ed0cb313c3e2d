"""Specs: the shapes, dtypes and bounds of an environment's observations and actions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from ddpg_jax.backends.programs import is_traced
from ddpg_jax.backends.types import AnyArray, PRNGKey, PyTree
from ddpg_jax.errors import InputError

# A `BoundedArraySpec`, or a pytree of them.
type SpecTree = PyTree
# A number, an array or nested lists of numbers, in which None means that there is no bound.
type Bound = ArrayLike | Sequence[Any] | None


class BoundedArraySpec:
    """Describes an array of one shape and dtype, whose elements lie within inclusive bounds.

    Args:
        shape: The array's shape.
        dtype: The array's dtype. An action of integers is discrete.
        minimum: A scalar, an array that broadcasts to `shape`, or `None` for no lower bound. It may
            be traced, as it is when it depends on a swept environment parameter.
        maximum: The upper bound, in the same form.
        name: What error messages call the array.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        minimum: Bound = None,
        maximum: Bound = None,
        name: str | None = None,
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.name = name
        if any(size < 0 or size % 1 for size in np.atleast_1d(shape)):
            raise InputError(f"{self._label} needs a shape of whole sizes, got {shape}.")
        self.shape = tuple(int(size) for size in np.atleast_1d(shape))
        lowest, highest = _limits(self.dtype)
        self.minimum = self._bound("minimum", minimum, lowest)
        self.maximum = self._bound("maximum", maximum, highest)
        if not self.is_traced and not np.all(self.minimum <= self.maximum):
            raise InputError(
                f"{self._label} needs minimum <= maximum, got {self.minimum} and {self.maximum}."
            )

    @property
    def is_traced(self) -> bool:
        """Whether a bound is known only when the program runs."""
        return is_traced(self.minimum, self.maximum)

    def validate(self, value: AnyArray) -> AnyArray:
        """Returns `value` if it has this shape and dtype and lies within the bounds.

        Raises:
            InputError: If it does not.
        """
        array = np.asarray(value)
        if array.shape != self.shape:
            raise InputError(f"{self._label} must have shape {self.shape}, got {array.shape}.")
        if hasattr(value, "dtype"):
            fits = array.dtype in (self.dtype, jax.dtypes.canonicalize_dtype(self.dtype))
        else:  # Python numbers have a kind but no width.
            fits = np.can_cast(array.dtype, np.float64 if is_float(self.dtype) else np.int64)
        if not fits:
            raise InputError(f"{self._label} must have dtype {self.dtype}, got {array.dtype}.")
        bounds = self.minimum, self.maximum
        if is_float(self.dtype):  # Compare at the narrower width, where 0.1 equals 0.1.
            width = array.dtype if hasattr(value, "dtype") else self.dtype
            array, bounds = array.astype(width), (bounds[0].astype(width), bounds[1].astype(width))
        if not np.all((bounds[0] <= array) & (array <= bounds[1])):
            raise InputError(
                f"{self._label} must lie in [{self.minimum}, {self.maximum}], got {array}."
            )
        return value

    def sample(self, key: PRNGKey, batch_shape: tuple[int, ...] = ()) -> jax.Array:
        """Samples valid values, in an array of shape `(*batch_shape, *shape)`.

        An element is uniform between two bounds, half-normal beyond one, and normal without any.
        """
        shape = (*batch_shape, *self.shape)
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        low, high = (
            jnp.broadcast_to(bound.clip(*_limits(dtype)).astype(dtype), shape)
            for bound in (self.minimum, self.maximum)
        )
        if not is_float(dtype):
            # Unsigned arithmetic wraps, so even a dtype's whole range has a span.
            unsigned = jnp.uint64 if dtype.itemsize == 8 else jnp.uint32
            span = high.astype(unsigned) - low.astype(unsigned) + 1
            bits = jax.random.bits(key, shape, unsigned)
            return (low.astype(unsigned) + jnp.where(span == 0, bits, bits % span)).astype(dtype)
        t, normal = jax.random.uniform(key, shape, dtype), jax.random.normal(key, shape, dtype)
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        start, end = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
        value = jnp.select(
            [has_low & has_high, has_low, has_high],
            [start * (1 - t) + end * t, start + abs(normal), end - abs(normal)],
            normal,
        )
        return jnp.clip(value, low, high)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, "
            f"minimum={self.minimum}, maximum={self.maximum}, name={self.name!r})"
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, BoundedArraySpec)
            and isinstance(other, DiscreteSpec) == isinstance(self, DiscreteSpec)
            and (self.shape, self.dtype, self.name) == (other.shape, other.dtype, other.name)
            and bool(np.all(self.minimum == other.minimum) & np.all(self.maximum == other.maximum))
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype, self.name))

    @property
    def _label(self) -> str:
        return self.name or "The array"

    def _bound(self, side: str, value: Bound, limit: float) -> AnyArray:
        """Checks one bound and casts it to the spec's dtype, with `limit` in place of None."""
        filled = jax.tree.map(
            lambda x: limit if x is None else x, value, is_leaf=lambda x: x is None
        )
        bound = as_array(filled)
        try:
            np.broadcast_to(np.empty(bound.shape, bool), self.shape)
        except ValueError:
            raise InputError(
                f"{self._label} has shape {self.shape}, but its {side} has shape {bound.shape}."
            ) from None
        if isinstance(bound, jax.core.Tracer):
            return bound
        if np.isnan(bound).any():
            raise InputError(f"{self._label} has a {side} that is NaN.")
        if not is_float(self.dtype):  # Inwards to a whole number that the dtype can hold.
            if is_float(bound.dtype):
                bound = np.ceil(bound) if side == "minimum" else np.floor(bound)
            bound = np.clip(np.asarray(bound, object), *_limits(self.dtype))
        with np.errstate(over="ignore"):
            return np.array(bound, self.dtype)


class DiscreteSpec(BoundedArraySpec):
    """Describes categorical integers, such as room numbers, which the networks see one-hot.

    It takes the arguments of `BoundedArraySpec`, and both bounds are required.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        minimum: Bound,
        maximum: Bound,
        name: str | None = None,
    ) -> None:
        super().__init__(shape, dtype, minimum, maximum, name)
        if is_float(self.dtype):
            raise InputError(f"{self._label} is discrete, so it cannot have dtype {self.dtype}.")


def raveled_bounds(spec: BoundedArraySpec) -> list[np.ndarray]:
    """Returns the minimum and the maximum of each element, as two vectors of the spec's dtype."""
    return [np.broadcast_to(end, spec.shape).ravel() for end in (spec.minimum, spec.maximum)]


def flat_bounds(
    spec: BoundedArraySpec, size: int
) -> tuple[Float[Array, " action"], Float[Array, " action"]]:
    """Returns the float32 bounds of a flat action of this size. A one-hot action's are 0 and 1."""
    if not is_float(spec.dtype):
        return jnp.zeros(size, jnp.float32), jnp.ones(size, jnp.float32)
    ends = spec.minimum, spec.maximum
    if not spec.is_traced:
        ends = _inwards_to_float32(*ends)
    low, high = (jnp.broadcast_to(jnp.float32(end), spec.shape).ravel() for end in ends)
    return low, high


def _inwards_to_float32(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounds bounds inwards to float32, or to the nearest where no float32 lies between them."""
    near_low, near_high = low.astype(np.float32), high.astype(np.float32)
    inner_low = np.where(near_low < low, np.nextafter(near_low, near_high), near_low)
    return inner_low, np.where(near_high > high, np.nextafter(near_high, inner_low), near_high)


def as_array(value: PyTree) -> AnyArray:
    """Converts to a NumPy array, which can be inspected even under `jit`, unless it is traced."""
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def is_float(dtype: np.dtype) -> bool:
    """Whether a dtype is floating-point, including JAX's own such as bfloat16."""
    return jnp.issubdtype(dtype, jnp.floating)


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
