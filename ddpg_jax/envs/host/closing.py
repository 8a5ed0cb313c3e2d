"""The thread that simulators run on, and closing them even if they raise, hang or leave processes.

OpenGL contexts, SQLite connections and the like belong to the thread that made them, so every call
is made on one thread. It is not the caller's, because a `close` that hangs in native code never
gives its thread back.
"""

import asyncio
import contextlib
import contextvars
import dataclasses
import math
import queue
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import psutil

from ddpg_jax.backends.signals import WAKE_SECONDS

PATIENCE_SECONDS = 5.0
# Held while tracking, so that no environment is taken for the parent of another's process.
_tracking_lock = threading.RLock()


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

    def call[T](self, function: Callable[..., T], *args: object, seconds: float | None = None) -> T:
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
    def run[T](future: Future[T], function: Callable[..., T], *args: object) -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    with asyncio.Runner():  # Python gives only the main thread an event loop.
        while call := calls.get():
            run(*call)
            del call  # It would keep its pool, and so this thread, alive.


@dataclasses.dataclass
class OpenEnvs(contextlib.AbstractContextManager["OpenEnvs"]):
    """Environments that have to be closed. As a context manager, it closes them on exit.

    Attributes:
        thread: The thread on which they are made, stepped and closed.
        envs: The user's environment objects.
        children: The processes that they have started.
    """

    thread: SimulatorThread = dataclasses.field(default_factory=SimulatorThread)
    envs: list[object] = dataclasses.field(default_factory=list)
    children: list[psutil.Process] = dataclasses.field(default_factory=list)

    def __exit__(self, *_: object) -> None:
        close(self)

    @contextlib.contextmanager
    def tracking_children(self) -> Iterator[None]:
        """Records the processes that start inside the block as children of these environments."""
        with _tracking_lock:
            before = set(psutil.Process().children())
            try:
                yield
            finally:
                self.children += set(psutil.Process().children()) - before


def close(*groups: OpenEnvs) -> list[str]:
    """Closes environments, and returns a message for each `close` that raised or hung.

    After any such failure, it kills the environments' child processes and warns.
    """
    failures, deadline = [], math.inf
    envs = [(group.thread, env) for group in groups for env in group.envs]
    for group in groups:
        group.envs.clear()
    for thread, env in envs:
        if (seconds := min(PATIENCE_SECONDS, deadline - time.monotonic())) <= 0:
            break
        try:
            # Even with nothing to close, this waits for a call that Ctrl-C left running.
            thread.call(getattr(env, "close", lambda: None), seconds=seconds)
        except CallTimeout:
            failures.append(f"Closing {type(env).__name__} took over {PATIENCE_SECONDS:g} s")
            # The rest share one more wait, as they may all hang.
            deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
        except Exception as error:
            failures.append(f"{type(env).__name__}.close raised {error!r}")
    if failures:
        kill([child for group in groups for child in group.children])
        warnings.warn(f"{failures[0]}. Going on without it.", RuntimeWarning, stacklevel=2)
    return failures


def untracked() -> contextlib.AbstractContextManager[object]:
    """Returns a context for starting processes that no environment is to be held to own."""
    return _tracking_lock


def kill(children: Sequence[psutil.Process]) -> None:
    """Kills processes with all of their descendants."""
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*child.children(recursive=True), child]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    psutil.wait_procs(children, timeout=1)
