"""The outputs of a user's code on fixed inputs, stored and compared up to rounding errors."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from ddpg_jax.backends.types import AnyArray

# Named series of numbers. Each is stored as text, since JSON has no NaN.
Behaviour = dict[str, str]
_Series: TypeAlias = Float[np.ndarray, " length"]

TOLERANCE = 1e-3


def fixed(shape: tuple[int, ...], salt: int = 0, xp: ModuleType = np) -> Float[AnyArray, "..."]:
    """Returns numbers that look uniform on [-1, 1), and are the same in every version and device.

    Args:
        shape: The shape of the result.
        salt: Selects one of many such sequences.
        xp: The library to compute them in, `numpy` or `jax.numpy`.
    """
    words = xp.arange(math.prod(shape), dtype=xp.uint32) + np.uint32(1 + 7919 * salt)
    for factor in (0x9E3779B1, 0x85EBCA6B):
        words = words * np.uint32(factor)
        words = words ^ (words >> 15)
    return ((words >> 8).astype(xp.float32) / 2**23 - 1).reshape(shape)


def of(series: Mapping[str, AnyArray]) -> Behaviour:
    """Encodes named arrays as text, to seven significant digits."""
    return {name: " ".join(f"{x:.7g}" for x in np.ravel(array)) for name, array in series.items()}


def agree(
    first: _Series, second: _Series, tolerance: float = TOLERANCE, floor: float = 0
) -> Bool[np.ndarray, " length"]:
    """Compares two series element by element, to a relative `tolerance` and an absolute `floor`.

    A number near zero is judged relative to the typical magnitude in the first series.
    """
    sizes = abs(first[np.isfinite(first)])
    typical = np.median(sizes) + tolerance * sizes.max() if len(sizes) else 0
    return np.isclose(second, first, tolerance, tolerance * typical + floor, equal_nan=True)


def differences(
    stored: Behaviour, current: Behaviour, tolerance: float = TOLERANCE, floor: float = 0
) -> dict[str, str]:
    """Describes the first mismatch in each series that differs, over the length that both have."""
    changes = {}
    for name in filter(current.__contains__, stored):
        old, new = (np.array(record[name].split(), float) for record in (stored, current))
        old, new = old[: len(new)], new[: len(old)]
        for index in np.flatnonzero(~agree(old, new, tolerance, floor))[:1]:
            changes[name] = f"{old[index]:.5g} then, {new[index]:.5g} now"
    return changes
