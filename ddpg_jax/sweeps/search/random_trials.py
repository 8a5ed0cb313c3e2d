"""Trials that are all drawn before any is trained."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from ddpg_jax.config.settings import identity
from ddpg_jax.runs.plan import Trial
from ddpg_jax.runs.search_spec import Search

# With only integers and choices, a space may have fewer points than there are to be trials.
_DRAWS_PER_TRIAL = 32


def drawn(search: Search) -> list[Trial]:
    """Distinct trials. A search of more begins with the same ones."""
    from scipy.stats import qmc  # Slow to import.

    names = sorted(search.ranges)  # So that reordering a file changes nothing.
    generator, trials = np.random.default_rng(search.seed), dict[Any, Trial]()
    sobol = qmc.Sobol(len(names), seed=search.seed)
    for _ in range(_DRAWS_PER_TRIAL):
        with warnings.catch_warnings(action="ignore"):  # Of counts that are no power of two.
            shape = search.trials, len(names)
            shares = (
                generator.random(shape) if search.method == "random" else sobol.random(shape[0])
            )
        for row in shares.tolist():
            by_name = dict(zip(names, row, strict=True))
            trial = {name: own.at(by_name[name]) for name, own in search.ranges.items()}
            trials.setdefault(identity(trial), trial)
            if len(trials) == search.trials:
                return list(trials.values())
    return list(trials.values())


def extremes(search: Search) -> list[Trial]:
    """Enough trials to try every end and every choice of the ranges."""
    count = max(len(own.values) for own in search.ranges.values())
    return distinct(
        {name: own.values[i % len(own.values)] for name, own in search.ranges.items()}
        for i in range(count)
    )


def distinct(trials: Iterable[Trial]) -> list[Trial]:
    return list({identity(trial): trial for trial in trials}.values())
