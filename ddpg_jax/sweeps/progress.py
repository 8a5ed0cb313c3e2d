"""Showing how far a sweep has come, on standard error."""

import contextlib
import datetime
import threading
import time
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ddpg_jax.results import stats
from ddpg_jax.sweeps.work import Work

_SECONDS_BETWEEN_LINES = 5.0
_LEADERS = 3


class Messages(Console):
    """A console that prints plain text to standard error."""

    def __init__(self, quiet: bool) -> None:
        super().__init__(stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False)

    def on_broken_pipe(self) -> None:
        """A closed pipe must not end a sweep, as rich would have it."""

    def say(self, message: str) -> None:
        """Prints a line, or nothing if that fails."""
        with contextlib.suppress(OSError):  # The log may be on the disk that has filled.
            self.print(message, soft_wrap=True)


class Progress:
    """A live bar on a terminal, and occasional plain lines anywhere else."""

    def __init__(self, work: Work, scores: Float[np.ndarray, " members"], quiet: bool) -> None:
        """`scores` has each member's final score, or NaN if it is unfinished."""
        self._plan, self._steps, self._quiet = work.plan, work.steps, quiet
        self._scores, self._finished = scores.copy(), ~np.isnan(scores)
        self._total = self._finished.sum() + len(work.members)
        self._console = Messages(quiet)
        self._done = self._updates = 0
        self._started, self._next_line = 0.0, np.inf
        self._lock = threading.Lock()
        self._is_live = not quiet and self._console.is_terminal and self._console.is_interactive

    def showing(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which a terminal shows the bar."""
        if not self._is_live:
            return contextlib.nullcontext()
        return Live(
            console=self._console,
            get_renderable=self._render,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
        )

    def say(self, message: str) -> None:
        """Prints a line above the bar."""
        self._console.say(message)

    def add_steps(self, steps: int, updates: int) -> None:
        """Counts environment steps and updates, and logs a line if one is due."""
        with self._lock:
            now = time.monotonic()
            if not self._started:
                self._started, self._next_line = now, now + _SECONDS_BETWEEN_LINES
            self._done += steps
            self._updates += updates
            if not self._is_live and not self._quiet and now >= self._next_line:
                self.say("  ".join([self._status(), *self._leaders(1)]))
                # Ever further apart, so that a night's log stays short.
                self._next_line = now + max(_SECONDS_BETWEEN_LINES, (now - self._started) / 10)

    def set_scores(self, members: Sequence[int], scores: Float[np.ndarray, " members"]) -> None:
        """Takes these members' latest scores."""
        self._scores[members] = scores

    def add_members(self, members: Sequence[int]) -> None:
        """Counts these members as finished."""
        self._finished[members] = True

    def _render(self) -> Group:
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(self._steps, self._done, width=16), Text(self._status()))
        leaders = self._leaders(max(_LEADERS // len(self._plan.envs), 1))
        return Group(line, *(Text(text, no_wrap=True, overflow="ellipsis") for text in leaders))

    def _status(self) -> str:
        status = f"{self._done / max(self._steps, 1):4.0%}  "
        status += f"{self._finished.sum():,}/{self._total:,} members done"
        if failed := np.isneginf(self._scores[self._finished]).sum():
            status += f", {failed:,} failed"
        if self._updates and self._done > 0:
            seconds = time.monotonic() - self._started
            seconds_left = min(round(seconds * (self._steps / self._done - 1)), 10**13)
            left = datetime.timedelta(seconds=seconds_left)
            status += f", {self._updates / seconds:,.0f} updates/s, {left} left"
        return status

    def _leaders(self, count: int) -> list[str]:
        """Describes the best `count` configurations in each environment.

        They are ranked by finished members once there are any, and until then by latest scores.
        """
        plan, objective, lines = self._plan, self._plan.objective, []
        latest = plan.as_grid(self._scores)
        final = plan.as_grid(np.where(self._finished, self._scores, np.nan))
        for env, name in enumerate(plan.envs):
            scores = latest[:, env] if np.isnan(final[:, env]).all() else final[:, env]
            means = stats.interquartile_mean(scores)
            for index in stats.ranking(scores[:, None])[:count]:
                if np.isfinite(means[index]):
                    seeds = f"{(~np.isnan(scores[index])).sum():,}/{len(plan.seeds):,} seeds"
                    if failed := np.isneginf(scores[index]).sum():
                        seeds += f", {failed:,} failed"
                    label, value = plan.label(index, name), objective.unsigned(means[index])
                    lines.append(f"{objective.curve} {value:.5g} ({seeds}) {label}".rstrip())
        return lines
