"""An object that lives in a worker process, behind Gymnasium's `AsyncVectorEnv`.

Each worker has an `AsyncVectorEnv` to itself, because one that loses a process cannot go on with
its others. Workers are forked from Python's fork server, and never from the trainer, whose JAX has
threads. The server imports this package once for them all.
"""

import asyncio
import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import jax
import numpy as np
import psutil

from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.envs.host import closing


class WorkerDied(Exception):
    """A worker process has ended by itself, or been killed."""


class Worker:
    """A process that holds the result of `build()`, and calls its methods one at a time.

    Args:
        build: A function that cloudpickle has pickled. The first call runs it.
    """

    def __init__(self, build: bytes) -> None:
        from gymnasium.vector import AsyncVectorEnv  # Slow to import.

        start_server()
        with closing.untracked(), _without_main_script():
            make = functools.partial(_as_env, build, dict(os.environ))
            self._vector = AsyncVectorEnv([make], shared_memory=False, context="forkserver")
        self.process = psutil.Process(self._vector.processes[0].pid)
        atexit.register(self.kill)
        self.send(None)
        self.receive()

    def send(self, method: str | None, *args: object) -> None:
        """Begins a call, without waiting for it. None detaches the worker from the terminal."""
        with contextlib.suppress(ConnectionError):  # `receive` says that it has died.
            self._vector.call_async("answer", method, *args)

    def receive(self) -> Any:
        """Returns the result of the call that `send` began, or raises its exception."""
        try:
            # A process that the simulator has forked would keep a dead worker's pipe open.
            while not self._vector.parent_pipes[0].poll(WAKE_SECONDS):
                if not self._is_running():
                    raise EOFError
            ((result, error),) = self._vector.call_wait()
        except Exception as cause:
            raise WorkerDied(self._describe_end()) from cause
        if error:
            raise error.unpacked()
        return result

    def call(self, method: str, *args: object) -> Any:
        """Calls a method of the object, and waits for its result."""
        self.send(method, *args)
        return self.receive()

    @property
    def has_ended(self) -> bool:
        """Whether `kill` has been called, as it is for a worker that is found dead."""
        return self._vector.closed

    def kill(self) -> None:
        """Ends the worker at once, with every process that it has started."""
        if self.has_ended:
            return
        self._vector.closed = True  # Its own `close` fails if a call was cut short.
        atexit.unregister(self.kill)
        closing.kill([self.process])
        with contextlib.suppress(ProcessLookupError, PermissionError):  # A dead worker's orphans.
            os.killpg(self.process.pid, signal.SIGKILL)
        self._vector.processes[0].join()
        del self._vector.error_queue  # Or an exit by SIGTERM would warn of its semaphores.

    def _is_running(self) -> bool:
        """Asks the system, as `multiprocessing` would ask a server that SIGTERM may have ended."""
        try:
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def _describe_end(self) -> str:
        self.kill()
        code = self._vector.processes[0].exitcode
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
        return f"its worker process ended {how}"


class PackedError:
    """An exception on its way from a worker, which keeps its text even if it cannot be pickled."""

    def __init__(self, error: BaseException) -> None:
        self._text, self._pickled = f"{type(error).__name__}: {error}", b""
        self._traceback = "".join(traceback.format_exception(error))
        with contextlib.suppress(Exception):
            self._pickled = cloudpickle.dumps(error)

    def unpacked(self) -> Exception:
        """Returns the exception, with the worker's traceback as a note."""
        error: Exception = RuntimeError(self._text)
        with contextlib.suppress(Exception):
            error = cloudpickle.loads(self._pickled)
        error.add_note(f"In a worker process:\n{self._traceback}")
        return error


def start_server() -> None:
    """Starts the fork server if it is not running, and leaves it to import in the background."""
    from multiprocessing import forkserver

    with closing.untracked(), _without_main_script():
        multiprocessing.set_forkserver_preload(["ddpg_jax", "gymnasium"])
        forkserver.ensure_running()


@contextlib.contextmanager
def _without_main_script() -> Iterator[None]:
    """Keeps new processes from running the user's script, which may have no `__main__` guard.

    They need nothing of it, since cloudpickle sends its functions and classes whole.
    """
    main, stand_in = sys.modules["__main__"], types.ModuleType("__main__")
    hidden = "__file__", "__spec__"
    vars(stand_in).update({name: x for name, x in vars(main).items() if name not in hidden})
    sys.modules["__main__"] = stand_in
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _as_env(build: bytes, environ: dict[str, str]) -> Any:
    """Returns the environment that `AsyncVectorEnv` asks for, which only passes calls on."""
    import gymnasium

    built = functools.cache(lambda: cloudpickle.loads(build)())

    def answer(method: str | None, *args: object) -> tuple[object, PackedError | None]:
        try:
            call: Callable[..., object] = functools.partial(_become_worker, environ)
            return (getattr(built(), method) if method else call)(*args), None
        except Exception as error:
            return None, PackedError(error)

    env: Any = gymnasium.Env()
    env.observation_space = env.action_space = gymnasium.spaces.Discrete(1)
    env.metadata, env.answer = {}, answer
    return env


def _become_worker(environ: dict[str, str]) -> None:
    # The trainer saves its work at Ctrl-C and SIGTERM, and only then closes its workers.
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    _end_with_trainer()
    os.environ.clear()
    os.environ.update(environ)  # The server's are those of the time at which it started.
    jax.config.update("jax_platforms", "cpu")
    np.random.seed()  # noqa: NPY002  Every fork would draw the same numbers.
    multiprocessing.current_process().daemon = False  # So that a simulator may start processes.
    asyncio.set_event_loop(asyncio.new_event_loop())
    for stream in (sys.stdout, sys.stderr):  # A worker is killed, and flushes nothing then.
        with contextlib.suppress(AttributeError):
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _end_with_trainer() -> None:
    """Has this process group killed when the trainer ends, however that happens."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    if sys.platform == "linux":
        import fcntl

        # The kernel signals as the trainer's pipe closes, even if a simulator hangs with the GIL.
        fcntl.fcntl(trainer.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(trainer.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(trainer.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        return

    def watch() -> None:
        trainer.join()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
