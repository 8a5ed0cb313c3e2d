"""The stages of a search in turn. Each works out from what is stored where it has got to."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ddpg_jax.errors import counted
from ddpg_jax.results.runs import STAGES, Runs
from ddpg_jax.runs import growth
from ddpg_jax.runs.plan import TRIAL, Plan
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.sweeps.search import finals, random_trials
from ddpg_jax.sweeps.search.ask_tell import AskAndTell
from ddpg_jax.sweeps.search.halving import Halving
from ddpg_jax.sweeps.search.method import Method
from ddpg_jax.sweeps.search.pbt import PopulationBased
from ddpg_jax.sweeps.sweeper import Sweeper


def method_for(search: Search, given: Any) -> Method:
    """The method that a `search` names. `given` is its `method` as the user gave it."""
    if search.asks:
        return AskAndTell(search, given)
    if search.method == "pbt":
        return PopulationBased(search)
    return Halving(search) if search.halving else Method(search)


def run(sweeper: Sweeper, grid: Plan, method: Method) -> Runs:
    """Runs the search, then its finals. If a callback stops a stage, the later ones wait."""
    search, stored = method.search, sweeper.stored
    plan = dataclasses.replace(grid, search=search)
    if search.ranges:
        # Tried apart from the folder, so that an end that cannot work is refused whatever is drawn.
        Sweeper(sweeper.options, None).aim(plan.with_trials(random_trials.extremes(search)))
        if stored:
            stored.check_search(sweeper.folder, search)
        begun = stored.plan.space.get(TRIAL, ()) if stored else ()
        trials = random_trials.distinct([*begun, *random_trials.drawn(search)])[: search.trials]
        plan = plan.with_trials(trials)
    plan = method.prepared(plan, stored.plan if stored else None)
    sweeper.aim(plan)
    if sweeper.options.dry_run:
        print(method.first_work(sweeper).describe(), _outline(sweeper.runs.plan, method), sep="\n")
        return sweeper.runs
    return _confirmed(sweeper, search) if method.run(sweeper, plan) else sweeper.runs


def _confirmed(sweeper: Sweeper, search: Search) -> Runs:
    runs = sweeper.runs
    if len(runs.shortlist) > 1:
        runs = _with_stage(sweeper, runs, 1, runs.shortlist, search.final_seeds)
    return (
        _with_stage(sweeper, runs, 2, [runs.winner], search.confirm_seeds)
        if runs.has_chosen
        else runs
    )


def _with_stage(root: Sweeper, runs: Runs, number: int, chosen: list[int], seeds: int) -> Runs:
    """What an earlier call trained in this stage stays in it."""
    name = STAGES[number - 1]
    folder: Path | None = root.folder and root.folder / name
    plan = finals.plan_for(runs, chosen, finals.fresh_seeds(runs.plan, number, seeds))
    with Sweeper(root.options, folder, name) as sweeper:
        if sweeper.stored:
            plan = growth.grown(sweeper.stored.plan.with_parts(plan.parts()), plan)
        sweeper.aim(plan)
        sweeper.train(sweeper.work())
        return dataclasses.replace(runs, _stages=runs.stages | {name: sweeper.runs})


def _outline(plan: Plan, method: Method) -> str:
    search, lines = method.search, method.outline(plan)
    if search.finalists > 1:
        lines.append(
            f"Then {search.finalists} finalists get {counted(search.final_seeds, 'fresh seed')}."
        )
    if search.finalists:
        lines.append(f"The winner is scored on {counted(search.confirm_seeds, 'further seed')}.")
    ends = [leg.last_step for leg in plan.legs(plan.configuration(0))][-1 - len(plan.rungs) :]
    going = np.array([plan.configurations, *(kept for _, kept in plan.rungs)]) * len(plan.seeds)
    fresh = search.fresh_runs(min(search.finalists, plan.configurations))
    steps = len(plan.envs) * int(going @ np.diff(ends, prepend=0) + fresh * ends[-1])
    return " ".join([*lines, f"From start to end, the search takes about {steps:,} steps."])
