"""Population-based training (Jaderberg et al., 2017)."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ddpg_jax.errors import InputError
from ddpg_jax.results import stats
from ddpg_jax.runs.plan import TRIAL, Copy, Plan, Trial
from ddpg_jax.runs.ranges import Range
from ddpg_jax.sweeps.engine import Engine
from ddpg_jax.sweeps.events import Listener
from ddpg_jax.sweeps.search.method import Method
from ddpg_jax.sweeps.search.pbt_engine import LockstepEngine
from ddpg_jax.sweeps.sweeper import Sweeper
from ddpg_jax.sweeps.work import Work

# Of a range, on its own scale.
_NUDGE = 0.1
_CHANCE_OF_NEW_CHOICE = 0.25


class PopulationBased(Method):
    """After each evaluation, the worst trials copy the best and perturb their hyperparameters."""

    def prepared(self, plan: Plan, stored: Plan | None) -> Plan:
        schedules = plan.schedules
        if len({(each.num_envs, each.stops, each.warmup) for each in schedules}) > 1:
            raise InputError(
                "Under population-based training all members move in step, so no axis or preset "
                "may change steps, num_envs, evals or warmup_steps."
            )
        if not any(stop > schedules[0].warmup for stop in schedules[0].stops[:-1]):
            raise InputError(
                "Population-based training copies at evaluations between the warm-up and the end, "
                "and there are none: raise evals."
            )
        return plan

    def first_work(self, sweeper: Sweeper) -> Work:
        return sweeper.work(lockstep=True)

    def run(self, sweeper: Sweeper, plan: Plan) -> bool:
        work = self.first_work(sweeper)

        def record(made: Sequence[Copy]) -> None:
            sweeper.record(plan=dataclasses.replace(work.plan, copies=tuple(made)))

        return sweeper.train(work, functools.partial(LockstepEngine, decide=copies, record=record))

    def engine(self, work: Work, listener: Listener) -> Engine:
        # The finals are ordinary sweeps.
        return LockstepEngine(work, listener, copies) if work.lockstep else Engine(work, listener)


def copies(plan: Plan, generation: int, scores: np.ndarray, current: list[Trial]) -> Iterator[Copy]:
    """In each cell of the grid, each of the worst quarter copies one of the best quarter.

    Args:
        plan: Of the search.
        generation: How many evaluations there have been.
        scores: The last of those, for each member.
        current: Each configuration's values in the ranges.
    """
    assert plan.search
    generator = np.random.default_rng([plan.search.seed, generation])
    grid, trials = stats.normalized(plan.as_grid(scores)), len(plan.space[TRIAL])
    for cell in np.arange(plan.configurations).reshape(trials, -1).T:
        ranked, quarter = cell[stats.ranking(grid[cell])].tolist(), max(trials // 4, 1)
        for target in ranked[-quarter:]:
            source = ranked[generator.integers(quarter)]
            draws = generator.random((len(current[source]), 2)).tolist()
            by_name = dict(zip(sorted(current[source]), draws, strict=True))
            values = {
                name: _perturbed(own, current[source][name], *by_name[name])
                for name, own in plan.search.ranges.items()
            }
            yield Copy(generation, source, target, values)


def _perturbed(own: Range, value: Any, chance: float, share: float) -> Any:
    if own.kind == "choice":
        return own.at(share) if chance < _CHANCE_OF_NEW_CHOICE else value
    one_step = 2 * own.share(own.values[0]) if own.kind == "integer" else 0
    nudge = max(_NUDGE, one_step)
    moved = own.share(value) + (nudge if chance < 0.5 else -nudge)
    return own.at(min(max(moved, 0), 1))
