"""Showing how far a sweep has come, on standard error."""

import math
import threading
import time
from typing import Self

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 5.0


class Progress:
    """A live bar on a terminal, and occasional plain lines anywhere else."""

    def __init__(self, members: int, steps: int, quiet: bool) -> None:
        self._members, self._steps, self._returns = members, steps, 0.0
        self._finished = self._failed = self._done = 0
        self._console = Console(stderr=True, quiet=quiet, highlight=False, markup=False)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self._bar.add_task(self._status(), total=steps)
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._next_line = self._started + _SECONDS_BETWEEN_LINES

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def add_steps(self, steps: int) -> None:
        with self._lock:
            self._done += steps
            self._bar.update(self._task, completed=self._done, description=self._status())
            now = time.monotonic()
            if self._bar.disable and now >= self._next_line:
                self.say(f"{self._done / self._steps:4.0%}  {self._status()}")
                # Ever further apart, so that a night's log stays short.
                self._next_line = now + max(_SECONDS_BETWEEN_LINES, (now - self._started) / 10)

    def add_member(self, score: float) -> None:
        failed = score == -math.inf
        with self._lock:
            self._finished += 1
            self._failed += failed
            self._returns += 0 if failed else score

    def _status(self) -> str:
        status = f"{self._finished:,}/{self._members:,} members done"
        if self._finished > self._failed:
            status += f", mean return {self._returns / (self._finished - self._failed):.4g}"
        return status + (f", {self._failed:,} failed" if self._failed else "")
