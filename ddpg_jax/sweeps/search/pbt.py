"""Population-based training's decisions (Jaderberg et al. 2017), as a function of the scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ddpg_jax.errors import InputError
from ddpg_jax.results import stats
from ddpg_jax.runs.plan import TRIAL, Copy, Plan, Trial
from ddpg_jax.runs.ranges import Range

# Of a range, on its own scale.
_NUDGE = 0.1
_CHANCE_OF_NEW_CHOICE = 0.25


def check(plan: Plan) -> None:
    schedules = plan.schedules
    if len({(each.num_envs, each.stops, each.warmup) for each in schedules}) > 1:
        raise InputError(
            "Under population-based training all members move in step, so no axis or preset may "
            "change steps, num_envs, evals or warmup_steps."
        )
    if not any(stop > schedules[0].warmup for stop in schedules[0].stops[:-1]):
        raise InputError(
            "Population-based training copies at evaluations between the warm-up and the end, "
            "and there are none: raise evals."
        )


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
