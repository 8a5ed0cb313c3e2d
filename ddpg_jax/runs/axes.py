"""Checking the settings, axes and seeds that a sweep is given."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ddpg_jax.config import parts
from ddpg_jax.config.config import TRACED_FIELDS, Config, checked
from ddpg_jax.config.fields import is_sequence, whole_number
from ddpg_jax.config.presets import preset_settings
from ddpg_jax.config.settings import as_plain, identity, shown
from ddpg_jax.errors import InputError

MOST_MEMBERS = 1_000_000
# The fields whose entries can be set one at a time, as `env_params.g`.
DICTS = ("env_params", "env_ranges", "extra")

# The value of a `Config` field or of an entry in one: a number, text, a tuple, a custom part...
type Setting = Any


def setting(name: str, value: object) -> Setting:
    """Checks a value for a field, a preset or `env_params.NAME`, and returns it in plain form."""
    if name == "preset":
        preset_settings(value)
    elif name == "per_env":
        raise InputError("per_env goes beside config and space, or in a variant.")
    elif not is_entry(name):
        value = as_plain(checked(name, value))
        is_number = name in TRACED_FIELDS and name not in DICTS
        if is_number and isinstance(value, bool | tuple | dict):
            raise InputError(f"{name} must be one number, got {shown(value)}.")
    return as_plain(value)


def is_entry(name: object) -> bool:
    """Returns whether a name is that of an entry of a dict field, such as `env_params.g`."""
    return isinstance(name, str) and name.startswith(tuple(f"{field}." for field in DICTS))


def axis(name: str, values: object) -> Sequence[Setting]:
    """Checks the values to try for one setting, and returns them in plain form."""
    if name not in ("preset", *Config.__dataclass_fields__):
        setting(name, values)  # An unknown name is the first thing to say.
    return _distinct(name, [setting(name, value) for value in _listed(name, values)])


def seed_list(seeds: object) -> Sequence[int]:
    """Checks a count or a list of seeds, and returns the seeds."""
    _check_count(_length(seeds := _seed_range(seeds)))
    return _distinct("seeds", [whole_number("A seed", seed, 0, 2**32 - 1) for seed in seeds])


def check_size(envs: Sequence[str], space: Mapping[str, Any], seeds: object) -> None:
    """Refuses a grid of too many members, without reading any of its values."""
    axes = [_listed(name, values) for name, values in space.items()]
    _check_count(math.prod(map(_length, [*axes, envs, _seed_range(seeds)])))


def check_apart(config: object, space: Mapping[str, Any]) -> None:
    """Refuses a change that an axis would override. A `Config` has every field, so it may stay."""
    for name, value in config.items() if isinstance(config, Mapping) else ():
        entries = value if name in DICTS and isinstance(value, Mapping) else ()
        for each in (name, *(f"{name}.{key}" for key in entries)):
            if overlapping := axis_of(each, space):
                raise InputError(f"{overlapping} is in both config and space. Keep one.")


def axis_of(name: str, swept: Collection[str]) -> str | None:
    """Returns the axis that overrides a setting, if any: its own, or that of its whole dict."""
    field = name.partition(".")[0] if is_entry(name) else name
    return next((axis for axis in (name, field) if axis in swept), None)


def merged(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `changes` to `fields`. A dotted name changes one entry of a dict field."""
    result = {**fields, **{name: x for name, x in changes.items() if not is_entry(name)}}
    for name in filter(is_entry, changes):
        field, _, key = name.partition(".")
        result[field] = result.get(field, {}) | {key: changes[name]}
    return result


def dotted(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns these fields, with each dict's entries under dotted names."""
    entries = {f"{field}.{k}": x for field in DICTS for k, x in fields.get(field, {}).items()}
    return entries | {name: x for name, x in fields.items() if name not in DICTS}


def _seed_range(seeds: Any) -> Sequence[Any]:
    if not is_sequence(seeds) and np.ndim(seeds) == 0:
        return range(whole_number("seeds", seeds, 1, MOST_MEMBERS))
    return _listed("seeds", seeds)


def _length(values: Sequence[Any]) -> int:
    """`len`, which overflows on a huge range."""
    return len(values[: 10**15])


def _check_count(members: int) -> None:
    if members > MOST_MEMBERS:
        has = f"{members:,}" if members < 10**15 else "over 10**15"
        raise InputError(f"A sweep has at most {MOST_MEMBERS:,} members; this has {has}.")


def _listed(name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, np.ndarray | jax.Array):
        values = as_plain(values)
    if not is_sequence(values) or not values:
        raise InputError(f"{name} must be a list with at least one value to try, got {values!r}.")
    return values if isinstance(values, range) else tuple(values)


def _distinct(name: str, values: Sequence[Any]) -> Sequence[Any]:
    """Refuses a repeated value, which would be the same run counted as new evidence."""
    seen = set()
    for value in values:
        if (key := identity(value)) in seen:
            hint = " Give each part a name of its own." if parts.is_part(value) else ""
            raise InputError(f"{name} lists {shown(value)} twice.{hint}")
        seen.add(key)
    return tuple(values)
