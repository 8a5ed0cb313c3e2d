"""The interface of a search method, which is also the method for a grid or for random trials."""

from ddpg_jax.runs.plan import TRIAL, Plan, Trial
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.sweeps.search.random_trials import distinct, draw
from ddpg_jax.sweeps.sweeper import Sweeper
from ddpg_jax.sweeps.work import Work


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
