"""Applying `Config.env_params` and `Config.env_ranges` to an environment's own parameters.

Parameters are dicts, dataclasses or named tuples. A dotted name reaches into nested ones.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped

from ddpg_jax.backends.programs import is_traced
from ddpg_jax.backends.types import AnyArray
from ddpg_jax.config.config import Config
from ddpg_jax.config.settings import as_plain
from ddpg_jax.envs.protocol import EnvParams
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.spaces.specs import as_array

# Values of an environment's parameters, by their dotted names.
type Overrides = dict[str, Any]
# Stands for the value of a field that is not a pytree leaf, and so cannot be overridden.
_STATIC = object()


class Variation(NamedTuple):
    """How a run's environment differs from its defaults. The fields are those of `Config`.

    Attributes:
        env_params: The parameters that have a fixed value.
        env_ranges: The parameters that are resampled for each episode (domain randomisation), each
            with its low and high end.
    """

    env_params: Overrides
    env_ranges: Overrides

    @classmethod
    def of(cls, config: Config) -> "Variation":
        """Takes the two fields from a config."""
        return cls(config.env_params, config.env_ranges)

    def validated(self, defaults: EnvParams, exact: bool) -> "Variation":
        """Checks each value and casts it like its default, so `g=9` and `g=9.5` share a program.

        Args:
            defaults: The environment's `default_params`.
            exact: Whether values keep their 64 bits, because they are for Python and not for JAX.
        """
        known = flatten_params(defaults)
        for name in (self.env_params | self.env_ranges).keys() - known.keys():
            raise unknown_name("environment parameter", name, known)
        for name in self.env_params.keys() & self.env_ranges.keys():
            raise InputError(f"{name} is in both env_params and env_ranges. Keep one.")
        params, ranges = self.env_params.items(), self.env_ranges.items()
        return Variation(
            {k: _cast_like(f"env_params.{k}", known[k], value, exact) for k, value in params},
            {k: _cast_range(f"env_ranges.{k}", known[k], ends, exact) for k, ends in ranges},
        )

    def sample(self, uniform: Callable[[tuple[int, ...]], AnyArray]) -> Overrides:
        """Samples a value from each range, given a function from a shape to numbers in [0, 1)."""
        return {
            name: _interpolate(low, high, uniform(np.shape(low)))
            for name, (low, high) in sorted(self.env_ranges.items())
        }

    def midpoint(self) -> Overrides:
        """Returns the fixed parameters together with the middle of each range."""
        return self.env_params | self.sample(lambda shape: np.full(shape, 0.5))


def override(params: EnvParams, overrides: Overrides) -> EnvParams:
    """Returns `params` with the named entries replaced, leaving the original as it is."""
    for path, value in overrides.items():
        name, _, rest = path.partition(".")
        change = {name: override(_entries(params)[name], {rest: value}) if rest else value}
        if isinstance(params, Mapping):
            params = {**params, **change}
        elif dataclasses.is_dataclass(type(params)):
            params = dataclasses.replace(params, **change)
        else:
            params = params._replace(**change)
    return params


def _entries(params: EnvParams) -> Mapping[str, EnvParams]:
    """Returns the top level of `params` by name, which is empty for a leaf."""
    if dataclasses.is_dataclass(params):
        return {
            f.name: getattr(params, f.name) if f.metadata.get("pytree_node", True) else _STATIC
            for f in dataclasses.fields(params)
        }
    if hasattr(params, "_asdict"):
        return params._asdict()
    return params if isinstance(params, Mapping) else {}


def flatten_params(params: EnvParams, prefix: str = "") -> Overrides:
    """Returns the leaves of nested parameters by their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in _entries(params).items():
        flat |= flatten_params(value, f"{prefix}{name}.") or {f"{prefix}{name}": value}
    return flat


def _cast_like(name: str, default: object, value: object, exact: bool) -> AnyArray:
    """Checks a parameter's value, and returns it as an array like the default."""
    if default is _STATIC:
        raise InputError(f"{name} is static: set it in the env's `default_params`.")
    array = as_array(as_plain(value) if exact and not is_traced(value) else value)
    traced = isinstance(array, jax.core.Tracer)
    if array.dtype.kind not in "biuf" or (not traced and np.isnan(array).any()):
        raise InputError(f"{name} must be a number, got {value!r}.")
    if default is None:
        default = np.zeros(array.shape, array.dtype if exact else float)
    like = as_array(default)
    if like.dtype.kind not in "biuf":
        raise InputError(f"{name} is not a number in the environment: {like}.")
    if array.shape != like.shape:
        raise InputError(f"{name} must have shape {like.shape}, got {array.shape}.")
    # A default of 10 does not make 9.8 a mistake, so a value is cast only if that loses nothing.
    with np.errstate(invalid="ignore"):
        cast = _astype(array, like.dtype, exact)
    lossless = not traced and np.array_equal(cast, array)
    if lossless or jnp.issubdtype(like.dtype, jnp.floating):
        return cast
    if not traced and like.dtype == bool:
        raise InputError(f"{name} must be true or false, got {value!r}.")
    return array if traced or exact else array.astype(np.float32)


def _cast_range(name: str, default: object, ends: Any, exact: bool) -> Shaped[AnyArray, "2 ..."]:
    """Checks a range, and returns its low and high end stacked in one array."""
    is_pair = len(ends) == 2 if isinstance(ends, list | tuple) else np.shape(ends)[:1] == (2,)
    if not is_pair:
        raise InputError(f"{name} must be a low and a high end, as in [8, 12]; got {ends!r}.")
    pair = as_array([_cast_like(name, default, end, exact) for end in ends])
    if not is_traced(pair) and not (np.isfinite(pair).all() and np.all(pair[0] <= pair[1])):
        raise InputError(f"{name} must be finite, with its low end first; got {ends!r}.")
    return _astype(pair, pair.dtype, exact)


def _astype(array: AnyArray, dtype: np.dtype, exact: bool) -> AnyArray:
    keeps_64_bits = exact and not is_traced(array)
    return array.astype(dtype if keeps_64_bits else jax.dtypes.canonicalize_dtype(dtype))


def _interpolate(low: AnyArray, high: AnyArray, t: AnyArray) -> AnyArray:
    """Maps `t` in [0, 1) onto a range. An integer range gives integers, and includes both ends."""
    dtype, start = low.dtype, low.astype(t.dtype)
    width = high.astype(t.dtype) - start
    offset = t * width if jnp.issubdtype(dtype, jnp.floating) else t * (width + 1) // 1
    return (start + offset).astype(dtype).clip(low, high)
