"""The stages of a search in turn. Each works out from what is stored where it has got to."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ddpg_jax.config.settings import identity
from ddpg_jax.errors import counted
from ddpg_jax.results import stats
from ddpg_jax.results.runs import STAGES, Runs
from ddpg_jax.runs import growth
from ddpg_jax.runs.plan import TRIAL, Plan, Trial
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.sweeps.search import ask_tell, finals, halving, pbt, random_trials
from ddpg_jax.sweeps.sweeper import Sweeper


def run(sweeper: Sweeper, grid: Plan, search: Search, method: Any) -> Runs:
    """`method` is as the user gave it. If a callback stops a stage, the later ones wait."""
    optimizer = ask_tell.optimizer_for(search, method) if search.asks else None
    stored = list(sweeper.stored.plan.space.get(TRIAL, ())) if sweeper.stored else []
    plan = dataclasses.replace(grid, search=search)
    if search.ranges:
        # Tried apart from the folder, so that an end that cannot work is refused whatever is drawn.
        Sweeper(sweeper.options, None).aim(plan.with_trials(random_trials.extremes(search)))
        if sweeper.stored:
            sweeper.stored.check_search(sweeper.folder, search)
        trials = random_trials.distinct([*stored, *random_trials.drawn(search)])[: search.trials]
        plan = plan.with_trials(trials)
    if search.halving:
        kept = sweeper.stored.plan.rungs if sweeper.stored else ()
        plan = dataclasses.replace(plan, rungs=kept or halving.rungs(plan))
    if search.method == "pbt":
        pbt.check(plan)
    sweeper.aim(plan)
    if sweeper.options.dry_run:
        work = sweeper.work(sweeper.runs.rung[0])
        print(work.describe(), _outline(sweeper.runs.plan, search), sep="\n")
        return sweeper.runs

    if optimizer:
        is_done = _ask_and_tell(sweeper, plan, search, optimizer, stored)
    elif search.halving:
        is_done = _halve(sweeper)
    else:
        is_done = sweeper.train(sweeper.work())
    return _confirmed(sweeper, search) if is_done else sweeper.runs


def _halve(sweeper: Sweeper) -> bool:
    while True:
        leg, alive = sweeper.runs.rung
        going_on = alive[sweeper.runs.plan.places[0]]
        sweeper.drop_states(~going_on)
        if not sweeper.train(sweeper.work(leg, going_on)):
            return False
        if leg == sweeper.runs.plan.last_leg:
            sweeper.drop_states(~(going_on & sweeper.options.keep_state))
            return True


def _ask_and_tell(
    sweeper: Sweeper, plan: Plan, search: Search, optimizer: ask_tell.Optimizer, trials: list[Trial]
) -> bool:
    """A trial that is asked for again is told its score again, and is not trained twice."""
    assert search.batch
    asked = list(sweeper.stored.plan.asked) if sweeper.stored else []
    told = 0
    while told < search.trials:
        if told == len(asked):
            new = ask_tell.asked(search, optimizer, min(search.batch, search.trials - told))
            trials = random_trials.distinct([*trials, *new])
            places = {identity(trial): place for place, trial in enumerate(trials)}
            asked += [places[identity(trial)] for trial in new]
        sweeper.aim(dataclasses.replace(plan.with_trials(trials), asked=tuple(asked)))
        if not sweeper.train(sweeper.work()):
            return False
        scores, batch = _trial_scores(sweeper.runs, max(asked[: search.batch]) + 1), asked[told:]
        optimizer.tell([dict(trials[place]) for place in batch], scores[batch].tolist())
        told = len(asked)
    return True


def _trial_scores(runs: Runs, first: int) -> np.ndarray:
    """Each trial's best over the grid, on a scale that the `first` trials fix for good."""
    scores, trials = runs.scores, len(runs.plan.space[TRIAL])
    early = scores[: first * len(scores) // trials]
    ends = (
        [stats.usual_range(each) for each in early.swapaxes(0, 1)] if scores.shape[1] > 1 else None
    )
    return stats.merit(stats.normalized(scores, ends)).reshape(trials, -1).max(1)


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


def _outline(plan: Plan, search: Search) -> str:
    lines = [f"After evaluation {end}, the best {kept:,} go on." for end, kept in plan.rungs]
    if search.asks:
        lines.append(
            f"The optimiser will propose other trials than these, {search.batch} at a time."
        )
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
