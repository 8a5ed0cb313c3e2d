"""The events that an engine emits as it trains, and the listeners that handle them.

Events are plain data, so that other processes can send theirs to the leader.
"""

import abc
import contextlib
import queue
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.population.snapshot import History
from ddpg_jax.runs.storage.checkpoints import Checkpoint, Saver
from ddpg_jax.sweeps.cluster.messaging import HungUp, ProcessGroup, encode_error


class Logged(NamedTuple):
    """A message for the user."""

    text: str


class Busy(NamedTuple):
    """The number of running waves has changed by `change`."""

    change: int


class Advanced(NamedTuple):
    """A wave has taken more environment steps and updates, summed over its members."""

    steps: int
    updates: int


class Evaluated(NamedTuple):
    """Members have evaluations, which were restored from a checkpoint unless `is_new`."""

    members: Sequence[int]
    columns: History
    is_new: bool


class Saved(NamedTuple):
    """Another process has written a checkpoint, here as `Checkpoint.as_message` gives it."""

    checkpoint: Sequence[Any]


class AllSaved(NamedTuple):
    """Members that train together each have a new checkpoint, so their older ones can go."""


class Finished(NamedTuple):
    """Members have finished. `trained` holds the leaves of their stacked `Trained`."""

    members: Sequence[int]
    history: History
    trained: Sequence[np.ndarray]


class Failed(NamedTuple):
    """An error on another process, which `stops` the rest of the sweep or only one member."""

    error: Sequence[str]
    stops: bool


Event = Logged | Busy | Advanced | Evaluated | Saved | AllSaved | Finished | Failed
KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Event)}


class Listener(abc.ABC):
    """Handles an engine's events from any thread, and tells the engine when to stop.

    Attributes:
        saver: Writes this process's checkpoints, if there is anywhere to write them.
        stopping: Whether the engine should save and stop.
        error: The first error that stopped the sweep.
        members_error: The first error that stopped only one member.
    """

    def __init__(self, processes: ProcessGroup, saver: Saver | None) -> None:
        self.processes, self.saver = processes, saver
        self.stopping = False  # Not an Event, whose lock a signal handler could find held.
        # Only the first of each, as an error holds its wave's arrays.
        self.error: BaseException | None = None
        self.members_error: BaseException | None = None

    @abc.abstractmethod
    def handle(self, event: Event) -> None:
        """Handles one event."""

    @abc.abstractmethod
    def serve(self, trained: threading.Event) -> None:
        """Runs on its own thread until `trained` is set and every event has been stored."""

    def compiled(self, seconds: float, text: str) -> None:  # noqa: B027
        """Reports a compile. Only the leader shows and counts those."""

    def stop(self) -> None:
        """Asks the engine to save and stop. A signal handler may call it."""
        self.stopping = True

    def fail(self, error: BaseException, stops: bool = True) -> None:
        """Records an error, which `stops` the sweep or else only one member."""
        if stops:
            self.error, self.stopping = self.error or error, True
        else:
            self.members_error = self.members_error or error

    @contextlib.contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Catches an error and stops the work. The engine raises it after saving."""
        try:
            yield
        except HungUp:  # The process that left reports why.
            self.stopping = True
        except BaseException as error:
            self.fail(error)


class Relay(Listener):
    """The listener of a process other than the leader, to which it sends events in batches."""

    def __init__(self, processes: ProcessGroup, root: Path, first_checkpoint: int) -> None:
        first = first_checkpoint + processes.rank
        super().__init__(processes, Saver(root, first, processes.size, self._report_saved))
        self._waiting = queue.SimpleQueue[Event]()  # Even a signal handler can add to this kind.

    def handle(self, event: Event) -> None:
        self._waiting.put(event)

    def stop(self) -> None:
        error = encode_error(KeyboardInterrupt(), self.processes.rank)
        self.handle(Failed(error, stops=True))
        super().stop()

    def fail(self, error: BaseException, stops: bool = True) -> None:
        self.handle(Failed(encode_error(error, self.processes.rank), stops))
        super().fail(error, stops)

    def serve(self, trained: threading.Event) -> None:
        is_last = is_cut_off = False
        while not is_last:
            is_last = trained.wait(WAKE_SECONDS)
            try:
                self.stopping |= not is_cut_off and bool(self.processes.receive(0, seconds=0))
            except Exception as error:
                is_cut_off = True
                super().fail(error)
            batch = [self._waiting.get() for _ in range(self._waiting.qsize())]
            if batch or is_last:
                named = [[type(event).__name__, event] for event in batch]
                self.processes.send(0, [named, is_last])

    def _report_saved(self, checkpoint: Checkpoint) -> None:
        self.handle(Saved(checkpoint.as_message()))
