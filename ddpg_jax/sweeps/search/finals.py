"""The plans that follow a search: its finalists on fresh seeds, then their winner on yet others.

The best of several noisy scores is biased upwards, on fresh seeds too. So the seeds that choose the
winner are not those that estimate its return.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from ddpg_jax.results.runs import Runs
from ddpg_jax.runs.axes import MOST_MEMBERS
from ddpg_jax.runs.plan import TRIAL, Plan
from ddpg_jax.sweeps.search.random_trials import distinct


def plan_for(runs: Runs, configurations: Sequence[int], seeds: Sequence[int]) -> Plan:
    """Returns a plan that trains these configurations again, each by its schedule if it had one."""
    plan, trials = runs.plan, tuple(distinct(map(runs.plan.as_trial, configurations)))
    grid = Plan(plan.envs, plan.config, plan.presets, {TRIAL: trials}, tuple(seeds))
    return dataclasses.replace(grid, earlier_steps=plan.earlier_steps)


def fresh_seeds(plan: Plan, stage: int, count: int) -> list[int]:
    """Returns seeds that neither the plan, any count of seeds nor another stage uses."""
    used = set(plan.seeds)
    unused = (seed for seed in itertools.count(2 * stage * MOST_MEMBERS) if seed not in used)
    return list(itertools.islice(unused, count))
