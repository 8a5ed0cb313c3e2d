"""Successive halving (Jamieson and Talwalkar, 2016)."""

import bisect
import dataclasses

from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.errors import InputError
from ddpg_jax.runs.plan import Plan
from ddpg_jax.sweeps.search.method import Method
from ddpg_jax.sweeps.sweeper import Sweeper
from ddpg_jax.sweeps.work import Work


class Halving(Method):
    """Trains all trials up to a rung, then only the best of them up to the next, and so on."""

    def prepare(self, sweeper: Sweeper, plan: Plan) -> Plan:
        plan, stored = super().prepare(sweeper, plan), sweeper.stored
        return dataclasses.replace(plan, rungs=(stored and stored.plan.rungs) or rungs(plan))

    def first_work(self, sweeper: Sweeper) -> Work:
        return sweeper.work(sweeper.runs.rung[0])

    def run(self, sweeper: Sweeper, plan: Plan) -> bool:
        while True:
            leg, alive = sweeper.runs.rung
            survivors = alive[sweeper.runs.plan.config_index]
            sweeper.drop_states(~survivors)
            if not sweeper.train(sweeper.work(leg, survivors)):
                return False
            if leg == sweeper.runs.plan.last_leg:
                sweeper.drop_states(~(survivors & sweeper.options.keep_state))
                return True

    def outline(self, plan: Plan) -> list[str]:
        return [f"After evaluation {end}, the best {kept:,} go on." for end, kept in plan.rungs]


def rungs(plan: Plan) -> list[tuple[int, int]]:
    """Returns, for each rung, the evaluations made by then and how many configurations continue.

    Each rung has learned for `1 / halving` as long as the next, as nearly as evaluations allow.
    """
    assert plan.search
    assert plan.search.halving
    rate, fewest = plan.search.halving, max(plan.search.finalists, 1)
    schedules = plan.schedules
    if len({len(schedule.ends) for schedule in schedules}) > 1:
        raise InputError("Under halving, every configuration needs the same number of evals.")
    for env in plan.envs:
        if len({plan.steps_by_leg(variant, env)[-1] for variant in plan.overrides}) > 1:
            raise InputError(
                f"halving compares variants after equal training, but their steps differ on {env}."
            )
    if plan.configurations <= fewest:
        raise InputError(f"halving needs more than the {fewest} configurations that it would keep.")

    def evaluations(schedule: Schedule, fraction: float) -> int:
        reach = schedule.warmup + fraction * (schedule.last - schedule.warmup)
        return 1 + bisect.bisect_left(schedule.ends, reach)

    counts, depth = set(), 1
    while depth == 1 or plan.configurations // rate**depth >= fewest:
        counts.add(max(evaluations(schedule, rate**-depth) for schedule in schedules))
        depth += 1
    if not (ends := sorted(counts - {len(schedules[0].ends)})):
        raise InputError("halving drops trials at evaluations before the last: raise evals.")
    return [(end, max(plan.configurations // rate**i, fewest)) for i, end in enumerate(ends, 1)]
