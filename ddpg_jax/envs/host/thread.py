"""The one thread on which some simulators are made, stepped and closed.

OpenGL, SQLite and others belong to the thread that made them, and a `close` that hangs in native
code never gives its thread back. So that thread is not the caller's.
"""

import asyncio
import contextvars
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from ddpg_jax.backends.signals import WAKE_SECONDS


class Overdue(Exception):
    """A call took too long, and still has the thread."""


class SimulatorThread:
    """Where calls are `in_place`, they are made on the caller's thread and have no time limit."""

    def __init__(self, in_place: bool = False) -> None:
        self._calls, self._is_stuck = queue.SimpleQueue[Any](), False
        # macOS lets only the main thread open a window, even one that is never shown.
        is_main = threading.current_thread() is threading.main_thread()
        self._in_place = in_place or (is_main and sys.platform == "darwin")
        # A daemon, so that one that hangs does not keep Python from exiting.
        self._thread = threading.Thread(target=_serve, args=[self._calls], daemon=True)
        weakref.finalize(self, self._calls.put, None)

    def call(self, function: Callable[..., Any], *args: Any, seconds: float | None = None) -> Any:
        if self._in_place or threading.current_thread() is self._thread:
            return function(*args)
        if self._is_stuck:
            raise Overdue
        if self._thread.ident is None:
            self._thread.start()
        self._calls.put((answer := Future[Any](), contextvars.copy_context().run, function, *args))
        while not wait([answer], seconds or WAKE_SECONDS).done:
            if seconds:
                self._is_stuck = True
                raise Overdue
        return answer.result()


def _serve(calls: "queue.SimpleQueue[Any]") -> None:
    def answer(future: Future[Any], function: Callable[..., Any], *args: Any) -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    with asyncio.Runner():  # Python gives only the main thread an event loop.
        while call := calls.get():
            answer(*call)
            del call  # It would keep its pool, and so this thread, alive.
