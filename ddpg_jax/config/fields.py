"""The kinds of field that `Config` has, and the check for each.

A field's kind and limits are its dataclass metadata. Like `dataclasses.field`, the functions that
declare fields are annotated with the type of the field's value.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import struct

from ddpg_jax.backends.types import PyTree, Scalar
from ddpg_jax.config import parts
from ddpg_jax.config.extra import Extra
from ddpg_jax.errors import InputError, unknown_name

# `updates_per_step` may be a fraction with a denominator up to this.
LARGEST_DENOMINATOR = 100
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _static(default: object, **limits: object) -> Any:
    metadata = {"optional": default is None, **limits}
    return struct.field(pytree_node=False, default=default, metadata=metadata)


def count[T](default: T, least: int = 1, most: int = 2**30, optional: bool = False) -> T:
    """Declares a static whole number. It may be None if it is `optional`, or by default."""
    return _static(default, count=(least, most), optional=optional or default is None)


def ratio(default: int) -> float:
    """Declares a static whole number or simple fraction."""
    return _static(default, ratio=True)


def widths[T](default: T) -> T:
    """Declares a static tuple of layer widths."""
    return _static(default, widths=True)


def key_names() -> tuple[str, ...] | None:
    """Declares a static, optional set of keys of a dict observation."""
    return _static(None, key_names=True)


def choice[T](default: T, choices: tuple[object, ...], **limits: object) -> T:
    """Declares a static choice. With `part=`, a custom part of that kind is allowed too."""
    return _static(default, choices=choices, **limits)


def part(kind: parts.Kind) -> parts.Part | None:
    """Declares a static, optional custom part."""
    return _static(None, part=kind)


def number[T](default: T, most: float = math.inf, least: float = 0, optional: bool = False) -> T:
    """Declares a traced number. It may be None if it is `optional`, or if that is its default."""
    limits = {"number": (least, most), "optional": optional or default is None}
    return struct.field(default=default, metadata=limits)


def learning_rate(default: float) -> Any:
    """Declares a traced number, for which an optax schedule may stand."""
    limits = {"number": (0, math.inf), "optional": False, "part": parts.FUNCTION}
    return struct.field(default=default, metadata=limits)


def extra() -> Any:
    """Declares a dict of traced numbers and static values."""
    return struct.field(default_factory=Extra, hash=False, metadata={"named": True, "extra": True})


def named_numbers() -> dict[str, Any]:
    """Declares a dict of traced numbers."""
    return struct.field(default_factory=dict, hash=False, metadata={"named": True})


def checked(name: str, value: Any, limits: Mapping[str, Any]) -> Any:
    """Returns a field's value in its canonical type, or raises `InputError`."""
    if value is None and limits.get("optional"):
        return None
    if "number" in limits and "part" in limits and callable(value):
        return parts.RateSchedule.of(parts.checked(name, value, limits["part"]))
    if "number" in limits:
        return _number(name, value, limits)
    if "count" in limits:
        return whole_number(name, value, *limits["count"])
    if "ratio" in limits:
        return _ratio(name, value)
    if "widths" in limits:
        if not (is_sequence(value) or np.ndim(value) == 1) or len(value) == 0:
            raise InputError(f"{name} must list at least one width, as in [64, 64]; got {value!r}.")
        return tuple(whole_number(f"A width in {name}", width, 1, 2**20) for width in value)
    if "key_names" in limits:
        if not is_sequence(value) or not value or not all(isinstance(key, str) for key in value):
            raise InputError(f"{name} must list at least one key, as in ['state']; got {value!r}.")
        return tuple(sorted(set(value)))
    if "named" in limits:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise InputError(f"{name} must be a dict such as {{'g': 9.8}}, got {value!r}.")
        if "extra" in limits:
            # JAX rebuilds an `Extra` around placeholders, None among them, which are not static.
            return (
                Extra(value, value.static)
                if isinstance(value, Extra)
                else Extra.of(_built_in(value))
            )
        return _built_in(value)
    if "part" in limits and not ("choices" in limits and isinstance(value, str)):
        return parts.checked(name, value, limits["part"])
    if value not in limits["choices"]:
        raise unknown_name(f"value for {name}", value, map(str, limits["choices"]))
    return limits["choices"][limits["choices"].index(value)]


def is_sequence(value: object) -> bool:
    """Whether it is a list, a tuple or another library's sequence, such as Hydra's."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_numeric(value: object) -> bool:
    """Whether it is a real number or an array."""
    return isinstance(value, float | int | np.ndarray | jax.Array | numbers.Real)


def within(value: Scalar, limits: Mapping[str, Any]) -> Any:
    """Whether a number is within its field's limits and finite in float32. It may be traced."""
    least, most = limits["number"]
    return (value >= max(least, -_LARGEST_FLOAT)) & (value <= min(most, _LARGEST_FLOAT))


def whole_number(name: str, value: object, least: int, most: int) -> int:
    """Returns `value` as an int, or raises `InputError`. A whole float such as `1e6` will do."""
    number = _concrete(name, value)
    if type(number) not in (int, float) or not least <= number <= most or number % 1:
        raise InputError(f"{name} must be a whole number in [{least}, {most:,}], got {value!r}.")
    return int(number)


def _built_in(value: PyTree) -> PyTree:
    """Turns other mappings and sequences, which JAX would take for leaves, into dicts and lists."""
    if isinstance(value, Mapping):
        return {name: _built_in(item) for name, item in value.items()}
    if is_sequence(value) and not isinstance(value, tuple):
        return [*map(_built_in, value)]
    return value


def _number(name: str, value: Any, limits: Mapping[str, Any]) -> object:
    # JAX also rebuilds a Config around tracers and placeholders, which have nothing to check.
    known = is_numeric(value) and not isinstance(value, jax.core.Tracer)
    is_unfit = isinstance(value, str) or (isinstance(value, int) and abs(value) > _LARGEST_FLOAT)
    if is_unfit or (known and not within(np.float64(value), limits).all()):
        least, most = limits["number"]
        opening, closing = "(" if least == -math.inf else "[", ")" if most == math.inf else "]"
        span = f"{opening}{least}, {most:.3g}{closing}"
        raise InputError(f"{name} must be a number in {span}, got {value!r}.")
    return value


def _ratio(name: str, value: object) -> float:
    number = _concrete(name, value)
    if type(number) in (int, float) and 0 < number <= 2**30:
        for denominator in range(1, LARGEST_DENOMINATOR + 1):
            numerator = round(number * denominator)
            if numerator and abs(number * denominator - numerator) < 1e-6 * denominator:
                return numerator if denominator == 1 else numerator / denominator
    raise InputError(
        f"{name} must be a whole number above 0, or a fraction such as 0.25 whose denominator is "
        f"at most {LARGEST_DENOMINATOR}; got {value!r}."
    )


def _concrete(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} fixes the program's shape, so it cannot be traced.")
    return value.item() if getattr(value, "shape", None) == () else value
