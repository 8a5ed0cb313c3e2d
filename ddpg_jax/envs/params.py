"""Applying `Config.env_params` to an environment's own parameters.

Parameters are dicts, dataclasses or named tuples. A dotted name reaches into nested ones.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.specs import as_array


def checked_overrides(defaults: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Each override as an array like its default, so that `g=9` and `g=9.5` share a program."""
    known = flattened(defaults)
    for name in overrides.keys() - known.keys():
        raise unknown_name("environment parameter", name, known)
    return {name: _like(name, known[name], value) for name, value in overrides.items()}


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


def _like(name: str, default: Any, value: Any) -> Any:
    if default is _STATIC:
        raise InputError(f"env_params.{name} is static: set it in the env's `default_params`.")
    array = as_array(value)
    traced = isinstance(array, jax.core.Tracer)
    if array.dtype.kind not in "biuf" or (not traced and np.isnan(array).any()):
        raise InputError(f"env_params.{name} must be a number, got {value!r}.")
    default = np.zeros(array.shape) if default is None else as_array(default)
    if default.dtype.kind not in "biuf":
        raise InputError(f"env_params.{name} is not a number in the environment: {default}.")
    if array.shape != default.shape:
        raise InputError(f"env_params.{name} must have shape {default.shape}, got {array.shape}.")
    # A default of 10 does not make 9.8 a mistake, so a value is cast only if that loses nothing.
    with np.errstate(invalid="ignore"):
        cast = array.astype(jax.dtypes.canonicalize_dtype(default.dtype))
    lossless = not traced and np.array_equal(cast, array)
    if lossless or jnp.issubdtype(default.dtype, jnp.floating):
        return cast
    if not traced and default.dtype == bool:
        raise InputError(f"env_params.{name} must be true or false, got {value!r}.")
    return array if traced else array.astype(np.float32)
