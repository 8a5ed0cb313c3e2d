"""Optimisers that propose trials from the scores so far: Optuna's, or any other."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from ddpg_jax.config.settings import identity, shown
from ddpg_jax.errors import InputError, require_extra
from ddpg_jax.results import stats
from ddpg_jax.results.runs import Runs
from ddpg_jax.runs.axes import Setting, check_size
from ddpg_jax.runs.plan import TRIAL, Plan, Trial
from ddpg_jax.runs.search_spec import Range, Search
from ddpg_jax.sweeps.search.method import Method, distinct, extremes, stored_trials
from ddpg_jax.sweeps.sweeper import Sweeper


class Optimizer(Protocol):
    """What a search's `method` must have, unless it is a name or an Optuna study."""

    def ask(self, count: int) -> Sequence[Trial]:
        """Proposes `count` trials, each a dict with a value for every range."""

    def tell(self, trials: Sequence[Trial], scores: Sequence[float]) -> None:
        """Takes the trials' scores. Higher is better, and minus infinity is a failure."""


class AskAndTell(Method):
    """Asks an optimiser for a batch of trials, trains them, and tells it their scores."""

    def __init__(self, search: Search, optimizer: Any) -> None:
        super().__init__(search)
        self._optimizer: Optimizer = optimizer
        if search.method == "optuna":
            require_extra("optuna", "The method optuna", "optuna")
            self._optimizer = _Study(search, None)
        elif hasattr(optimizer, "add_trial"):
            self._optimizer = _Study(search, optimizer)

    def prepare(self, sweeper: Sweeper, plan: Plan) -> Plan:
        """Fills in stand-ins for the trials, to check the plan before the optimiser is asked."""
        if sweeper.options.dry_run:  # It describes the work of as many trials as there will be.
            return super().prepare(sweeper, plan)
        check_size(plan.envs, plan.space | {TRIAL: range(self.search.trials)}, plan.seeds)
        return plan.with_trials(stored_trials(sweeper) or extremes(self.search))

    def run(self, sweeper: Sweeper, plan: Plan) -> bool:
        """A trial that is asked for again is told its score again, and is not trained twice."""
        search, stored, told = self.search, sweeper.stored, 0
        assert search.batch
        trials = stored_trials(sweeper)
        asked = list(stored.plan.asked) if stored else []
        while told < search.trials:
            if told == len(asked):
                new = self._ask(min(search.batch, search.trials - told))
                trials = distinct([*trials, *new])
                indices = {identity(trial): i for i, trial in enumerate(trials)}
                asked += [indices[identity(trial)] for trial in new]
            sweeper.set_plan(dataclasses.replace(plan.with_trials(trials), asked=tuple(asked)))
            if not sweeper.train(sweeper.work()):
                return False
            scores, batch = trial_scores(sweeper.runs, max(asked[: search.batch]) + 1), asked[told:]
            self._optimizer.tell([dict(trials[i]) for i in batch], scores[batch].tolist())
            told = len(asked)
        return True

    def outline(self, plan: Plan) -> list[str]:
        batch = self.search.batch
        return [f"The optimiser will propose other trials than these, {batch} at a time."]

    def _ask(self, count: int) -> list[Trial]:
        trials, ranges = list(self._optimizer.ask(count)), self.search.ranges
        if len(trials) != count or not all(
            isinstance(trial, Mapping) and trial.keys() == ranges.keys() for trial in trials
        ):
            raise InputError(
                f"ask({count}) must give {count} dicts with the keys {list(ranges)}; "
                f"got {trials!r:.200}."
            )
        return [{k: x.checked(k, trial[k]) for k, x in ranges.items()} for trial in trials]


def trial_scores(runs: Runs, first: int) -> Float[np.ndarray, " trials"]:
    """Returns each trial's best score over the grid, on a scale fixed by the `first` trials."""
    scores, trials = runs.scores, len(runs.plan.space[TRIAL])
    early = scores[: first * len(scores) // trials]
    ends = [*map(stats.percentile_range, early.swapaxes(0, 1))] if scores.shape[1] > 1 else None
    return stats.ranking_score(stats.normalized(scores, ends)).reshape(trials, -1).max(1)


class _Study:
    """Adapts an Optuna study to `Optimizer`: the user's, or else one seeded by the search."""

    def __init__(self, search: Search, study: Any) -> None:
        import optuna  # Slow to import.

        self._search, self._is_built_in = search, study is None
        if study is None:
            verbosity = optuna.logging.get_verbosity()
            optuna.logging.set_verbosity(optuna.logging.WARNING)
            study = optuna.create_study(direction="maximize")
            optuna.logging.set_verbosity(verbosity)
        if study.directions != [optuna.study.StudyDirection.MAXIMIZE]:
            raise InputError("The study needs direction='maximize', as scores are returns.")
        self._study = study
        self._distributions = {name: _distribution(x) for name, x in search.ranges.items()}

    def ask(self, count: int) -> Sequence[Trial]:
        import optuna

        if self._is_built_in:
            # Seeded afresh, so that a resumed search asks what this one would have.
            seed = (self._search.seed * 1_000_003 + len(self._study.trials)) % 2**32
            # Trials in a batch know of each other, or they would all go to one place.
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        try:
            return [self._trial(self._study.ask(self._distributions).params) for _ in range(count)]
        except ValueError as error:
            sampler = type(self._study.sampler).__name__
            raise InputError(f"{sampler} cannot draw from these ranges: {error}") from error

    def tell(self, trials: Sequence[Trial], scores: Sequence[float]) -> None:
        """After a resume, a study may have asked for these, have been told them, or neither."""
        import optuna

        states, known = optuna.trial.TrialState, dict[Any, list[Any]]()
        for past in self._study.get_trials(deepcopy=False):
            known.setdefault(identity(past.params), []).append(past)
        for trial, score in zip(trials, scores, strict=True):
            params = {name: _label(value) for name, value in trial.items()}
            same = known.get(identity(params), [])
            if running := [past for past in same if past.state == states.RUNNING]:
                same.remove(running[0])
                self._finish(running[0].number, score)
            elif told := [past for past in same if past.value == score]:
                same.remove(told[0])
            else:
                finished = optuna.trial.create_trial(
                    params=params, distributions=self._distributions, value=score
                )
                self._study.add_trial(finished)

    def _finish(self, number: int, score: float) -> None:
        try:
            self._study.tell(number, score)
        except RuntimeError as error:
            # A sampler with no point left stops its study, which raises outside `optimize`.
            # The score is stored by then, and a point that is asked for again is not retrained.
            if "Study.stop" not in str(error):
                raise

    def _trial(self, params: dict[str, Any]) -> Trial:
        def value(name: str, range_: Range) -> Setting:
            choices = {_label(x): x for x in range_.values} if range_.kind == "choice" else {}
            return choices.get(params[name], params[name])

        return {name: value(name, range_) for name, range_ in self._search.ranges.items()}


def _distribution(range_: Range) -> Any:
    from optuna import distributions

    if range_.kind == "choice":
        return distributions.CategoricalDistribution([*map(_label, range_.values)])
    if range_.kind == "integer":
        return distributions.IntDistribution(*range_.values)
    low, high = range_.values
    return distributions.FloatDistribution(low, high, range_.kind == "log_uniform")


def _label(value: Setting) -> Setting:
    """Returns a value as Optuna can store it, which is only as a scalar."""
    return shown(value) if isinstance(value, tuple) else value
