"""The thread on which simulators are made, stepped and closed.

OpenGL contexts, SQLite connections and the like belong to the thread that made them, so every call
is made on one thread. It is not the caller's, because a `close` that hangs in native code never
gives its thread back.
"""

import asyncio
import contextvars
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ddpg_jax.backends.signals import WAKE_SECONDS

T = TypeVar("T")


class CallTimeout(Exception):
    """A call took too long, and still occupies the thread."""


class SimulatorThread:
    """Runs calls one after another on a thread of its own.

    Args:
        in_place: Whether to run them on the caller's thread instead, without any timeout.
    """

    def __init__(self, in_place: bool = False) -> None:
        self._calls, self._is_stuck = queue.SimpleQueue[Any](), False
        # macOS lets only the main thread open a window, even one that is never shown.
        is_main = threading.current_thread() is threading.main_thread()
        self._in_place = in_place or (is_main and sys.platform == "darwin")
        # A daemon, so that one that hangs does not keep Python from exiting.
        self._thread = threading.Thread(target=_serve, args=[self._calls], daemon=True)
        weakref.finalize(self, self._calls.put, None)

    def call(self, function: Callable[..., T], *args: object, seconds: float | None = None) -> T:
        """Returns `function(*args)`, or raises `CallTimeout` if that takes over `seconds`."""
        # A loop that runs on this thread, such as training's, steps its pool through here too.
        if self._in_place or threading.current_thread() is self._thread:
            return function(*args)
        if self._is_stuck:
            raise CallTimeout
        if self._thread.ident is None:
            self._thread.start()
        self._calls.put((future := Future[T](), contextvars.copy_context().run, function, *args))
        while not wait([future], seconds or WAKE_SECONDS).done:
            if seconds:
                self._is_stuck = True
                raise CallTimeout
        return future.result()


def _serve(calls: "queue.SimpleQueue[Any]") -> None:
    def run(future: Future[T], function: Callable[..., T], *args: object) -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    with asyncio.Runner():  # Python gives only the main thread an event loop.
        while call := calls.get():
            run(*call)
            del call  # It would keep its pool, and so this thread, alive.
