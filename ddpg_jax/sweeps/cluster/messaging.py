"""Messages between process 0, which leads, and each of the others. They hold only plain data."""

import collections
import contextlib
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

from flax import serialization

from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.errors import InputError, PeerError, PeerRaisedError, SimulatorError, StorageError

_PASSED_ON: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (InputError, StorageError, SimulatorError, PeerRaisedError, PeerError)
}


class HungUp(Exception):
    """The other process has finished with this topic."""


def described(error: BaseException, rank: int) -> tuple[str, str]:
    """An error of this process, as the others are to raise it."""
    if told := getattr(error, "as_told", None):
        return told
    text = " ".join([str(error), *getattr(error, "__notes__", ())])
    for name, kind in _PASSED_ON.items():
        if isinstance(error, kind):
            return name, text if issubclass(kind, PeerError) else f"Process {rank}: {text}"
    if isinstance(error, Exception):
        return PeerRaisedError.__name__, f"Process {rank} raised {type(error).__name__}: {text}"
    return PeerError.__name__, f"Process {rank} was told to stop."


def revived(name: str, text: str) -> Exception:
    error: Any = _PASSED_ON[name](text)
    error.as_told = name, text
    return error


class Link:
    """The connection to one other process. A thread sorts what arrives by topic."""

    def __init__(self, connection: Connection, peer: int) -> None:
        self._connection, self._peer = connection, peer
        self._sending, self._arrived = threading.Lock(), threading.Condition()
        self._inbox = collections.defaultdict[str, collections.deque[Any]](collections.deque)
        self._ended: dict[str, Any] = {}
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, topic: str, message: Any, is_last: bool = False) -> None:
        content = serialization.msgpack_serialize(_listed([topic, message, is_last]), in_place=True)
        with self._sending, contextlib.suppress(OSError):  # The reading thread will report it.
            self._connection.send_bytes(content)

    def receive(self, topic: str, seconds: float = math.inf) -> Any:
        """The next message, or None after `seconds`. Raises if no more can come."""
        deadline = time.monotonic() + seconds
        with self._arrived:
            while not self._inbox[topic]:
                for ended, error in self._ended.items():
                    if topic.startswith(ended):
                        raise revived(*error) if error else HungUp
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                self._arrived.wait(min(left, WAKE_SECONDS))
            return self._inbox[topic].popleft()

    def _read(self) -> None:
        is_lost = False
        while not is_lost:
            try:
                topic, message, is_last = serialization.msgpack_restore(
                    self._connection.recv_bytes()
                )
            except (EOFError, OSError):
                cause = f"Process {self._peer} has died or cannot be reached."
                topic, message, is_last, is_lost = "", (PeerError.__name__, cause), True, True
            with self._arrived:
                if is_last:
                    self._ended[topic] = message
                else:
                    self._inbox[topic].append(message)
                self._arrived.notify_all()


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """The first `size` processes, speaking of one topic. By default, a process that is alone."""

    rank: int = 0
    size: int = 1
    links: Mapping[int, Link] = dataclasses.field(default_factory=dict)
    topic: str = ""
    _numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    @property
    def peers(self) -> list[int]:
        """Those that this process has a link to."""
        return [rank for rank in self.links if rank < self.size]

    @contextlib.contextmanager
    def next_topic(self, size: int | None = None) -> Iterator["ProcessGroup"]:
        """For all to enter in the same order. One that leaves ends the others' waits for it."""
        topic, told = f"{self.topic}{next(self._numbers)}/", None
        team = ProcessGroup(self.rank, size or self.size, self.links, topic)
        try:
            yield team
        except HungUp:
            raise
        except BaseException as error:
            told = described(error, self.rank)
            raise
        finally:
            for rank in team.peers:
                self.links[rank].send(topic, told, is_last=True)

    def send(self, rank: int, message: Any) -> None:
        self.links[rank].send(self.topic, message)

    def receive(self, rank: int, seconds: float = math.inf) -> Any:
        return self.links[rank].receive(self.topic, seconds)

    def pooled(self, value: Any) -> list[Any]:
        """Every process's value, by rank."""
        if self.rank:
            self.send(0, value)
            return self.receive(0)
        values = [value, *map(self.receive, self.peers)]
        for rank in self.peers:
            self.send(rank, values)
        return values

    def passed(self, source: int, target: int, make: Callable[[], Any]) -> Any:
        """What `make` gives on one process, on another. All call this in the same order."""
        if self.rank not in (source, target, 0):
            return None
        message = make() if self.rank == source else self.receive(0 if self.rank else source)
        if self.rank != target:
            self.send(0 if self.rank else target, message)
        return message


def _listed(value: Any) -> Any:
    """A copy without tuples, which flax's msgpack does not take."""
    if isinstance(value, Mapping):
        return {key: _listed(each) for key, each in value.items()}
    return [*map(_listed, value)] if isinstance(value, list | tuple) else value
