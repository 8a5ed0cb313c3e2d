"""Opening a run folder: to read at any time, or to write as its only writer."""

import contextlib
import errno
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpg_jax.errors import FolderError
from ddpg_jax.runs.storage import files
from ddpg_jax.runs.storage.manifest import MANIFEST_NAME, Manifest
from ddpg_jax.runs.storage.results import TABLE_NAME, Results

_LOCK, _LEASE = ".lock", ".lease"
# Some cluster file systems are mounted without `flock`.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
# Longer than NFS may keep showing a file's old time.
_LEASE_SECONDS = 90
# What a folder can hold and still count as empty.
_HARMLESS = {_LOCK, _LEASE, MANIFEST_NAME + files.PARTIAL, ".DS_Store", "lost+found"}


def path_of(folder: object) -> Path:
    """Checks a folder's name, and makes it absolute since the working directory can change."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise FolderError(f"A run folder must be a path, got {folder!r}.")
    if "://" in os.fspath(folder):
        raise FolderError(f"A run folder must be on a mounted file system, got {folder!r}.")
    return Path(folder).expanduser().resolve()


def read(folder: Path) -> tuple[Manifest, Results]:
    """Reads a run folder, which a sweep may be writing meanwhile."""
    # In this order, because a writer adds members to the plan before it adds their results.
    try:
        results = Results.read(folder)
    finally:  # An error in the manifest takes precedence.
        manifest = Manifest.read(folder)
    with files.reading(folder / TABLE_NAME):
        members = results.table["member"]
        if len(members) and not 0 <= members.min() <= members.max() < len(manifest.plan):
            raise ValueError(f"it has members that {MANIFEST_NAME} does not")
    return manifest, results


def is_used(folder: Path) -> bool:
    """Returns whether a folder holds a run. Refuses one that holds anything else."""
    if (folder / MANIFEST_NAME).exists():
        Manifest.read(folder)  # Refuses another tool's file of that name.
        return True
    if folder.exists() and not folder.is_dir():
        raise FolderError(f"{folder} is a file, not a folder.")
    if foreign := sorted({path.name for path in folder.glob("*")} - _HARMLESS):
        raise FolderError(
            f"{folder} is not a run folder and is not empty: it holds {foreign[0]}. "
            f"Choose a new or empty folder."
        )
    return False


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds a folder's lock, which the system releases however the process ends.

    Without `flock`, the lock is a lease that its holder keeps renewing, and that a later process
    takes over once it has seen no renewal for a while.
    """
    import filelock  # Slow to import.

    with contextlib.ExitStack() as stack:
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                try:
                    lock = filelock.FileLock(folder / _LOCK, blocking=False, fallback_to_soft=False)
                    stack.enter_context(lock)
                except OSError as error:
                    if error.errno not in _NO_FLOCK:
                        raise
                    lease = filelock.SoftFileLease(
                        folder / _LEASE,
                        lease_duration=_LEASE_SECONDS,
                        heartbeat_interval=_LEASE_SECONDS / 9,
                        timeout=1.2 * _LEASE_SECONDS,
                        on_compromise=_stop_if_taken_over,
                    )
                    stack.enter_context(lease)
            except filelock.Timeout:
                raise FolderError(f"{folder} is in use by another sweep that is running.") from None
        yield


def _stop_if_taken_over(compromise: Any) -> None:
    """Ends a process that lost its lease, as after a long suspension.

    Two writers would corrupt the folder.
    """
    if compromise.reason != "refresh-failed":
        os.kill(os.getpid(), signal.SIGTERM)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Locks a folder that was unused a moment ago."""
    with locked(folder):
        if is_used(folder):
            raise FolderError(f"{folder} was taken by another sweep just now.")
        yield
