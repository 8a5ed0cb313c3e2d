"""Telling whether a user's code still computes what it did when a sweep began.

Its behaviour on a fixed input can be compared anywhere. A digest of its traced computation also
covers the branches that this input does not reach, but holds only for the same libraries.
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

# As JSON: digests under "programs", "behaviour", and whether it computes in "half_precision".
Record = dict[str, Any]


def of(function: Callable[..., Any], *args: Any) -> dict[str, str]:
    """The digest, under a name for everything but the user's code that could change it."""
    return _of_text(jax.jit(function).lower(*args).as_text())


def recorded(
    function: Callable[[Any, Any], Any],
    static: Hashable,
    arrays: Any,
    summarise: Callable[[Any], Behaviour],
    stored: Record | None,
) -> Record:
    """Of `function(static, arrays)`, which is not compiled if it is just as it was in `stored`."""
    program, args = _run_once(function, static, programs.structure(arrays)), (static, arrays)
    # A GPU's default of TF32 would be told apart from a CPU. NaN is behaviour like any other.
    with jax.default_matmul_precision("highest"), jax.debug_nans(False):
        digest = _of_text(text := program.lower(*args).as_text())
        if stored and stored.get("behaviour") and digest.items() <= stored["programs"].items():
            found = stored["behaviour"]
        else:
            found = summarise(jax.device_get(program(*args)))
    return {"programs": digest, "behaviour": found, "half_precision": "f16>" in text}


def merged(stored: Record, now: Record) -> Record:
    """The first behaviour stays, so that small changes cannot add up."""
    both = {key: now.get(key, {}) | stored.get(key, {}) for key in ("programs", "behaviour")}
    return now | stored | {key: entries for key, entries in both.items() if key in now}


def differ(stored: Mapping[str, str], now: Mapping[str, str]) -> bool:
    return any(stored.get(name, digest) != digest for name, digest in now.items())


def of_source(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


@programs.few_programs
def _run_once(function: Callable[..., Any], *_program: Hashable) -> Any:
    """`jit`, for a program that is not worth optimising."""
    options: Any = {"xla_backend_optimization_level": 0}
    return jax.jit(functools.partial(function), static_argnums=0, compiler_options=options)


def _of_text(text: str) -> dict[str, str]:
    return {f"{_libraries()} on {programs.platform()}": hashlib.sha256(text.encode()).hexdigest()}


@functools.cache
def _libraries() -> str:
    # Our source and not our version, which an install from git does not raise.
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax")]
    return ", ".join([*versions, f"ddpg-jax {of_source(Path(__file__).parents[1])}"])
