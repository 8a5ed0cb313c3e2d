"""Successive halving (Jamieson and Talwalkar 2016): where its rungs are."""

import bisect

from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.errors import InputError
from ddpg_jax.runs.plan import Plan


def rungs(plan: Plan) -> list[tuple[int, int]]:
    """For each, the evaluations made by then and the configurations that go on from it.

    Each rung has learned for `1 / halving` as long as the next, as nearly as evaluations allow.
    """
    assert plan.search
    assert plan.search.halving
    rate, fewest = plan.search.halving, max(plan.search.finalists, 1)
    schedules = plan.schedules
    if len({len(schedule.stops) for schedule in schedules}) > 1:
        raise InputError("Under halving, every configuration needs the same number of evals.")
    if plan.configurations <= fewest:
        raise InputError(f"halving needs more than the {fewest} configurations that it would keep.")

    def evaluations(schedule: Schedule, share: float) -> int:
        reach = schedule.warmup + share * (schedule.last - schedule.warmup)
        return 1 + bisect.bisect_left(schedule.stops, reach)

    counts, depth = set(), 1
    while depth == 1 or plan.configurations // rate**depth >= fewest:
        counts.add(max(evaluations(schedule, rate**-depth) for schedule in schedules))
        depth += 1
    if not (ends := sorted(counts - {len(schedules[0].stops)})):
        raise InputError("halving drops trials at evaluations before the last: raise evals.")
    return [(end, max(plan.configurations // rate**i, fewest)) for i, end in enumerate(ends, 1)]
