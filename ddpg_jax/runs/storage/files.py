"""Writes that are all or nothing, and errors that name their file."""

import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ddpg_jax.errors import FolderError, InputError, StorageError

VERSION = 4
_FIRST_WITH_CHECKSUMS = 3
PARTIAL = ".partial"


def destination(file: Any) -> Path:
    """For a file that the user names."""
    if not isinstance(file, str | os.PathLike) or (path := Path(file).expanduser()).is_dir():
        raise InputError(f"Give a file to write, not {str(file)!r}.")
    return path


def write(path: Path, content: bytes | memoryview) -> None:
    with writing(path):
        if path.exists() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which replaces `path` in one step once it is on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def publish(partial: Path, path: Path) -> None:
    """Renames a file or folder. The syncs keep that whole if the machine itself goes down."""
    for each in [*partial.rglob("*"), partial]:
        sync(each)
    partial.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    if os.name == "posix":  # Windows can sync neither a folder nor a file opened for reading.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, content: dict[str, Any]) -> None:
    whole = {"format_version": VERSION, **content, "crc32": _checksum(content)}
    write(path, json.dumps(whole, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    return read_versioned(path)[1]


def read_versioned(path: Path) -> tuple[int, dict[str, Any]]:
    with reading(path):
        content = json.loads(path.read_bytes())
        check_version(path, version := content.pop("format_version"))
        is_checked = version >= _FIRST_WITH_CHECKSUMS or "crc32" in content
        if is_checked and content.pop("crc32") != _checksum(content):
            raise ValueError("it has been edited or damaged, as its checksum shows")
    return version, content


def checksums(arrays: Iterable[np.ndarray]) -> list[int]:
    """For each member, the CRC-32 of its rows of them all."""
    sums: Iterable[int] = itertools.repeat(0)
    for array in arrays:
        sums = list(map(zlib.crc32, as_bytes(array), sums))
    return list(sums)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """With a row for each member."""
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)


def _checksum(content: Any) -> int:
    """Of the values, so that other line ends or indents do no harm."""
    return zlib.crc32(json.dumps(content).encode())


class NewerFormatError(FolderError):
    """Not damage: the file must be left as it is."""


def check_version(path: Path, version: int) -> None:
    if version > VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this ddpg-jax reads up to {VERSION}. "
            f"Upgrade ddpg-jax."
        )


class DamagedError(FolderError):
    """A file that is missing, cut short or edited."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (DamagedError, NewerFormatError, MemoryError):
        raise
    except Exception as error:  # Each format's library has errors of its own.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else _cause(error)
        raise DamagedError(f"Cannot read {path}: {cause}.") from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).partition("\n")[0].rstrip(".")
