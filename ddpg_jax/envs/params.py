"""Applying `Config.env_params` and `Config.env_ranges` to an environment's own parameters.

Parameters are dicts, dataclasses or named tuples. A dotted name reaches into nested ones.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.backends.programs import is_traced
from ddpg_jax.config.settings import as_plain
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.spaces.specs import as_array


class Variation(NamedTuple):
    """How a run's environment departs from its defaults, under the names of `Config`'s fields."""

    env_params: dict[str, Any]
    env_ranges: dict[str, Any]

    @classmethod
    def of(cls, config: Any) -> "Variation":
        return cls(config.env_params, config.env_ranges)

    def checked(self, defaults: Any, exact: bool = False) -> "Variation":
        """Each value as an array like its default, so that `g=9` and `g=9.5` share a program.

        If `exact`, values are for Python and not for JAX, and keep their 64 bits.
        """
        known = flattened(defaults)
        for name in (self.env_params | self.env_ranges).keys() - known.keys():
            raise unknown_name("environment parameter", name, known)
        for name in self.env_params.keys() & self.env_ranges.keys():
            raise InputError(f"{name} is in both env_params and env_ranges. Keep one.")
        return Variation(
            {k: _like(f"env_params.{k}", known[k], x, exact) for k, x in self.env_params.items()},
            {k: _range(f"env_ranges.{k}", known[k], x, exact) for k, x in self.env_ranges.items()},
        )

    def drawn(self, uniform: Callable[[tuple[int, ...]], Any]) -> dict[str, Any]:
        """A value from each range, given a source of numbers in [0, 1) of any shape."""
        return {
            name: _within(low, high, uniform(np.shape(low)))
            for name, (low, high) in sorted(self.env_ranges.items())
        }

    def typical(self) -> dict[str, Any]:
        """Every parameter that it sets, with the middle of each range."""
        return self.env_params | self.drawn(lambda shape: np.full(shape, 0.5))


def overridden(params: Any, overrides: Mapping[str, Any]) -> Any:
    for path, value in overrides.items():
        name, _, rest = path.partition(".")
        change = {name: overridden(_entries(params)[name], {rest: value}) if rest else value}
        if isinstance(params, Mapping):
            params = {**params, **change}
        elif dataclasses.is_dataclass(type(params)):
            params = dataclasses.replace(params, **change)
        else:
            params = params._replace(**change)
    return params


_STATIC = object()


def _entries(params: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(params):
        return {
            f.name: getattr(params, f.name) if f.metadata.get("pytree_node", True) else _STATIC
            for f in dataclasses.fields(params)
        }
    if hasattr(params, "_asdict"):
        return params._asdict()
    return params if isinstance(params, Mapping) else {}


def flattened(params: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in _entries(params).items():
        flat |= flattened(value, f"{prefix}{name}.") or {f"{prefix}{name}": value}
    return flat


def _like(name: str, default: Any, value: Any, exact: bool) -> Any:
    if default is _STATIC:
        raise InputError(f"{name} is static: set it in the env's `default_params`.")
    array = as_array(as_plain(value) if exact and not is_traced(value) else value)
    traced = isinstance(array, jax.core.Tracer)
    if array.dtype.kind not in "biuf" or (not traced and np.isnan(array).any()):
        raise InputError(f"{name} must be a number, got {value!r}.")
    if default is None:
        default = np.zeros(array.shape, array.dtype if exact else float)
    default = as_array(default)
    if default.dtype.kind not in "biuf":
        raise InputError(f"{name} is not a number in the environment: {default}.")
    if array.shape != default.shape:
        raise InputError(f"{name} must have shape {default.shape}, got {array.shape}.")
    # A default of 10 does not make 9.8 a mistake, so a value is cast only if that loses nothing.
    with np.errstate(invalid="ignore"):
        cast = _stored(array, default.dtype, exact)
    lossless = not traced and np.array_equal(cast, array)
    if lossless or jnp.issubdtype(default.dtype, jnp.floating):
        return cast
    if not traced and default.dtype == bool:
        raise InputError(f"{name} must be true or false, got {value!r}.")
    return array if traced or exact else array.astype(np.float32)


def _range(name: str, default: Any, ends: Any, exact: bool) -> Any:
    """The two ends, stacked in one array."""
    is_pair = len(ends) == 2 if isinstance(ends, list | tuple) else np.shape(ends)[:1] == (2,)
    if not is_pair:
        raise InputError(f"{name} must be a low and a high end, as in [8, 12]; got {ends!r}.")
    both = as_array([_like(name, default, end, exact) for end in ends])
    if isinstance(both, np.ndarray) and not (
        np.isfinite(both).all() and np.all(both[0] <= both[1])
    ):
        raise InputError(f"{name} must be finite, with its low end first; got {ends!r}.")
    return _stored(both, both.dtype, exact)


def _stored(array: Any, dtype: Any, exact: bool) -> Any:
    is_wide = exact and not is_traced(array)
    return array.astype(dtype if is_wide else jax.dtypes.canonicalize_dtype(dtype))


def _within(low: Any, high: Any, share: Any) -> Any:
    """Whole ends of a parameter whose default is whole give whole numbers, both ends included."""
    dtype, start = low.dtype, low.astype(share.dtype)
    width = high.astype(share.dtype) - start
    offset = share * width if jnp.issubdtype(dtype, jnp.floating) else share * (width + 1) // 1
    return (start + offset).astype(dtype).clip(low, high)
