"""The checkpoints of a run folder: which there are, which are still wanted, and adding to them."""

import collections
import itertools
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.runs.storage import files
from ddpg_jax.runs.storage.checkpoint_format import Checkpoint

NAME = "checkpoints"
# The newest, and one to fall back on if that is damaged.
_KEPT = 2


class Checkpoints:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        self.root, self._lock = folder / NAME, threading.RLock()
        self._by_member: dict[int, list[Checkpoint]] = collections.defaultdict(list)
        self.damage: list[str] = []
        paths = [path for path in self.root.glob("*") if path.name.isdecimal()]
        self.next_number = 1 + max((int(path.name) for path in paths), default=0)
        for path in paths:
            try:
                self.add(Checkpoint.at(path))
            except files.DamagedError as error:
                self.damage.append(str(error))

    def of(self, member: int) -> tuple[Checkpoint, ...]:
        """Newest first."""
        with self._lock:
            return tuple(self._by_member.get(member, ()))

    def holding(self, members: Iterable[int], steps: int) -> list[Checkpoint]:
        """Those that hold these members at this step."""
        own = (next(each for each in self.of(member) if each.steps == steps) for member in members)
        return list(dict.fromkeys(own))

    def shared_steps(self, members: Iterable[int]) -> list[int]:
        """At which all of these have one, newest first."""
        steps = [{each.steps for each in self.of(member)} for member in members]
        return sorted(set.intersection(*steps), reverse=True)

    def discard_unshared(self, members: Sequence[int]) -> None:
        """Saves of them all that were cut short, which would crowd out the last whole one."""
        shared = self.shared_steps(members)
        for checkpoint in {each for member in members for each in self.of(member)}:
            if checkpoint.steps not in shared:
                self._delete(checkpoint)

    def add(self, checkpoint: Checkpoint) -> None:
        with self._lock:
            self.next_number = max(self.next_number, int(checkpoint.path.name) + 1)
            for member in checkpoint.members:
                own = self._by_member[member]
                own.append(checkpoint)
                own.sort(key=lambda each: int(each.path.name), reverse=True)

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

    def discard(self, members: Iterable[int]) -> None:
        """These members want none any more."""
        with self._lock:
            held = {each for member in members for each in self._by_member.pop(member, ())}
            for checkpoint in held:
                if not any(checkpoint in self.of(member) for member in checkpoint.members):
                    self._delete(checkpoint)

    def clear_leftovers(self) -> None:
        """Of saves and deletions that were cut short."""
        for path in self.root.glob(f"*{files.PARTIAL}"):
            with files.writing(path):
                shutil.rmtree(path)

    def _delete(self, checkpoint: Checkpoint) -> None:
        for member in checkpoint.members:
            self._by_member[member] = [each for each in self.of(member) if each is not checkpoint]
        with files.writing(checkpoint.path):
            # Renamed first, so that half of one is never taken for a checkpoint.
            shutil.rmtree(checkpoint.path.replace(checkpoint.path.with_suffix(files.PARTIAL)))


class Saver:
    """Writes one process's checkpoints, from any thread, with every `stride`-th number."""

    def __init__(
        self, root: Path, first: int, stride: int, on_saved: Callable[[Checkpoint], None]
    ) -> None:
        self._root, self._numbers, self._on_saved = root, itertools.count(first, stride), on_saved
        self._lock = threading.Lock()

    def save(self, members: Sequence[int], state: Snapshot, layout: Any, final: bool) -> None:
        with self._lock:
            path = self._root / f"{next(self._numbers):06}"
        (checkpoint := Checkpoint(path, members, state.steps, layout, final)).write(state)
        self._on_saved(checkpoint)
