"""The stages of a search: the trials, the finalists and the winner. Each resumes on its own.

The best of several noisy scores is biased upwards, on fresh seeds too. So the seeds that choose the
winner are not those that estimate its return.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ddpg_jax.errors import counted
from ddpg_jax.results.runs import STAGES, Runs
from ddpg_jax.runs import growth
from ddpg_jax.runs.axes import MOST_MEMBERS
from ddpg_jax.runs.plan import TRIAL, Plan
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.sweeps.search.ask_tell import AskAndTell
from ddpg_jax.sweeps.search.halving import Halving
from ddpg_jax.sweeps.search.method import Method, distinct, extremes
from ddpg_jax.sweeps.search.pbt import PopulationBased
from ddpg_jax.sweeps.sweeper import Sweeper

_METHODS = {"grid": Method, "random": Method, "sobol": Method, "pbt": PopulationBased}
# The stages after the trials, each of which has seeds of its own.
FINALISTS, WINNER, REPLAY = 1, 2, 3


def method_for(search: Search, optimizer: object) -> Method:
    """Returns the method that `search` names. `optimizer` is `method` as the user gave it."""
    if search.asks:
        return AskAndTell(search, optimizer)
    return Halving(search) if search.halving else _METHODS[search.method](search)


def run(sweeper: Sweeper, grid: Plan, method: Method) -> Runs:
    """Runs the search, then its finals. If a callback stops a stage, the later ones wait."""
    search, stored = method.search, sweeper.stored
    plan = dataclasses.replace(grid, search=search)
    if search.ranges:
        # Checked without the folder, so that an invalid end of a range is refused, drawn or not.
        Sweeper(sweeper.options, None).set_plan(plan.with_trials(extremes(search)))
        if stored:
            stored.check_search(sweeper.folder, search)
    plan = method.prepare(sweeper, plan)
    sweeper.set_plan(plan)
    if sweeper.options.dry_run:
        print(method.first_work(sweeper).describe(), _outline(sweeper.runs.plan, method), sep="\n")
        return sweeper.runs
    return _confirm(sweeper, search) if method.run(sweeper, plan) else sweeper.runs


def _confirm(sweeper: Sweeper, search: Search) -> Runs:
    """Trains the finalists on fresh seeds, and then their winner on yet others."""
    runs = sweeper.runs
    if len(runs.shortlist) > 1:
        runs = _with_stage(sweeper, runs, FINALISTS, runs.shortlist, search.final_seeds)
    if runs.has_chosen:
        runs = _with_stage(sweeper, runs, WINNER, [runs.winner], search.confirm_seeds)
    return runs


def _with_stage(root: Sweeper, runs: Runs, number: int, chosen: list[int], seeds: int) -> Runs:
    """Trains the `chosen` configurations as a stage, which keeps what earlier calls trained."""
    name = STAGES[number - 1]
    folder: Path | None = root.folder and root.folder / name
    plan = plan_for(runs, chosen, fresh_seeds(runs.plan, number, seeds))
    with Sweeper(root.options, folder, name) as sweeper:
        if sweeper.stored:
            plan = growth.grown(sweeper.stored.plan.with_parts(runs.plan.parts()), plan)
        sweeper.set_plan(plan)
        sweeper.train(sweeper.work())
        return dataclasses.replace(runs, _stages=runs.stages | {name: sweeper.runs})


def plan_for(runs: Runs, configurations: Sequence[int], seeds: Sequence[int]) -> Plan:
    """Returns a plan that trains these configurations again, each by its schedule if it had one."""
    plan, trials = runs.plan, tuple(distinct(map(runs.plan.as_trial, configurations)))
    grid = Plan(plan.envs, plan.config, plan.presets, {TRIAL: trials}, tuple(seeds))
    return dataclasses.replace(
        grid,
        earlier_steps=plan.earlier_steps,
        overrides=plan.overrides,
        objective=plan.objective,
        earlier_cell_steps=plan.earlier_cell_steps,
    )


def fresh_seeds(plan: Plan, stage: int, count: int) -> list[int]:
    """Returns seeds that neither the plan, any count of seeds nor another stage uses."""
    used = set(plan.seeds)
    unused = (seed for seed in itertools.count(2 * stage * MOST_MEMBERS) if seed not in used)
    return list(itertools.islice(unused, count))


def _outline(plan: Plan, method: Method) -> str:
    search, lines = method.search, method.outline(plan)
    if search.finalists > 1:
        seeds = counted(search.final_seeds, "fresh seed")
        lines.append(f"Then {search.finalists} finalists get {seeds}.")
    if search.finalists:
        lines.append(f"The winner is scored on {counted(search.confirm_seeds, 'further seed')}.")
    by_env = [[leg.last_step for leg in plan.legs(0, env)] for env in plan.envs]
    ends = np.sum(by_env, 0)[-1 - len(plan.rungs) :]
    per_leg = np.array([plan.configurations, *(kept for _, kept in plan.rungs)]) * len(plan.seeds)
    fresh = search.fresh_runs(min(search.finalists, plan.configurations))
    steps = int(per_leg @ np.diff(ends, prepend=0) + fresh * ends[-1])
    return " ".join([*lines, f"From start to end, the search takes about {steps:,} steps."])
