"""How many updates each vector step has, and in which of them the actor is updated."""

import fractions
import itertools
import math

from jax import Array

from ddpg_jax.backends import loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import LARGEST_DENOMINATOR

# For each update of a vector step, whether it also updates the actor and the target networks.
Updates = tuple[bool, ...]

# The most copies of the update that a cycle may need. Each is compiled separately.
_MOST_COPIES = 8
_LONGEST_CYCLE = 2**12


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


def cycle(config: Config) -> list[Updates] | None:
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
