"""Population-based training (Jaderberg et al., 2017)."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from ddpg_jax.errors import InputError
from ddpg_jax.results import stats
from ddpg_jax.runs.axes import Setting
from ddpg_jax.runs.plan import TRIAL, Copy, Plan, Trial
from ddpg_jax.runs.ranges import Range
from ddpg_jax.sweeps.engine import Engine
from ddpg_jax.sweeps.events import Listener
from ddpg_jax.sweeps.search.method import Method
from ddpg_jax.sweeps.search.pbt_engine import LockstepEngine
from ddpg_jax.sweeps.sweeper import Sweeper
from ddpg_jax.sweeps.work import Work

# A perturbation moves a value by this fraction of its range, on that range's scale.
_PERTURBATION = 0.1
_RESAMPLE_PROBABILITY = 0.25


class PopulationBased(Method):
    """After each evaluation, the worst trials copy the best and perturb their hyperparameters."""

    def prepare(self, sweeper: Sweeper, plan: Plan) -> Plan:
        plan = super().prepare(sweeper, plan)
        schedules = plan.schedules
        if len({(x.num_envs, x.stops, x.warmup) for x in schedules}) > 1:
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

        return sweeper.train(work, functools.partial(LockstepEngine, decide=exploit, record=record))

    def engine(self, work: Work, listener: Listener) -> Engine:
        # The finals are ordinary sweeps.
        return LockstepEngine(work, listener, exploit) if work.lockstep else Engine(work, listener)


def exploit(
    plan: Plan, generation: int, scores: Float[np.ndarray, " members"], current: list[Trial]
) -> Iterator[Copy]:
    """Truncation selection: each trial in the worst quarter copies one in the best quarter.

    Trials compete only within a cell of the grid. The copied hyperparameters are then perturbed.

    Args:
        plan: The search's plan.
        generation: How many evaluations there have been.
        scores: Each member's score at the last of those.
        current: Each configuration's current hyperparameters.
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
                name: _explore(range_, current[source][name], *by_name[name])
                for name, range_ in plan.search.ranges.items()
            }
            yield Copy(generation, source, target, values)


def _explore(range_: Range, value: Setting, coin: float, unit: float) -> Setting:
    """Perturbs one hyperparameter, given two uniform random numbers."""
    if range_.kind == "choice":
        return range_.from_unit(unit) if coin < _RESAMPLE_PROBABILITY else value
    one_step = 2 * range_.to_unit(range_.values[0]) if range_.kind == "integer" else 0
    step = max(_PERTURBATION, one_step)
    moved = range_.to_unit(value) + (step if coin < 0.5 else -step)
    return range_.from_unit(min(max(moved, 0), 1))
