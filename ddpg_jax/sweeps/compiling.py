"""Compiling the programs of several groups side by side.

All tracing stays on the calling thread, where the user's JAX settings apply and their code need not
be thread-safe. Only XLA's work, which is most of the time and releases the GIL, goes to a pool.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent import futures

from jax.stages import Lowered

from ddpg_jax.backends.devices import cores, free_host_bytes, release_memory
from ddpg_jax.backends.programs import MOST_PROGRAMS
from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.wave import Population
from ddpg_jax.sweeps.groups import SHARE_OF_MEMORY, Group

# The memory to allow for each compile that is running.
_COMPILE_BYTES = 2**29


class Stopwatch:
    """Measures the time in which at least one thread is inside `running`."""

    def __init__(self) -> None:
        self._lock, self._active = threading.Lock(), 0
        self._since = self._seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def lap(self) -> float:
        """Returns the seconds measured since the last lap."""
        self._count(0)
        with self._lock:
            seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self._seconds += now - self._since if self._active else 0
            self._active, self._since = self._active + change, now


def populations(
    wanted: Sequence[tuple[Group, Placement]], is_stopping: Callable[[], bool]
) -> Generator[tuple[Population, float], None, None]:
    """Yields each group's population in turn, while the following ones compile.

    With each comes the wall time spent compiling since the last, in which overlaps count once.
    Closing the iterator waits for the compiles that have begun, since XLA cannot be interrupted.
    """
    threads, watch = _threads(), Stopwatch()
    keys = [group.program(placed) for group, placed in wanted]
    unstarted = collections.deque(dict(zip(keys, wanted, strict=True)).items())
    # Only the latest programs stay cached, and the ones before and after each count towards that.
    most_ahead = min(threads + 1, MOST_PROGRAMS // (1 if len(unstarted) <= MOST_PROGRAMS else 2))
    ahead: dict[Hashable, list[futures.Future[None]]] = {}
    pool = futures.ThreadPoolExecutor(threads)

    def compile_(lowered: Lowered) -> None:
        with watch.running():
            lowered.compile()

    def is_ready(key: Hashable) -> bool:
        if key in ahead:
            return all(task.done() for task in ahead[key])
        return not unstarted or unstarted[0][0] != key

    try:
        for key, (group, placed) in zip(keys, wanted, strict=True):
            while not is_stopping() and not is_ready(key):
                if unstarted and len(ahead) < most_ahead:
                    following, (later, where) = unstarted.popleft()
                    with watch.running():
                        ahead[following] = [pool.submit(compile_, x) for x in later.lowered(where)]
                else:
                    futures.wait(ahead[key], WAKE_SECONDS)
            if is_stopping():
                return
            for task in ahead.pop(key, ()):
                task.result()
            with watch.running():
                population = group.population(placed)
            release_memory()
            yield population, watch.lap()
    finally:
        pool.shutdown(cancel_futures=True)


def _threads() -> int:
    """How many compiles may run at once. A group's two programs always may."""
    fitting = (1 - SHARE_OF_MEMORY) * free_host_bytes() / _COMPILE_BYTES
    return max(int(min(cores(), fitting)), 2)
