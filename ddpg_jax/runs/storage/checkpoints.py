"""The checkpoints of a run folder: which there are, which are still wanted, and adding to them."""

import collections
import itertools
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ddpg_jax.population.placement import Layout
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.runs.storage import files
from ddpg_jax.runs.storage.checkpoint_format import Checkpoint

NAME = "checkpoints"
# The newest, and one to fall back on if that is damaged.
_KEPT = 2


class Checkpoints:
    """The index of a run folder's checkpoints. It is safe to use from several threads.

    Attributes:
        damage: A message for each checkpoint that could not be opened.
        next_number: The first number that no checkpoint has used.
    """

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
        """Returns a member's checkpoints, newest first."""
        with self._lock:
            return tuple(self._by_member.get(member, ()))

    def holding(self, members: Iterable[int], steps: int) -> list[Checkpoint]:
        """Returns the checkpoints that hold these members at this step."""
        found = (next(x for x in self.of(member) if x.steps == steps) for member in members)
        return list(dict.fromkeys(found))

    def shared_steps(self, members: Iterable[int]) -> list[int]:
        """Returns the steps at which all these members have a checkpoint, newest first."""
        steps = [{saved.steps for saved in self.of(member)} for member in members]
        return sorted(set.intersection(*steps), reverse=True)

    def discard_unshared(self, members: Sequence[int]) -> None:
        """Deletes incomplete saves of a population, which would evict a whole one."""
        shared = self.shared_steps(members)
        for checkpoint in {saved for member in members for saved in self.of(member)}:
            if checkpoint.steps not in shared:
                self._delete(checkpoint)

    def add(self, checkpoint: Checkpoint) -> None:
        """Adds a checkpoint that has been written to the index."""
        with self._lock:
            self.next_number = max(self.next_number, int(checkpoint.path.name) + 1)
            for member in checkpoint.members:
                self._by_member[member].append(checkpoint)
                self._by_member[member].sort(key=lambda x: int(x.path.name), reverse=True)

    def prune(self, members: Iterable[int], is_finished: Callable[[int], bool]) -> None:
        """Deletes those of these members' checkpoints that no member can need any more."""

        def wanted_by(member: int) -> list[Checkpoint]:
            newest_first = self._by_member[member]
            finals = [checkpoint for checkpoint in newest_first if checkpoint.final]
            return finals[:1] if is_finished(member) else finals[:1] + newest_first[:_KEPT]

        with self._lock:
            for checkpoint in {saved for member in members for saved in self.of(member)}:
                if not any(checkpoint in wanted_by(member) for member in checkpoint.members):
                    self._delete(checkpoint)

    def discard(self, members: Iterable[int]) -> None:
        """Forgets these members' checkpoints, and deletes any that no other member needs."""
        with self._lock:
            held = {saved for member in members for saved in self._by_member.pop(member, ())}
            for checkpoint in held:
                if not any(checkpoint in self.of(member) for member in checkpoint.members):
                    self._delete(checkpoint)

    def clear_leftovers(self) -> None:
        """Deletes what interrupted saves and deletions left behind."""
        for path in self.root.glob(f"*{files.PARTIAL}"):
            with files.writing(path):
                shutil.rmtree(path)

    def _delete(self, checkpoint: Checkpoint) -> None:
        for member in checkpoint.members:
            self._by_member[member] = [x for x in self.of(member) if x is not checkpoint]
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

    def save(
        self, members: Sequence[int], state: Snapshot, layout: Layout | None, final: bool
    ) -> None:
        """Writes a checkpoint under the next number, and reports it to `on_saved`."""
        with self._lock:
            path = self._root / f"{next(self._numbers):06}"
        (checkpoint := Checkpoint(path, members, state.steps, layout, final)).write(state)
        self._on_saved(checkpoint)
