"""A run's schedule: its warm-up, the steps at which it evaluates, and the updates in each step.

Its steps are Python's integers, worked out before the program runs. So no count can overflow, and
every member of a population shares one clock whatever `vmap` does to their states.
"""

import dataclasses
import fractions
import itertools
import math
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Int, UInt32

from ddpg_jax.backends import loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.buffers.replay import Cursor
from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import LARGEST_DENOMINATOR
from ddpg_jax.errors import InputError

_DEFAULT_WARMUP = 1000
LONGEST_SPAN = 2**30

# For each update of a vector step, whether it also updates the actor and the target networks.
type Updates = tuple[bool, ...]

# The most copies of the update that a cycle may need. Each is compiled separately.
_MOST_COPIES = 8
_LONGEST_CYCLE = 2**12


class Span(NamedTuple):
    """A stretch of vector steps, in arrays that a compiled program takes.

    Attributes:
        start: The number of its first vector step.
        cursor: The replay buffer's write position at `start`.
        length: How many vector steps it has.
        warmup: How many steps of warm-up are left at `start`, which may be more than `length`.
    """

    start: Counter
    cursor: Cursor
    length: Int[Any, ""]
    warmup: Int[Any, ""]

    @classmethod
    def of(cls, row: UInt32[Any, " words"]) -> "Span":
        """Unpacks the numbers of `Schedule.row`."""
        row_number, filled, length, warmup = row[2:6].astype(np.int32)
        return cls(Counter(row[0], row[1]), Cursor(row_number, filled), length, warmup)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The schedule of a run, or of its continuation. Steps count from the start of the run.

    Attributes:
        num_envs: The environment steps in one vector step.
        first: The vector step at which training starts or continues.
        stops: The vector steps at which it evaluates: 0 in a new run, then each of `ends`.
        warmup: The vector step at which warm-up ends.
        capacity: The rows of the replay buffer.
        first_cursor: The replay buffer's write position at `first`.
    """

    num_envs: int
    first: int
    stops: tuple[int, ...]
    warmup: int
    capacity: int
    first_cursor: Cursor

    @classmethod
    def of(cls, config: Config, steps_done: int = 0, allow_finished: bool = False) -> Self:
        """Spaces `config.evals` evaluations evenly from `steps_done` to `config.steps`.

        A new run has one more, at step 0. With `allow_finished`, a run that was stopped after its
        last step gets its final evaluation.
        """
        num_envs = config.vector_size
        first, last = steps_done // num_envs, -(-config.steps // num_envs)
        if last < first or (last == first and not allow_finished):
            raise InputError(
                f"steps counts from the start of the run, and this one has already taken "
                f"{steps_done}; got steps={config.steps}."
            )
        if last - first > config.evals * LONGEST_SPAN:
            raise InputError(
                f"Evaluations must be at most {LONGEST_SPAN:,} vector steps apart; "
                f"got steps={config.steps} and evals={config.evals}."
            )
        warmup = 0 if config.is_offline else config.warmup_steps
        if warmup is None:
            warmup = min(_DEFAULT_WARMUP, config.steps // 2)
        capacity = cls.capacity_for(config, last)
        evals = min(config.evals, max(last - first, 1))
        ends = tuple(first - (first - last) * i // evals for i in range(1, evals + 1))
        stops = ends if first else (0, *ends)
        return cls(num_envs, first, stops, warmup // num_envs, capacity, Cursor())

    def lengthened(self, config: Config) -> Self:
        """Returns the schedule with a further leg of a sweep, up to `config.steps`."""
        leg = self.of(config, self.last_step)
        return dataclasses.replace(self, stops=self.stops + leg.stops, capacity=leg.capacity)

    def shortened(self, intervals: int) -> Self:
        """Returns the schedule up to the end of so many intervals."""
        last = self.ends[intervals - 1]
        return dataclasses.replace(self, stops=tuple(x for x in self.stops if x <= last))

    @staticmethod
    def capacity_for(config: Config, steps: int) -> int:
        """Returns how many rows of the replay buffer `steps` vector steps can fill."""
        if config.is_offline:
            return 1
        return min(-(-config.buffer_size // config.num_envs), steps) * config.num_envs

    @property
    def ends(self) -> tuple[int, ...]:
        """The end of each interval of training, which is every stop but one at step 0."""
        return self.stops if self.stops[0] else self.stops[1:]

    @property
    def last(self) -> int:
        """The end of the run, in vector steps."""
        return self.stops[-1]

    @property
    def last_step(self) -> int:
        """The end of the run, in environment steps."""
        return self.last * self.num_envs

    @property
    def eval_steps(self) -> tuple[int, ...]:
        """The stops, in environment steps."""
        return tuple(stop * self.num_envs for stop in self.stops)

    def cursor(self, step: int) -> Cursor:
        """Returns the replay buffer's write position at a vector step."""
        return self.first_cursor.advance((step - self.first) * self.num_envs, self.capacity)

    def row(self, start: int, stop: int) -> tuple[int, ...]:
        """Packs a span into uint32 numbers, since one array is quickest to send to a device."""
        warmup = min(max(self.warmup - start, 0), LONGEST_SPAN)
        return *divmod(start, 2**32), *self.cursor(start), stop - start, warmup

    def span(self, start: int, stop: int) -> Span:
        """Returns the span of the vector steps from `start` up to `stop`."""
        return Span.of(np.array(self.row(start, stop), np.uint32))


def updates_between(config: Config, start: int, stop: int) -> int:
    """Counts the updates in the vector steps from `start` up to `stop`, ignoring warm-up."""
    return math.floor(stop * _ratio(config)) - math.floor(start * _ratio(config))


def updates_at(config: Config, step: Counter) -> tuple[int | Array, int | Array]:
    """Returns the number of a step's first update, modulo `policy_delay`, and how many it has."""
    delay, denominator = config.policy_delay, _ratio(config).denominator
    whole, rest = divmod(_ratio(config).numerator, denominator)
    if delay == denominator == 1:
        return 0, whole
    phase = step.modulo(delay * denominator)
    before, after = phase * rest // denominator, (phase + 1) * rest // denominator
    return phase * (whole % delay) + before, whole + after - before


def first_update_number(config: Config, step: Counter) -> Int[Array, ""]:
    """Counts the updates before a vector step, ignoring warm-up, modulo 2**31."""
    numerator, denominator = (np.uint32(x % 2**32) for x in _ratio(config).as_integer_ratio())
    whole, rest = step.low // denominator, step.low % denominator
    return ((whole * numerator + rest * numerator // denominator) % np.uint32(2**31)).astype(
        np.int32
    )


def update_cycle(config: Config) -> list[Updates] | None:
    """Returns the updates of each vector step from 0 on, until the pattern repeats.

    It returns None if they are so irregular that they would take long to compile as loops.
    """
    ratio, delay = _ratio(config), config.policy_delay
    length = (ratio / delay).denominator  # The fewest steps that hold whole delays.
    if length * math.ceil(ratio) > _LONGEST_CYCLE:
        return None
    firsts = [updates_between(config, 0, step) for step in range(length + 1)]
    steps = [tuple(i % delay == 0 for i in range(*ends)) for ends in itertools.pairwise(firsts)]
    copies = sum(max(len(loops.runs(updates)), 1) for updates, _ in loops.runs(steps))
    return steps if copies <= _MOST_COPIES else None


def _ratio(config: Config) -> fractions.Fraction:
    return fractions.Fraction(config.updates_per_step).limit_denominator(LARGEST_DENOMINATOR)
