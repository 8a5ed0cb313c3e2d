"""Checking that a user's code still computes what it did when a sweep began.

Two things are recorded. The code's behaviour on a fixed input can be compared anywhere. A digest of
its lowered program also covers the branches that this input does not reach, but can be compared
only under the same versions of the libraries.
"""

import functools
import hashlib
import importlib.metadata
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import jax

from ddpg_jax.backends import programs
from ddpg_jax.backends.behaviour import Behaviour
from ddpg_jax.backends.types import Jitted, PyTree

# A JSON object, with the digests under "programs", the "behaviour", and whether the code computes
# in "half_precision".
Record = dict[str, Any]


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
    return {f"{_libraries()} on {programs.platform()}": hashlib.sha256(text.encode()).hexdigest()}


@functools.cache
def _libraries() -> str:
    # Our source and not our version, which an install from git does not raise.
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax")]
    return ", ".join([*versions, f"ddpg-jax {of_source(Path(__file__).parents[1])}"])
