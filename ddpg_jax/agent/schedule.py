"""Where a run stands, and where it stops to evaluate.

All of it is Python's integers, worked out before the program runs. So no count can overflow, and
every member of a population shares one clock whatever `vmap` does to their states.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from ddpg_jax.backends.counter import Counter
from ddpg_jax.buffers.replay import Cursor
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError

_DEFAULT_WARMUP = 1000
LONGEST_SPAN = 2**30


class Span(NamedTuple):
    """`length` vector steps from `start` on. The next `warmup` steps are warm-up."""

    start: Counter
    cursor: Cursor
    length: Any
    warmup: Any

    @classmethod
    def of(cls, row: Any) -> "Span":
        row_number, filled, length, warmup = row[2:6].astype(np.int32)
        return cls(Counter(row[0], row[1]), Cursor(row_number, filled), length, warmup)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A run from `first` on, with evaluations at `stops`, in vector steps since it began."""

    num_envs: int
    first: int
    stops: tuple[int, ...]
    warmup: int
    capacity: int
    first_cursor: Cursor

    @classmethod
    def of(cls, config: Config, steps_done: int = 0) -> Self:
        num_envs = config.num_envs
        first, last = steps_done // num_envs, -(-config.steps // num_envs)
        if last <= first:
            raise InputError(
                f"steps counts from the start of the run, and this one has already taken "
                f"{steps_done}; got steps={config.steps}."
            )
        if last - first > config.evals * LONGEST_SPAN:
            raise InputError(
                f"Evaluations must be at most {LONGEST_SPAN:,} vector steps apart; "
                f"got steps={config.steps} and evals={config.evals}."
            )
        warmup = config.warmup_steps
        if warmup is None:
            warmup = min(_DEFAULT_WARMUP, config.steps // 2)
        capacity = cls.capacity_for(config, last)
        evals = min(config.evals, last - first)
        stops = tuple(first - (first - last) * i // evals for i in range(1, evals + 1))
        return cls(num_envs, first, stops, warmup // num_envs, capacity, Cursor())

    def lengthened(self, config: Config) -> Self:
        """With a further leg, up to `config.steps`."""
        leg = self.of(config, self.last_step)
        return dataclasses.replace(self, stops=self.stops + leg.stops, capacity=leg.capacity)

    @staticmethod
    def capacity_for(config: Config, steps: int) -> int:
        """The rows of replay that so many vector steps can fill."""
        return min(-(-config.buffer_size // config.num_envs), steps) * config.num_envs

    @property
    def last(self) -> int:
        return self.stops[-1]

    @property
    def last_step(self) -> int:
        """In environment steps."""
        return self.last * self.num_envs

    @property
    def eval_steps(self) -> tuple[int, ...]:
        """The stops, in environment steps."""
        return tuple(stop * self.num_envs for stop in self.stops)

    def cursor(self, step: int) -> Cursor:
        return self.first_cursor.moved((step - self.first) * self.num_envs, self.capacity)

    def row(self, start: int, stop: int) -> tuple[int, ...]:
        """A span as uint32 numbers, since one array is quickest to send."""
        warmup = min(max(self.warmup - start, 0), LONGEST_SPAN)
        return *divmod(start, 2**32), *self.cursor(start), stop - start, warmup

    def span(self, start: int, stop: int) -> Span:
        return Span.of(np.array(self.row(start, stop), np.uint32))
