"""The interface of a search method, which is also the method for a grid or for random trials."""

from typing import Any

from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.sweeps.engine import Engine
from ddpg_jax.sweeps.events import Listener
from ddpg_jax.sweeps.sweeper import Sweeper
from ddpg_jax.sweeps.work import Work


class Method:
    """Trains every trial to the end. The other methods override some of these steps.

    A method keeps nothing between calls of `sweep`. It works out from the stored plan and results
    what is left to do, so a search resumes wherever it was stopped.

    Attributes:
        given: The `method` as the user gave it: a name, a study or an optimiser.
    """

    def __init__(self, search: Search, given: Any = None) -> None:
        self.search, self.given = search, given

    def prepared(self, plan: Plan, stored: Plan | None) -> Plan:
        """Returns `plan` with what the method adds to it, or raises if it cannot be searched."""
        return plan

    def first_work(self, sweeper: Sweeper) -> Work:
        """What the method trains first, which a dry run describes."""
        return sweeper.work()

    def run(self, sweeper: Sweeper, plan: Plan) -> bool:
        """Trains the trials. Returns whether it finished, which a callback can prevent."""
        return sweeper.train(self.first_work(sweeper))

    def engine(self, work: Work, listener: Listener) -> Engine:
        """What trains the leader's orders in each of the other processes."""
        return Engine(work, listener)

    def outline(self, plan: Plan) -> list[str]:
        """Sentences for a dry run, on what follows the first work."""
        return []
