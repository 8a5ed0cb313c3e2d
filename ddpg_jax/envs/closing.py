"""Closing host environments, of which some raise, hang or leave their own processes running."""

import contextlib
import dataclasses
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import psutil

PATIENCE_SECONDS = 5.0
# Closes overlap only if they are slow, since a library's may not be safe to run side by side.
_TURN_SECONDS = 0.1
# So that no environment is taken for the parent of another's process.
_watching = threading.RLock()


@dataclasses.dataclass
class Opened:
    """Environments that are to be closed, and the processes that they have started."""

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


def close(*opened: Opened, in_place: bool = False) -> list[str]:
    """If a `close` raises, or hangs unless `in_place`, this ends processes, warns and says why."""
    failures: list[str] = []

    def close_one(env: Any) -> None:
        try:
            env.close()
        except Exception as error:
            failures.append(f"{type(env).__name__}.close raised {error!r}")

    threads, deadline = {}, time.monotonic() + PATIENCE_SECONDS
    for each in opened:
        while each.envs:
            if hasattr(env := each.envs.pop(), "close") and in_place:
                close_one(env)
            elif hasattr(env, "close"):
                # A daemon, so that one that hangs does not keep Python from exiting.
                threads[thread := threading.Thread(target=close_one, args=[env], daemon=True)] = env
                thread.start()
                thread.join(_TURN_SECONDS if time.monotonic() < deadline else 0)
    deadline = time.monotonic() + PATIENCE_SECONDS
    for thread, env in threads.items():
        thread.join(max(deadline - time.monotonic(), 0))
        if thread.is_alive():
            failures.append(f"{type(env).__name__}.close took over {PATIENCE_SECONDS:g} s")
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
