"""Optimisers that propose trials from the scores so far: Optuna's, or any other."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ddpg_jax.config.settings import identity, shown
from ddpg_jax.errors import InputError, missing_extra
from ddpg_jax.runs.plan import Trial
from ddpg_jax.runs.ranges import Range
from ddpg_jax.runs.search_spec import Search


class Optimizer(Protocol):
    def ask(self, count: int) -> Sequence[Trial]:
        """So many trials, each a dict with a value for every range."""

    def tell(self, trials: Sequence[Trial], scores: Sequence[float]) -> None:
        """Higher is better, and minus infinity is a failure."""


def optimizer_for(search: Search, method: Any) -> Optimizer:
    if search.method == "optuna" and not importlib.util.find_spec("optuna"):
        raise missing_extra("The method optuna", "optuna")
    if search.method == "optuna":
        return _Study(search, None)
    return _Study(search, method) if hasattr(method, "add_trial") else method


def asked(search: Search, optimizer: Optimizer, count: int) -> list[Trial]:
    trials = list(optimizer.ask(count))
    if len(trials) != count or not all(
        isinstance(trial, Mapping) and trial.keys() == search.ranges.keys() for trial in trials
    ):
        raise InputError(
            f"ask({count}) must give {count} dicts with the keys {list(search.ranges)}; "
            f"got {trials!r:.200}."
        )
    return [{k: own.checked(k, trial[k]) for k, own in search.ranges.items()} for trial in trials]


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
