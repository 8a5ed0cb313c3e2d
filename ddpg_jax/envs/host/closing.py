"""Closing host environments, of which some raise, hang or leave their own processes running."""

import contextlib
import dataclasses
import math
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import psutil

from ddpg_jax.envs.host.thread import Overdue, SimulatorThread

PATIENCE_SECONDS = 5.0
# So that no environment is taken for the parent of another's process.
_watching = threading.RLock()


@dataclasses.dataclass
class Opened:
    """Environments that are to be closed, and the processes that they have started."""

    home: SimulatorThread = dataclasses.field(default_factory=SimulatorThread)
    envs: list[Any] = dataclasses.field(default_factory=list)
    children: list[psutil.Process] = dataclasses.field(default_factory=list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        close(self)

    @contextlib.contextmanager
    def noting_children(self) -> Iterator[None]:
        """Takes the processes that start inside the block for the environments' own."""
        with _watching:
            before = set(psutil.Process().children())
            try:
                yield
            finally:
                self.children += set(psutil.Process().children()) - before


def close(*opened: Opened) -> list[str]:
    """If a `close` raises or hangs, this ends the environments' processes, warns and says why."""
    failures, deadline = [], math.inf
    envs = [(each.home, env) for each in opened for env in each.envs]
    for each in opened:
        each.envs.clear()
    for home, env in envs:
        if (seconds := min(PATIENCE_SECONDS, deadline - time.monotonic())) <= 0:
            break
        try:
            # Even with nothing to close, this waits for a call that Ctrl-C left running.
            home.call(getattr(env, "close", lambda: None), seconds=seconds)
        except Overdue:
            failures.append(f"Closing {type(env).__name__} took over {PATIENCE_SECONDS:g} s")
            # The rest share one more wait, as they may all hang.
            deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
        except Exception as error:
            failures.append(f"{type(env).__name__}.close raised {error!r}")
    if failures:
        _kill([child for each in opened for child in each.children])
        warnings.warn(f"{failures[0]}. Going on without it.", RuntimeWarning, stacklevel=2)
    return failures


def _kill(children: Sequence[psutil.Process]) -> None:
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*child.children(recursive=True), child]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    psutil.wait_procs(children, timeout=1)
