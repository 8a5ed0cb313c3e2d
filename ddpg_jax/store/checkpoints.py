"""Whole states of waves, through Orbax. No other module knows of it."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import shutil
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ddpg_jax import snapshot
from ddpg_jax.replay import Cursor
from ddpg_jax.snapshot import Snapshot
from ddpg_jax.store import files

NAME = "checkpoints"
_INDEX = "checkpoint.json"
_HISTORY = "history/"
# The newest, and one to fall back on if that is damaged.
_KEPT = 2
# Orbax numbers its operations in a global counter.
_orbax_lock = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """`final` marks the state at the end of a leg, kept for longer training."""

    path: Path
    members: Sequence[int]
    steps: int
    layout: Any
    final: bool

    def read(self, members: Sequence[int]) -> Snapshot:
        """Of some of its members. Reading on through `replay` can still meet damage."""
        about = files.read_json(self.path / _INDEX)
        row = {member: index for index, member in enumerate(self.members)}
        rows = [row[member] for member in members]

        def part(name: str) -> dict[str, np.ndarray]:
            with files.reading(self.path / name):
                arrays = _read_part(self.path / name, about["parts"][name])
                return {key: array[rows] for key, array in arrays.items()}

        with files.reading(self.path / _INDEX):
            blocks = [f"replay-{i}" for i in range(about["replay_blocks"])]
            place = self.steps, about["capacity"], Cursor(**about["cursor"])
        arrays = part("agent")
        names = [name for name in arrays if name.startswith(_HISTORY)]
        history = {name.removeprefix(_HISTORY): arrays.pop(name) for name in names}
        return Snapshot(*place, history, arrays, (part(name)["rows"] for name in blocks))


@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """Checkpoints at one step, read as one, so that their members can be packed anew."""

    by_member: Mapping[int, Checkpoint]
    steps: int
    layout = None

    @classmethod
    def at(cls, steps: int, members: Sequence[int], stored: "Checkpoints") -> "Joined":
        return cls({m: next(x for x in stored.of(m) if x.steps == steps) for m in members}, steps)

    def read(self, members: Sequence[int]) -> Snapshot:
        runs = itertools.groupby(members, self.by_member.__getitem__)
        return snapshot.joined([checkpoint.read(list(own)) for checkpoint, own in runs])


class Checkpoints:
    """The checkpoints in a run folder. Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        self._root, self._lock = folder / NAME, threading.RLock()
        self._by_member: dict[int, list[Checkpoint]] = collections.defaultdict(list)
        self.damage: list[str] = []
        paths = [path for path in self._root.glob("*") if path.name.isdecimal()]
        self._next = 1 + max((int(path.name) for path in paths), default=0)
        for path in paths:
            try:
                about = files.read_json(path / _INDEX)
                with files.reading(path / _INDEX):
                    members = [int(member) for member in about["members"]]
                    steps, layout = int(about["steps"]), about.get("layout")
                    self._add(Checkpoint(path, members, steps, layout, about["final"]))
            except files.DamagedError as error:
                self.damage.append(str(error))

    def of(self, member: int) -> tuple[Checkpoint, ...]:
        """Newest first."""
        with self._lock:
            return tuple(self._by_member.get(member, ()))

    def save(self, members: Sequence[int], snapshot: Snapshot, layout: Any, final: bool) -> None:
        with self._lock:
            path, self._next = self._root / f"{self._next:06}", self._next + 1
        partial = path.with_suffix(files.PARTIAL)
        try:
            with files.writing(path):
                partial.mkdir(parents=True)
                _write(partial, members, snapshot, layout, final)
                files.publish(partial, path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        with self._lock:
            self._add(Checkpoint(path, members, snapshot.steps, layout, final))

    def prune(self, members: Iterable[int], is_finished: Callable[[int], bool]) -> None:
        """Deletes those of these members' checkpoints that no member can want any more."""

        def wanted_by(member: int) -> list[Checkpoint]:
            own = self._by_member[member]
            finals = [checkpoint for checkpoint in own if checkpoint.final]
            return finals[:1] if is_finished(member) else finals[:1] + own[:_KEPT]

        with self._lock:
            for checkpoint in {each for member in members for each in self.of(member)}:
                if not any(checkpoint in wanted_by(member) for member in checkpoint.members):
                    self._delete(checkpoint)

    def discard(self, members: set[int]) -> None:
        """Deletes the checkpoints that hold only these members."""
        with self._lock:
            for checkpoint in {each for member in members for each in self.of(member)}:
                if members.issuperset(checkpoint.members):
                    self._delete(checkpoint)

    def clear_leftovers(self) -> None:
        """Of saves and deletions that were cut short."""
        for path in self._root.glob(f"*{files.PARTIAL}"):
            shutil.rmtree(path)

    def _delete(self, checkpoint: Checkpoint) -> None:
        for member in checkpoint.members:
            self._by_member[member].remove(checkpoint)
        with files.writing(checkpoint.path):
            # Renamed first, so that half of one is never taken for a checkpoint.
            shutil.rmtree(checkpoint.path.replace(checkpoint.path.with_suffix(files.PARTIAL)))

    def _add(self, checkpoint: Checkpoint) -> None:
        for member in checkpoint.members:
            own = self._by_member[member]
            own.append(checkpoint)
            own.sort(key=lambda each: int(each.path.name), reverse=True)


def _write(
    path: Path, members: Sequence[int], snapshot: Snapshot, layout: Any, final: bool
) -> None:
    history = {_HISTORY + name: column for name, column in snapshot.history.items()}
    parts = {"agent": _write_part(path / "agent", snapshot.arrays | history)}
    for i, block in enumerate(snapshot.replay):
        parts[f"replay-{i}"] = _write_part(path / f"replay-{i}", {"rows": block})
    about = {
        "members": list(members),
        "steps": snapshot.steps,
        "layout": layout,
        "final": final,
        "capacity": snapshot.capacity,
        "cursor": snapshot.cursor._asdict(),
        "replay_blocks": len(parts) - 1,
        "parts": parts,
    }
    files.write_json(path / _INDEX, about)


def _write_part(path: Path, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Returns what the index holds of each array. Orbax sees numbers, as names can be any text."""
    tree = {str(i): array for i, array in enumerate(arrays.values()) if array.size}
    with _orbax() as checkpointer:
        checkpointer.save(path, tree)
    return {
        name: {"shape": x.shape, "dtype": x.dtype.name, "crc32": _checksum(x)}
        for name, x in arrays.items()
    }


def _read_part(path: Path, index: dict[str, Any]) -> dict[str, np.ndarray]:
    with _orbax() as checkpointer:
        tree = checkpointer.restore(path)
    arrays = {}
    for i, (name, about) in enumerate(index.items()):
        # Orbax cannot hold an empty array.
        array = tree[str(i)] if all(about["shape"]) else np.zeros(about["shape"], about["dtype"])
        if _checksum(array) != about["crc32"]:
            raise ValueError(f"{name} fails its checksum")
        arrays[name] = array
    return arrays


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.ravel().view(np.uint8).data)


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """Finding no log handler, Orbax would install one, and print each error that it raises."""
    with _orbax_lock:
        logging.root.addHandler(silent := logging.NullHandler())
        try:
            yield _checkpointer()
        finally:
            logging.root.removeHandler(silent)


@functools.cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow to import.

    # Weights and observations hardly compress, and trying takes four times as long.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
