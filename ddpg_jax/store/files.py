"""Writes that are all or nothing, and errors that name their file."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpg_jax.errors import FolderError, InputError, StorageError

VERSION = 3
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
    write(path, json.dumps({"format_version": VERSION, **content}, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    return read_versioned(path)[1]


def read_versioned(path: Path) -> tuple[int, dict[str, Any]]:
    with reading(path):
        content = json.loads(path.read_bytes())
        check_version(path, version := content.pop("format_version"))
    return version, content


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
