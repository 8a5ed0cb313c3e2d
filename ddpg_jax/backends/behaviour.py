"""What a user's code gave on fixed inputs, in a form to store and to compare to rounding."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

# Named series of numbers, each as text, since JSON has no NaN.
Behaviour = dict[str, str]

TOLERANCE = 1e-3


def fixed(shape: tuple[int, ...], salt: int = 0, xp: Any = np) -> Any:
    """Numbers that look uniform on [-1, 1), and are the same in every library and device."""
    words = xp.arange(math.prod(shape), dtype=xp.uint32) + np.uint32(1 + 7919 * salt)
    for factor in (0x9E3779B1, 0x85EBCA6B):
        words = words * np.uint32(factor)
        words = words ^ (words >> 15)
    return ((words >> 8).astype(xp.float32) / 2**23 - 1).reshape(shape)


def of(series: Mapping[str, Any]) -> Behaviour:
    return {name: " ".join(f"{x:.7g}" for x in np.ravel(each)) for name, each in series.items()}


def agree(
    first: np.ndarray, second: np.ndarray, tolerance: float = TOLERANCE, floor: float = 0
) -> np.ndarray:
    """For each number of two series. One near zero is judged by the series' usual size."""
    sizes = abs(first[np.isfinite(first)])
    usual = np.median(sizes) + tolerance * sizes.max() if len(sizes) else 0
    return np.isclose(second, first, tolerance, tolerance * usual + floor, equal_nan=True)


def differences(
    stored: Behaviour, now: Behaviour, tolerance: float = TOLERANCE, floor: float = 0
) -> dict[str, str]:
    """For each series that differs, as far as both go, its first number that does."""
    found = {}
    for name in filter(now.__contains__, stored):
        was, has = (np.array(each[name].split(), float) for each in (stored, now))
        was, has = was[: len(has)], has[: len(was)]
        for index in np.flatnonzero(~agree(was, has, tolerance, floor))[:1]:
            found[name] = f"{was[index]:.5g} then, {has[index]:.5g} now"
    return found
