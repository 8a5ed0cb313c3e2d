"""Telling whether a user's code still computes what it did when a sweep began.

A digest is of the traced computation, which covers code, attributes and globals but not comments.
"""

import functools
import hashlib
import importlib.metadata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from ddpg_jax.support import programs


def of(function: Callable[..., Any], *args: Any) -> dict[str, str]:
    """The digest, under a name for everything but the user's code that could change it."""
    text = jax.jit(function).lower(*args).as_text()
    return {f"{_libraries()} on {programs.platform()}": hashlib.sha256(text.encode()).hexdigest()}


def differ(stored: Mapping[str, str], now: Mapping[str, str]) -> bool:
    return any(stored.get(name, digest) != digest for name, digest in now.items())


def of_source(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


@functools.cache
def _libraries() -> str:
    # Our source and not our version, which an install from git does not raise.
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax")]
    return ", ".join([*versions, f"ddpg-jax {of_source(Path(__file__).parents[1])}"])
