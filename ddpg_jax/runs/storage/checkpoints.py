"""The checkpoints of a run folder: their format, which are still wanted, and adding to them."""

import collections
import dataclasses
import functools
import itertools
import logging
import shutil
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import safetensors.numpy

from ddpg_jax.algorithm.normalize import Extremes
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.population import snapshot
from ddpg_jax.population.placement import Layout
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.runs.storage import files

NAME = "checkpoints"
# The newest, and one to fall back on if that is damaged.
_KEPT = 2

_INDEX = "checkpoint.json"
_HISTORY = "history/"
_CHECKSUMS = "crc32"
_LAST_WITH_ORBAX = 2
_LAST_WITHOUT_EXTREMES = 3
_LAST_WITH_BARE_CRITIC = 4
_LAST_WITH_FLOAT_REPLAY = 5

# Orbax numbers its operations in a global counter.
_orbax_lock = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """A folder with the state of some members at one step, any few of which can be read alone.

    Attributes:
        steps: The environment steps that each member has taken.
        layout: How the members were placed, if that was recorded.
        final: Whether it is the state at the end of a leg, which is kept for longer training.
    """

    path: Path
    members: Sequence[int]
    steps: int
    layout: Layout | None
    final: bool

    @classmethod
    def at(cls, path: Path) -> Self:
        """Opens the checkpoint in a folder, reading only its index."""
        header = files.read_json(path / _INDEX)
        with files.reading(path / _INDEX):
            members = [int(member) for member in header["members"]]
            return cls(path, members, int(header["steps"]), header.get("layout"), header["final"])

    @classmethod
    def from_message(cls, message: Sequence[Any]) -> Self:
        """Inverts `as_message`."""
        return cls(Path(message[0]), *message[1:])

    def as_message(self) -> Sequence[Any]:
        """Returns plain data that can be sent to another process."""
        return str(self.path), self.members, self.steps, self.layout, self.final

    def write(self, state: Snapshot) -> None:
        """Writes the members' state to `path`, atomically."""
        history = {_HISTORY + name: column for name, column in state.history.items()}
        with files.replacing(self.path) as partial:
            partial.mkdir()
            parts = {"agent": _write_part(partial / "agent", state.arrays | history)}
            for i, block in enumerate(state.replay):
                parts[f"replay-{i}"] = _write_part(partial / f"replay-{i}", block)
            header = {
                "members": list(self.members),
                "steps": self.steps,
                "layout": self.layout,
                "final": self.final,
                "capacity": state.capacity,
                "cursor": state.cursor._asdict(),
                "replay_blocks": len(parts) - 1,
                "parts": parts,
            }
            files.write_json(partial / _INDEX, header)

    def read(self, members: Sequence[int]) -> Snapshot:
        """Reads some of its members. Iterating over `replay` can still find damage."""
        version, header = files.read_versioned(self.path / _INDEX)
        read_part = _read_part if version > _LAST_WITH_ORBAX else _read_orbax_part
        row = {member: index for index, member in enumerate(self.members)}
        rows = [row[member] for member in members]

        def part(name: str) -> dict[str, np.ndarray]:
            with files.reading(self.path / name):
                return read_part(self.path / name, header["parts"][name], rows)

        with files.reading(self.path / _INDEX):
            blocks = [f"replay-{i}" for i in range(header["replay_blocks"])]
            position = self.steps, header["capacity"], Cursor(**header["cursor"])
        arrays = part("agent")
        names = [name for name in arrays if name.startswith(_HISTORY)]
        history = {name.removeprefix(_HISTORY): arrays.pop(name) for name in names}
        if version <= _LAST_WITHOUT_EXTREMES:
            arrays |= _extremes_for(arrays)
        if version <= _LAST_WITH_BARE_CRITIC:
            arrays = _with_critic_in_tuple(arrays)
        if version <= _LAST_WITH_FLOAT_REPLAY:  # The episodes under way have unknown returns.
            arrays[".returns"] = np.where(arrays[".episodes.length"], np.float32("nan"), 0)
        return Snapshot(*position, history, arrays, map(part, blocks))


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


def read_wave(checkpoints: Sequence[Checkpoint], members: Sequence[int], like: Replay) -> Snapshot:
    """Reads a wave from checkpoints at one step that hold its members between them.

    They may be of different formats, so each is given the layout of `like` first.
    """
    holder = {member: checkpoint for checkpoint in checkpoints for member in checkpoint.members}
    runs = itertools.groupby(members, holder.__getitem__)
    return snapshot.joined([snapshot.in_layout(x.read(list(held)), like) for x, held in runs])


def _with_critic_in_tuple(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames the arrays of a single critic from before its weights were a tuple of one."""
    critic, params = ".learner.critic.", "['params']"
    if not any(name.startswith(f"{critic}weights{params}") for name in arrays):
        return arrays
    return {
        name.replace(params, f"[0]{params}", 1) if name.startswith(critic) else name: array
        for name, array in arrays.items()
    }


def _extremes_for(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Makes up the running extremes for a state from before they were stored.

    Its scales stay as they were, and no past reward counts as an outlier.
    """
    units, obs = ".learner.units.", arrays[".episodes.obs"]
    if not {f"{units}observations.count", f"{units}rewards.count"} & arrays.keys():
        return {}
    bound, moved = np.array([Extremes.empty(obs.shape[-1]).largest] * len(obs)), {}
    if f"{units}rewards.count" in arrays:
        # The largest reward is kept apart from the moments. It takes over their sum of squares.
        count, mean, variance = (
            arrays[f"{units}rewards.{x}"] for x in ("count", "mean", "variance")
        )
        bound[:, -1] = np.sqrt(count * (variance + mean**2))
        moved = {f"{units}rewards.{name}": np.zeros_like(mean) for name in ("mean", "variance")}
    return {f"{units}extremes.largest": bound, f"{units}extremes.second": bound, **moved}


def _write_part(path: Path, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Writes arrays as bytes, so that any dtype will do. Returns their entries in the index."""
    tensors = {str(i): files.as_bytes(x) for i, x in enumerate(arrays.values()) if x.size}
    tensors[_CHECKSUMS] = np.array(files.checksums(tensors.values()), np.uint32)
    path.with_suffix(".safetensors").write_bytes(safetensors.numpy.save(tensors))
    return {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in arrays.items()}


def _read_part(path: Path, index: dict[str, Any], rows: Sequence[int]) -> dict[str, np.ndarray]:
    with safetensors.safe_open(path.with_suffix(".safetensors"), "numpy") as file:

        def read(name: str) -> np.ndarray:
            return file.get_slice(name)[min(rows) : max(rows) + 1][np.subtract(rows, min(rows))]

        empty = np.zeros((len(rows), 0), np.uint8)
        stored = [read(str(i)) if all(x["shape"]) else empty for i, x in enumerate(index.values())]
        if files.checksums(stored) != read(_CHECKSUMS).tolist():
            raise ValueError("it fails its checksum")
    return {
        name: x.view(entry["dtype"]).reshape(len(rows), *entry["shape"][1:])
        for (name, entry), x in zip(index.items(), stored, strict=True)
    }


def _read_orbax_part(
    path: Path, index: dict[str, Any], rows: Sequence[int]
) -> dict[str, np.ndarray]:
    """Like `_read_part`, for formats 1 and 2, in which a part is an Orbax checkpoint."""
    with _orbax_lock:
        # Finding no log handler, Orbax would install one, and print each error that it raises.
        logging.root.addHandler(silent := logging.NullHandler())
        try:
            tree = _orbax_checkpointer().restore(path)
        finally:
            logging.root.removeHandler(silent)
    arrays = {}
    for i, (name, entry) in enumerate(index.items()):
        # Orbax cannot hold an empty array.
        array = tree[str(i)] if all(entry["shape"]) else np.zeros(entry["shape"], entry["dtype"])
        if zlib.crc32(array.ravel().view(np.uint8).data) != entry["crc32"]:
            raise ValueError(f"{name} fails its checksum")
        arrays[name] = array[rows]
    return arrays


@functools.cache
def _orbax_checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow to import.

    # Each process reads its own waves, where Orbax would wait for all to read one.
    process = jax.process_index()
    alone = {"multiprocessing_options": ocp.options.MultiprocessingOptions(process, {process})}
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**alone), **alone)
