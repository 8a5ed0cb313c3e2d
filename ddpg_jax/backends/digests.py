"""Checking that a user's code still computes what it did when a sweep began.

Two things are recorded. The code's behaviour on a fixed input can be compared anywhere. A digest of
its lowered program also covers the branches that this input does not reach, but can be compared
only under the same versions of the libraries.
"""

import functools
import hashlib
import importlib.metadata
import math
import re
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from ddpg_jax.backends import programs
from ddpg_jax.backends.types import AnyArray, Jitted, PyTree

# A JSON object, with the digests under "programs", the "behaviour", and whether the code computes
# in "half_precision".
type Record = dict[str, Any]

# Named series of numbers. Each is stored as text, since JSON has no NaN.
type Behaviour = dict[str, str]
type _Series = Float[np.ndarray, " length"]

TOLERANCE = 1e-3
# Warp numbers its functions and their calls in the order in which a process traces them.
_WARP_COUNTERS = re.compile(r"(?<=func_wrapper_)\d+|(?<=call_id = )\d+")


def of(function: Callable[..., PyTree], *args: PyTree) -> dict[str, str]:
    """Returns the digest of a lowered function, keyed by the library versions and the platform."""
    return _of_text(jax.jit(function).lower(*args).as_text())


def recorded(
    function: Callable[..., PyTree],
    static: Hashable,
    arrays: PyTree,
    summarise: Callable[[PyTree], Behaviour],
    stored: Record | None,
) -> Record:
    """Records the digest and the behaviour of `function(static, arrays)`.

    Args:
        function: Runs the user's code on fixed inputs.
        static: Its static argument.
        arrays: Its traced argument.
        summarise: Turns its result into named series.
        stored: An earlier record. If the digest is the same, its behaviour is reused and nothing
            is compiled.
    """
    program, args = _jit_unoptimised(function, static, programs.structure(arrays)), (static, arrays)
    # A GPU's default of TF32 would be told apart from a CPU. NaN is behaviour like any other.
    with jax.default_matmul_precision("highest"), jax.debug_nans(False):
        digest = _of_text(text := program.lower(*args).as_text())
        if stored and stored.get("behaviour") and digest.items() <= stored["programs"].items():
            behaviour = stored["behaviour"]
        else:
            behaviour = summarise(jax.device_get(program(*args)))
    return {"programs": digest, "behaviour": behaviour, "half_precision": "f16>" in text}


def merged(stored: Record, current: Record) -> Record:
    """Merges two records. The stored values win, so that small changes cannot add up unnoticed."""
    both = {key: current.get(key, {}) | stored.get(key, {}) for key in ("programs", "behaviour")}
    return current | stored | {key: entries for key, entries in both.items() if key in current}


def differ(stored: Mapping[str, str], current: Mapping[str, str]) -> bool:
    """Whether any digest has changed, among those made under the same libraries and platform."""
    return any(stored.get(name, digest) != digest for name, digest in current.items())


def of_source(folder: Path) -> str:
    """Returns a short hash of all the Python files under a folder."""
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


@programs.few_programs
def _jit_unoptimised(function: Callable[..., PyTree], *_cache_key: Hashable) -> Jitted:
    """Like `jit`, for a program that runs once and so is not worth optimising."""
    options: Any = {"xla_backend_optimization_level": 0}
    return jax.jit(functools.partial(function), static_argnums=0, compiler_options=options)


def _of_text(text: str) -> dict[str, str]:
    text = _WARP_COUNTERS.sub("", text)
    return {f"{_libraries()} on {programs.platform()}": hashlib.sha256(text.encode()).hexdigest()}


@functools.cache
def _libraries() -> str:
    # Our source and not our version, which an install from git does not raise.
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax")]
    return ", ".join([*versions, f"ddpg-jax {of_source(Path(__file__).parents[1])}"])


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


def as_behaviour(series: Mapping[str, AnyArray]) -> Behaviour:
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


def mismatches(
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
