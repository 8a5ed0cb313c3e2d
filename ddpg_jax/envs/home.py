"""Calls into simulators. Each is made, stepped and closed on one thread, which can be given up on.

OpenGL, SQLite and others belong to the thread that made them. The main thread makes such calls
itself, as windows and signal handlers need, and a signal gets it out of one that hangs. Nothing
can do that for another thread, so each of those has a companion that makes its calls.
"""

import contextvars
import queue
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ddpg_jax import signals

_local = threading.local()


class Overdue(BaseException):
    """A call took too long. Not an `Exception`, which the simulator might catch."""


def call(function: Callable[..., Any], *args: Any, seconds: float | None = None) -> Any:
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGURG"):
        return function(*args) if seconds is None else _interruptibly(function, args, seconds)
    if (companion := getattr(_local, "companion", None)) is None:
        companion = _Companion()
    _local.companion = None  # Until it has answered.
    companion.calls.put((contextvars.copy_context().run, function, *args))
    try:
        result, error = companion.answers.get(timeout=seconds)
    except queue.Empty:
        raise Overdue from None
    _local.companion = companion
    if error:
        raise error
    return result


def _interruptibly(function: Callable[..., Any], args: Any, seconds: float) -> Any:
    def give_up(*_: Any) -> None:
        raise Overdue

    # This signal is ignored by default, so one that comes late does no harm.
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGURG])
    with signals.handling(give_up, signal.SIGURG):
        timer.start()
        try:
            return function(*args)
        finally:
            timer.cancel()


class _Companion:
    """A daemon, so that one that hangs does not keep Python from exiting."""

    def __init__(self) -> None:
        self.calls, self.answers = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        threading.Thread(target=_serve, args=(self.calls, self.answers), daemon=True).start()
        weakref.finalize(self, self.calls.put, None)


def _serve(calls: "queue.SimpleQueue[Any]", answers: "queue.SimpleQueue[Any]") -> None:
    for function, *args in iter(calls.get, None):
        try:
            answers.put((function(*args), None))
        except BaseException as error:
            answers.put((None, error))
