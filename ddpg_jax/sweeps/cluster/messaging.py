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


# What flax's msgpack can send: lists and dicts of numbers, text and NumPy arrays.
type Message = Any


class HungUp(Exception):
    """The other process has finished with this topic."""


def encode_error(error: BaseException, rank: int) -> tuple[str, str]:
    """Encodes an error of this process as the type's name and text that the others raise."""
    if encoded := getattr(error, "encoded", None):
        return encoded
    text = " ".join([str(error), *getattr(error, "__notes__", ())])
    for name, kind in _PASSED_ON.items():
        if isinstance(error, kind):
            return name, text if issubclass(kind, PeerError) else f"Process {rank}: {text}"
    if isinstance(error, Exception):
        return PeerRaisedError.__name__, f"Process {rank} raised {type(error).__name__}: {text}"
    return PeerError.__name__, f"Process {rank} was told to stop."


def decode_error(name: str, text: str) -> Exception:
    """Rebuilds an error from `encode_error`. Passing it on again keeps its text."""
    error: Any = _PASSED_ON[name](text)
    error.encoded = name, text
    return error


class Link:
    """The connection to one other process. A thread sorts what arrives by topic."""

    def __init__(self, connection: Connection, peer: int) -> None:
        self._connection, self._peer = connection, peer
        self._sending, self._arrived = threading.Lock(), threading.Condition()
        self._inbox = collections.defaultdict[str, collections.deque[Any]](collections.deque)
        self._ended: dict[str, Any] = {}
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, topic: str, message: Message, is_last: bool = False) -> None:
        """Sends a message. One that `is_last` ends the topic, and holds an error or None."""
        content = serialization.msgpack_serialize(_listed([topic, message, is_last]), in_place=True)
        with self._sending, contextlib.suppress(OSError):  # The reading thread will report it.
            self._connection.send_bytes(content)

    def receive(self, topic: str, seconds: float = math.inf) -> Message:
        """Returns the next message, or None after `seconds`. Raises if no more can come."""
        deadline = time.monotonic() + seconds
        with self._arrived:
            while not self._inbox[topic]:
                for ended, error in self._ended.items():
                    if topic.startswith(ended):
                        raise decode_error(*error) if error else HungUp
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                self._arrived.wait(min(left, WAKE_SECONDS))
            return self._inbox[topic].popleft()

    def _read(self) -> None:
        is_lost = False
        while not is_lost:
            try:
                content = self._connection.recv_bytes()
                topic, message, is_last = serialization.msgpack_restore(content)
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
    """The first `size` processes, exchanging messages on one topic. By default a lone one.

    A topic keeps the messages of one phase of a sweep apart from those of the others.
    """

    rank: int = 0
    size: int = 1
    links: Mapping[int, Link] = dataclasses.field(default_factory=dict)
    topic: str = ""
    _numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    @property
    def peers(self) -> list[int]:
        """The ranks in the group that this process has a link to."""
        return [rank for rank in self.links if rank < self.size]

    @contextlib.contextmanager
    def next_topic(self, size: int | None = None) -> Iterator["ProcessGroup"]:
        """Yields a group on a new topic. All processes must call this in one order.

        When a process leaves the topic, the others stop waiting for it and get its error, if any.
        """
        topic, encoded = f"{self.topic}{next(self._numbers)}/", None
        group = ProcessGroup(self.rank, size or self.size, self.links, topic)
        try:
            yield group
        except HungUp:
            raise
        except BaseException as error:
            encoded = encode_error(error, self.rank)
            raise
        finally:
            for rank in group.peers:
                self.links[rank].send(topic, encoded, is_last=True)

    def send(self, rank: int, message: Message) -> None:
        """Sends a message to a peer."""
        self.links[rank].send(self.topic, message)

    def receive(self, rank: int, seconds: float = math.inf) -> Message:
        """Returns a peer's next message, or None after `seconds`."""
        return self.links[rank].receive(self.topic, seconds)

    def all_gather(self, value: Message) -> list[Message]:
        """Returns every process's value, by rank."""
        if self.rank:
            self.send(0, value)
            return self.receive(0)
        values = [value, *map(self.receive, self.peers)]
        for rank in self.peers:
            self.send(rank, values)
        return values

    def transfer(self, source: int, target: int, make: Callable[[], Message]) -> Message:
        """Sends `make()` from `source` to `target`. All must call this in one order."""
        if self.rank not in (source, target, 0):
            return None
        message = make() if self.rank == source else self.receive(0 if self.rank else source)
        if self.rank != target:
            self.send(0 if self.rank else target, message)
        return message


def _listed(value: Message) -> Message:
    """Returns a copy with lists for tuples, which flax's msgpack does not take."""
    if isinstance(value, Mapping):
        return {key: _listed(item) for key, item in value.items()}
    return [*map(_listed, value)] if isinstance(value, list | tuple) else value
