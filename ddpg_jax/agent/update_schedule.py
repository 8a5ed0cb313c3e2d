"""How many updates each vector step has, and in which of them the actor moves."""

import fractions
import math
from typing import Any

from ddpg_jax.backends import loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import LARGEST_DENOMINATOR

# For each update of a vector step, whether the actor and the targets move in it.
Updates = tuple[bool, ...]

# Each is compiled by itself.
_MOST_COPIES = 8
_LONGEST_CYCLE = 2**12


def updates_between(config: Config, start: int, stop: int) -> int:
    """In these vector steps, if none of them is warm-up."""
    return math.floor(stop * _ratio(config)) - math.floor(start * _ratio(config))


def updates_at(config: Config, step: Counter) -> tuple[Any, Any]:
    """The number of a vector step's first update, modulo `policy_delay`, and how many it has."""
    delay, denominator = config.policy_delay, _ratio(config).denominator
    whole, rest = divmod(_ratio(config).numerator, denominator)
    if delay == denominator == 1:
        return 0, whole
    phase = step.modulo(delay * denominator)
    before, after = phase * rest // denominator, (phase + 1) * rest // denominator
    return phase * (whole % delay) + before, whole + after - before


def cycle(config: Config) -> list[Updates] | None:
    """The updates of the vector steps from 0 on, until they repeat.

    None if they are so irregular that writing them out as loops would take long to compile.
    """
    ratio, delay = _ratio(config), config.policy_delay
    length = (ratio / delay).denominator  # The fewest steps that hold whole delays.
    if length * math.ceil(ratio) > _LONGEST_CYCLE:
        return None
    steps = [
        tuple(number % delay == 0 for number in range(*_update_numbers(config, step)))
        for step in range(length)
    ]
    copies = sum(max(len(loops.runs(updates)), 1) for updates, _ in loops.runs(steps))
    return steps if copies <= _MOST_COPIES else None


def _update_numbers(config: Config, step: int) -> tuple[int, int]:
    return updates_between(config, 0, step), updates_between(config, 0, step + 1)


def _ratio(config: Config) -> fractions.Fraction:
    return fractions.Fraction(config.updates_per_step).limit_denominator(LARGEST_DENOMINATOR)
