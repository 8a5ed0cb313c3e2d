"""The base class of the search methods. As it stands, it runs grid, random and Sobol search."""

import warnings
from collections.abc import Hashable, Iterable

import numpy as np

from ddpg_jax.config.settings import identity
from ddpg_jax.runs.plan import TRIAL, Plan, Trial
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.sweeps.sweeper import Sweeper
from ddpg_jax.sweeps.work import Work

# With only integers and choices, a space may have fewer points than there are to be trials.
_DRAWS_PER_TRIAL = 32


class Method:
    """Draws every trial at the start and trains it to the end. Other methods override some steps.

    A method keeps nothing between calls of `sweep`. It works out from the stored plan and results
    what is left to do, so a search resumes wherever it was stopped.
    """

    def __init__(self, search: Search) -> None:
        self.search = search

    def prepare(self, sweeper: Sweeper, plan: Plan) -> Plan:
        """Returns `plan` with the method's trials, or raises if it cannot be searched."""
        if not self.search.ranges:
            return plan
        trials = distinct([*stored_trials(sweeper), *draw(self.search)])
        return plan.with_trials(trials[: self.search.trials])

    def first_work(self, sweeper: Sweeper) -> Work:
        """Returns what the method trains first, which a dry run describes."""
        return sweeper.work()

    def run(self, sweeper: Sweeper, plan: Plan) -> bool:
        """Trains the trials. Returns whether it finished, which a callback can prevent."""
        return sweeper.train(self.first_work(sweeper))

    def outline(self, plan: Plan) -> list[str]:
        """Returns sentences for a dry run, on what follows the first work."""
        return []


def stored_trials(sweeper: Sweeper) -> list[Trial]:
    """Returns the trials that the search has begun so far."""
    return list(sweeper.stored.plan.space.get(TRIAL, ())) if sweeper.stored else []


def draw(search: Search) -> list[Trial]:
    """Draws the search's trials, all distinct. A larger search begins with the same ones."""
    from scipy.stats import qmc  # Slow to import.

    names = sorted(search.ranges)  # So that reordering a file changes nothing.
    generator, trials = np.random.default_rng(search.seed), dict[Hashable, Trial]()
    sobol = qmc.Sobol(len(names), seed=search.seed)
    for _ in range(_DRAWS_PER_TRIAL):
        with warnings.catch_warnings(action="ignore"):  # Sobol warns unless given a power of two.
            shape = search.trials, len(names)
            units = generator.random(shape) if search.method == "random" else sobol.random(shape[0])
        for row in units.tolist():
            by_name = dict(zip(names, row, strict=True))
            trial = {name: x.from_unit(by_name[name]) for name, x in search.ranges.items()}
            trials.setdefault(identity(trial), trial)
            if len(trials) == search.trials:
                return list(trials.values())
    return list(trials.values())


def extremes(search: Search) -> list[Trial]:
    """Returns enough trials to try every end and every choice of the ranges."""
    ends = {name: range_.values for name, range_ in search.ranges.items()}
    count = max(map(len, ends.values()))
    return distinct({name: x[i % len(x)] for name, x in ends.items()} for i in range(count))


def distinct(trials: Iterable[Trial]) -> list[Trial]:
    """Removes repeated trials, and keeps their order."""
    return list({identity(trial): trial for trial in trials}.values())
