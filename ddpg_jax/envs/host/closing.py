"""Closing host environments, even those that raise, hang or leave child processes running."""

import contextlib
import dataclasses
import math
import threading
import time
import warnings
from collections.abc import Iterator, Sequence

import psutil

from ddpg_jax.envs.host.thread import CallTimeout, SimulatorThread

PATIENCE_SECONDS = 5.0
# Held while tracking, so that no environment is taken for the parent of another's process.
_tracking_lock = threading.RLock()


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
        _kill([child for group in groups for child in group.children])
        warnings.warn(f"{failures[0]}. Going on without it.", RuntimeWarning, stacklevel=2)
    return failures


def _kill(children: Sequence[psutil.Process]) -> None:
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*child.children(recursive=True), child]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    psutil.wait_procs(children, timeout=1)
