"""Opening a run folder: to read at any time, or to write as its only writer."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ddpg_jax.errors import FolderError
from ddpg_jax.plan import Copy
from ddpg_jax.policy import Policy
from ddpg_jax.results import Cost, Results, Table, joined
from ddpg_jax.snapshot import Snapshot
from ddpg_jax.store import files, manifest, policies, table
from ddpg_jax.store.checkpoints import Checkpoints
from ddpg_jax.store.manifest import Manifest

_LOCK = ".lock"
# What a folder can hold and still count as empty.
_HARMLESS = {_LOCK, manifest.NAME + files.PARTIAL, ".DS_Store", "lost+found"}


def path_of(folder: Any) -> Path:
    """Absolute, since the working directory can change and Orbax takes nothing else."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise FolderError(f"A run folder must be a path, got {folder!r}.")
    if "://" in os.fspath(folder):
        raise FolderError(f"A run folder must be on a mounted file system, got {folder!r}.")
    return Path(folder).expanduser().resolve()


def read(folder: Path) -> tuple[Manifest, Results]:
    Manifest.read(folder)  # Its errors come first.
    # In this order, because a writer adds members to the plan before it adds their results.
    results, about = table.read(folder), Manifest.read(folder)
    with files.reading(folder / table.NAME):
        members = results.table["member"]
        if len(members) and not 0 <= members.min() <= members.max() < len(about.plan):
            raise ValueError(f"it has members that {manifest.NAME} does not")
    return about, results


def is_used(folder: Path) -> bool:
    """Refuses a folder that holds anything other than a run."""
    if (folder / manifest.NAME).exists():
        return bool(Manifest.read(folder))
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
    """The system releases the lock when its process ends, however that happens."""
    import filelock  # Slow to import.

    with contextlib.ExitStack() as stack:
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(folder / _LOCK, blocking=False))
            except filelock.Timeout:
                raise FolderError(f"{folder} is in use by another sweep that is running.") from None
        yield


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Locks a folder that was unused a moment ago."""
    with locked(folder):
        if is_used(folder):
            raise FolderError(f"{folder} was taken by another sweep just now.")
        yield


class Writer:
    """Takes waves as they pause and finish, from any thread. The caller holds the lock."""

    def __init__(
        self, folder: Path, about: Manifest, results: Results, checkpoints: Checkpoints, leg: int
    ) -> None:
        """Members that reach the end of `leg` count as finished."""
        self.folder, self.results, self.checkpoints = folder, results, checkpoints
        self._about = about
        self._pending: collections.deque[tuple[Sequence[int], Table, Policy]] = collections.deque()
        self._last_leg, self._lock = leg, threading.Lock()
        self._leg = np.full(len(about.plan), -1)
        np.maximum.at(self._leg, results.table["member"], results.table["leg"])
        about.write(folder)
        with files.writing(folder):
            checkpoints.clear_leftovers()
        self.prune(range(len(about.plan)))

    def save(
        self, members: Sequence[int], snapshot: Snapshot, layout: Any, final: bool = False
    ) -> None:
        self.checkpoints.save(members, snapshot, layout, final)
        self.prune(members)

    def prune(self, members: Iterable[int]) -> None:
        self.checkpoints.prune(members, self._is_finished)

    def record_copies(self, copies: Sequence[Copy]) -> None:
        self._about.with_copies(copies).write(self.folder)

    def add(self, members: Sequence[int], rows: Table, stacked: Policy) -> None:
        """Holds finished members until the next commit."""
        self._pending.append((members, rows, stacked))

    @property
    def pending_bytes(self) -> int:
        return sum(
            x.nbytes for *_, stacked in list(self._pending) for x in jax.tree.leaves(stacked)
        )

    def commit(self, cost: Cost) -> None:
        """Policies first, then the table that points to them, and only then is anything deleted."""
        with self._lock:
            by_shape = collections.defaultdict(list)
            for _ in range(len(self._pending)):
                wave = self._pending.popleft()
                by_shape[jax.tree.structure(wave[2])].append(wave)
            used = int(self.results.table["policy_file"].max(initial=0))
            tables, finished = [], []
            for number, waves in enumerate(by_shape.values(), used + 1):
                members = [member for wave in waves for member in wave[0]]
                stacked = policies.joined([wave[2] for wave in waves])
                policies.write(self.folder, number, members, stacked)
                rows = joined([wave[1] for wave in waves])
                new = rows["leg"] > self._leg[rows["member"]]
                rows = {name: column[new] for name, column in rows.items()}
                tables.append(rows | {"policy_file": np.full(new.sum(), number)})
                finished += members
            results = self.results.including(tables, cost)
            table.write(self.folder, results)
            self.results, self._leg[finished] = results, self._last_leg
            self.prune(finished)

    def _is_finished(self, member: int) -> bool:
        return member < len(self._leg) and self._leg[member] == self._last_leg
