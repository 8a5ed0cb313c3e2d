"""The plans that follow a search: its finalists on fresh seeds, then their winner on yet others.

The best of several scores is too high, on fresh seeds too. So the seeds that choose the winner are
not those that say what it is worth.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from ddpg_jax.results.runs import Runs
from ddpg_jax.runs.axes import MOST_MEMBERS
from ddpg_jax.runs.plan import TRIAL, Plan
from ddpg_jax.sweeps.search.random_trials import distinct


def plan_for(runs: Runs, configurations: Sequence[int], seeds: Sequence[int]) -> Plan:
    """These configurations of a search, each by the schedule that it followed if it had one."""
    plan, trials = runs.plan, tuple(distinct(map(runs.plan.as_trial, configurations)))
    space: dict[str, Any] = {TRIAL: trials}
    return dataclasses.replace(
        plan,
        space=space,
        seeds=tuple(seeds),
        earlier_shapes=(),
        search=None,
        rungs=(),
        copies=(),
        asked=(),
    )


def fresh_seeds(plan: Plan, stage: int, count: int) -> list[int]:
    """Beyond any count of seeds, and apart from those of the other stage."""
    used = set(plan.seeds)
    unused = (seed for seed in itertools.count(2 * stage * MOST_MEMBERS) if seed not in used)
    return list(itertools.islice(unused, count))
