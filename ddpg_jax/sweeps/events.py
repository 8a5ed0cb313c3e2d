"""What an engine has to tell as it trains, in plain data, and who hears it."""

import abc
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.runs.storage.checkpoints import Saver
from ddpg_jax.runs.storage.results import Table
from ddpg_jax.sweeps.cluster import HungUp, ProcessGroup, messaging


class Said(NamedTuple):
    text: str


class Busy(NamedTuple):
    """So many more waves are running, or fewer."""

    change: int


class Advanced(NamedTuple):
    steps: int
    updates: int


class Evaluated(NamedTuple):
    """If they are not new, the evaluations come from a checkpoint."""

    members: Sequence[int]
    columns: Table
    is_new: bool


class Saved(NamedTuple):
    checkpoint: Sequence[Any]


class AllSaved(NamedTuple):
    """Members that train together each have a new checkpoint, so their older ones can go."""


class Finished(NamedTuple):
    """`policy` is the leaves of the members' stacked policies."""

    members: Sequence[int]
    history: Table
    policy: Sequence[np.ndarray]


class Failed(NamedTuple):
    """An error on another process, which `stops` the rest of the sweep or only one member."""

    error: Sequence[str]
    stops: bool


Event = Said | Busy | Advanced | Evaluated | Saved | AllSaved | Finished | Failed
KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Event)}


class Listener(abc.ABC):
    """Hears from any thread, and tells the engine when to stop."""

    def __init__(self, team: ProcessGroup, saver: Saver | None) -> None:
        self.team, self.saver = team, saver
        self.stopping = False  # Not an Event, whose lock a signal handler could find held.
        # Only the first of each, as an error holds its wave's arrays.
        self.error: BaseException | None = None
        self.members_error: BaseException | None = None

    @abc.abstractmethod
    def hear(self, news: Event) -> None: ...

    @abc.abstractmethod
    def attend(self, trained: threading.Event) -> None:
        """Has a thread of its own, and returns once this process has `trained` and all is kept."""

    def compiled(self, seconds: float, text: str) -> None:  # noqa: B027
        """Only the leader shows and counts this."""

    def stop(self) -> None:
        self.stopping = True

    def fail(self, error: BaseException, stops: bool = True) -> None:
        if stops:
            self.error, self.stopping = self.error or error, True
        else:
            self.members_error = self.members_error or error

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """An error inside stops the work, and is raised once that is saved."""
        try:
            yield
        except HungUp:  # The process that left reports why.
            self.stopping = True
        except BaseException as error:
            self.fail(error)


class Relay(Listener):
    """Passes the news of another process to the leader, a batch at a time."""

    def __init__(self, team: ProcessGroup, saver: Saver | None) -> None:
        super().__init__(team, saver)
        self._lock, self._waiting = threading.Lock(), list[Event]()
        self._was_told_to_stop = False

    def hear(self, news: Event) -> None:
        with self._lock:
            self._waiting.append(news)

    def stop(self) -> None:
        self._was_told_to_stop = True
        super().stop()

    def fail(self, error: BaseException, stops: bool = True) -> None:
        self.hear(Failed(messaging.described(error, self.team.rank), stops))
        super().fail(error, stops)

    def attend(self, trained: threading.Event) -> None:
        is_last = is_cut_off = False
        while not is_last:
            is_last = trained.wait(WAKE_SECONDS)
            try:
                self.stopping |= not is_cut_off and bool(self.team.receive(0, seconds=0))
            except Exception as error:
                is_cut_off = True
                super().fail(error)
            self._pass_on(is_last)

    def _pass_on(self, is_last: bool) -> None:
        with self._lock:
            batch, self._waiting = self._waiting, []
        if self._was_told_to_stop:
            self._was_told_to_stop = False
            batch.append(
                Failed(messaging.described(KeyboardInterrupt(), self.team.rank), stops=True)
            )
        if batch or is_last:
            self.team.send(0, [[[type(news).__name__, news] for news in batch], is_last])
