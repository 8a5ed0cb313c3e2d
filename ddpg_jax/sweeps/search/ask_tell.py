"""Optimisers that propose trials from the scores so far: Optuna's, or any other."""

import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ddpg_jax.config.settings import identity, shown
from ddpg_jax.errors import InputError, missing_extra
from ddpg_jax.results import stats
from ddpg_jax.results.runs import Runs
from ddpg_jax.runs.plan import TRIAL, Plan, Trial
from ddpg_jax.runs.ranges import Range
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.sweeps.search.method import Method
from ddpg_jax.sweeps.search.random_trials import distinct
from ddpg_jax.sweeps.sweeper import Sweeper


class Optimizer(Protocol):
    def ask(self, count: int) -> Sequence[Trial]:
        """So many trials, each a dict with a value for every range."""

    def tell(self, trials: Sequence[Trial], scores: Sequence[float]) -> None:
        """Higher is better, and minus infinity is a failure."""


class AskAndTell(Method):
    """Asks an optimiser for a batch of trials, trains them, and tells it their scores."""

    def __init__(self, search: Search, given: Any = None) -> None:
        super().__init__(search, given)
        if search.method == "optuna" and not importlib.util.find_spec("optuna"):
            raise missing_extra("The method optuna", "optuna")
        self._optimizer: Optimizer = given
        if search.method == "optuna":
            self._optimizer = _Study(search, None)
        elif hasattr(given, "add_trial"):
            self._optimizer = _Study(search, given)

    def run(self, sweeper: Sweeper, plan: Plan) -> bool:
        """A trial that is asked for again is told its score again, and is not trained twice."""
        search, stored, told = self.search, sweeper.stored, 0
        assert search.batch
        trials = list(stored.plan.space.get(TRIAL, ())) if stored else []
        asked = list(stored.plan.asked) if stored else []
        while told < search.trials:
            if told == len(asked):
                new = self._ask(min(search.batch, search.trials - told))
                trials = distinct([*trials, *new])
                places = {identity(trial): place for place, trial in enumerate(trials)}
                asked += [places[identity(trial)] for trial in new]
            sweeper.aim(dataclasses.replace(plan.with_trials(trials), asked=tuple(asked)))
            if not sweeper.train(sweeper.work()):
                return False
            scores, batch = trial_scores(sweeper.runs, max(asked[: search.batch]) + 1), asked[told:]
            self._optimizer.tell([dict(trials[place]) for place in batch], scores[batch].tolist())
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
        return [{k: each.checked(k, trial[k]) for k, each in ranges.items()} for trial in trials]


def trial_scores(runs: Runs, first: int) -> np.ndarray:
    """Each trial's best over the grid, on a scale that the `first` trials fix for good."""
    scores, trials = runs.scores, len(runs.plan.space[TRIAL])
    early = scores[: first * len(scores) // trials]
    ends = (
        [stats.usual_range(each) for each in early.swapaxes(0, 1)] if scores.shape[1] > 1 else None
    )
    return stats.merit(stats.normalized(scores, ends)).reshape(trials, -1).max(1)


class _Study:
    """An Optuna study as an `Optimizer`: the user's, or else one that is a function of the seed."""

    def __init__(self, search: Search, study: Any) -> None:
        import optuna  # Slow to import.

        self._search, self._is_own = search, study is None
        if study is None:
            verbosity = optuna.logging.get_verbosity()
            optuna.logging.set_verbosity(optuna.logging.WARNING)
            study = optuna.create_study(direction="maximize")
            optuna.logging.set_verbosity(verbosity)
        if study.directions != [optuna.study.StudyDirection.MAXIMIZE]:
            raise InputError(
                "The study must be made with direction='maximize', as scores are returns."
            )
        self._study = study
        self._distributions = {name: _distribution(own) for name, own in search.ranges.items()}

    def ask(self, count: int) -> Sequence[Trial]:
        import optuna

        if self._is_own:  # Seeded afresh, so that a resumed search asks what this one would have.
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
        for each in self._study.get_trials(deepcopy=False):
            known.setdefault(identity(each.params), []).append(each)
        for trial, score in zip(trials, scores, strict=True):
            params = {name: _label(value) for name, value in trial.items()}
            same = known.get(identity(params), [])
            if running := [each for each in same if each.state == states.RUNNING]:
                same.remove(running[0])
                self._finish(running[0].number, score)
            elif told := [each for each in same if each.value == score]:
                same.remove(told[0])
            else:
                self._study.add_trial(
                    optuna.trial.create_trial(
                        params=params, distributions=self._distributions, value=score
                    )
                )

    def _finish(self, number: int, score: float) -> None:
        try:
            self._study.tell(number, score)
        except RuntimeError as error:
            # A sampler with no point left stops its study, which raises outside `optimize`.
            # The score is stored by then, and a point that is asked for again is not retrained.
            if "Study.stop" not in str(error):
                raise

    def _trial(self, params: dict[str, Any]) -> Trial:
        def value(name: str, own: Range) -> Any:
            choices = {_label(x): x for x in own.values} if own.kind == "choice" else {}
            return choices.get(params[name], params[name])

        return {name: value(name, own) for name, own in self._search.ranges.items()}


def _distribution(own: Range) -> Any:
    from optuna import distributions

    if own.kind == "choice":
        return distributions.CategoricalDistribution([*map(_label, own.values)])
    if own.kind == "integer":
        return distributions.IntDistribution(*own.values)
    return distributions.FloatDistribution(own.values[0], own.values[1], own.kind == "log_uniform")


def _label(value: Any) -> Any:
    """Optuna stores only scalars."""
    return shown(value) if isinstance(value, tuple) else value
