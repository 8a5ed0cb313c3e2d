"""Atomic writes, checksums, and errors that name their file."""

import contextlib
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped, UInt8

from ddpg_jax.backends.types import Json
from ddpg_jax.errors import FolderError, InputError, StorageError

VERSION = 6
_FIRST_WITH_CHECKSUMS = 3
PARTIAL = ".partial"


def destination(file: object) -> Path:
    """Checks the name of a file that the user wants written, and returns its path."""
    if not isinstance(file, str | os.PathLike) or (path := Path(file).expanduser()).is_dir():
        raise InputError(f"Give a file to write, not {str(file)!r}.")
    return path


def write(path: Path, content: bytes | memoryview) -> None:
    """Writes a file atomically, unless it already has this content."""
    with writing(path):
        if path.exists() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path for a file or folder, which atomically replaces `path` once on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            publish(partial, path)
        finally:
            if partial.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
            else:
                partial.unlink(missing_ok=True)


def publish(partial: Path, path: Path) -> None:
    """Renames a file or folder, with the syncs that make that survive a crash of the machine."""
    for written in [*partial.rglob("*"), partial]:
        sync(written)
    partial.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Flushes a file or folder to the disk."""
    if os.name == "posix":  # Windows can sync neither a folder nor a file opened for reading.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes a JSON object atomically, with the format's version and a checksum."""
    whole = {"format_version": VERSION, **content, "crc32": _checksum(content)}
    write(path, json.dumps(whole, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    """Reads and verifies what `write_json` wrote."""
    return read_versioned(path)[1]


def read_versioned(path: Path) -> tuple[int, dict[str, Any]]:
    """Like `read_json`, but returns the file's format version too."""
    with reading(path):
        content = json.loads(path.read_bytes())
        check_version(path, version := content.pop("format_version"))
        is_checked = version >= _FIRST_WITH_CHECKSUMS or "crc32" in content
        if is_checked and content.pop("crc32") != _checksum(content):
            raise ValueError("it has been edited or damaged, as its checksum shows")
    return version, content


def checksums(arrays: Iterable[Shaped[np.ndarray, "members ..."]]) -> list[int]:
    """Returns, for each member, one CRC-32 over its rows of all the arrays."""
    sums: Iterable[int] = itertools.repeat(0)
    for array in arrays:
        sums = list(map(zlib.crc32, as_bytes(array), sums))
    return list(sums)


def as_bytes(array: Shaped[np.ndarray, "members ..."]) -> UInt8[np.ndarray, "members bytes"]:
    """Returns each member's row of an array as raw bytes."""
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)


def _checksum(content: Json) -> int:
    """Sums the values rather than the text, so that other line ends or indents do no harm."""
    return zlib.crc32(json.dumps(content).encode())


def check_version(path: Path, version: int) -> None:
    """Refuses a file in a newer format. It is not damaged, and must be left as it is."""
    if version > VERSION:
        raise FolderError(
            f"{path} has format version {version}, and this ddpg-jax reads up to {VERSION}. "
            f"Upgrade ddpg-jax."
        )


class DamagedError(FolderError):
    """A file that is missing, cut short or edited."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns errors while reading `path` into a `DamagedError` that names it."""
    try:
        yield
    except (FolderError, MemoryError):
        raise
    except Exception as error:  # Each format's library has errors of its own.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else _cause(error)
        raise DamagedError(f"Cannot read {path}: {cause}.") from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's errors while writing `path` into a `StorageError` that names it."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).partition("\n")[0].rstrip(".")
