"""Applying `Config.env_params` to an environment's own parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.errors import InputError, unknown_name


def checked_overrides(defaults: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Each override as an array like its default, so that `g=9` and `g=9.5` share a program."""
    known = _entries(defaults)
    for name in overrides.keys() - known.keys():
        raise unknown_name("environment parameter", name, known)
    return {name: _like(name, known[name], value) for name, value in overrides.items()}


def overridden(defaults: Any, overrides: Mapping[str, Any]) -> Any:
    if not overrides:
        return defaults
    if isinstance(defaults, Mapping):
        return {**defaults, **overrides}
    if isinstance(defaults, tuple):
        return defaults._replace(**overrides)  # type: ignore[attr-defined]
    return dataclasses.replace(defaults, **overrides)


def _entries(params: Any) -> Mapping[str, Any]:
    """The parameters that can be traced."""
    if dataclasses.is_dataclass(params):
        fields = (f for f in dataclasses.fields(params) if f.metadata.get("pytree_node", True))
        return {field.name: getattr(params, field.name) for field in fields}
    if hasattr(params, "_asdict"):
        return params._asdict()
    return params if isinstance(params, Mapping) else {}


def _like(name: str, default: Any, value: Any) -> Any:
    traced = isinstance(value, jax.core.Tracer)
    array, default = value if traced else np.asarray(value), np.asarray(default)
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise InputError(f"env_params.{name} must be a number, got {value!r}.")
    if array.shape != default.shape:
        raise InputError(f"env_params.{name} must have shape {default.shape}, got {array.shape}.")
    if not traced and np.isnan(array).any():
        raise InputError(f"env_params.{name} must be a number, got {value!r}.")
    # A default of 10 does not make 9.8 a mistake, so a value is cast only if that loses nothing.
    with np.errstate(invalid="ignore"):
        cast = array.astype(jax.dtypes.canonicalize_dtype(default.dtype))
    lossless = not traced and np.array_equal(cast, array)
    if lossless or jnp.issubdtype(default.dtype, jnp.floating):
        return cast
    if not traced and default.dtype == bool:
        raise InputError(f"env_params.{name} must be true or false, got {value!r}.")
    return array if traced else array.astype(np.float32)
