"""A sweep's results as tables: scores, curves, rankings and what mattered."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpg_jax.agent.evaluation import score
from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import whole_number
from ddpg_jax.config.parts import is_part
from ddpg_jax.config.settings import shown
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.results import stats
from ddpg_jax.results.importance import Effect, effects
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Cost, Results

if TYPE_CHECKING:
    import pandas as pd

_NOT_IN_CURVES = ("member", "leg", "step", "return", "diverged", "policy_file")
# Stands for None, whose rows `groupby` would drop. `read_csv` takes "None" for a gap too.
NONE = "none"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tables:
    """They have an `env` column if the sweep has several environments."""

    manifest: Manifest
    _results: Results

    @property
    def plan(self) -> Plan:
        return self.manifest.plan

    @property
    def cost(self) -> Cost:
        return self._results.cost

    @property
    def remaining(self) -> int:
        """How many members have yet to finish."""
        unfinished = self._results.last_rows(len(self.plan), self.plan.last_leg) < 0
        return int((unfinished & self.rung[1][self.plan.places[0]]).sum())

    @functools.cached_property
    def rung(self) -> tuple[int, np.ndarray]:
        """The leg that halving has reached, and for each configuration whether it is still in."""
        plan, alive = self.plan, np.ones(self.plan.configurations, bool)
        for leg, (_, kept) in enumerate(plan.rungs):
            scores = plan.as_grid(self._results.scores(len(plan), leg))
            if np.isnan(scores[alive]).any():
                return leg, alive
            # Those that have gone on stay in, even if an earlier version ranked them differently.
            table, ranking = self._results.table, stats.ranking(stats.normalized(scores))
            has_gone_on = np.isin(ranking, plan.places[0][table["member"][table["leg"] > leg]])
            ranking = ranking[np.argsort(~has_gone_on, kind="stable")]
            alive = np.isin(np.arange(len(alive)), ranking[:kept])
        return plan.last_leg, alive

    @functools.cached_property
    def members(self) -> "pd.DataFrame":
        """A row per finished member: its seed, its settings, its `final_return` and any failure."""
        member, results = np.flatnonzero(self._scored_rows >= 0), self._results
        rows = self._scored_rows[member]
        return frame(
            {
                **self._who(member),
                **self._settings(self.plan.places[0][member]),
                "final_return": results.returns[rows].astype(float),
                "diverged": results.table["diverged"][rows],
                "broken_episodes": results.broken_episodes[rows],
                "failed": np.isneginf(results.scores_at(rows)),
            }
        )

    @functools.cached_property
    def curves(self) -> "pd.DataFrame":
        """A row per member and evaluation: `member`, `seed`, `step`, `return`, the metrics."""
        table, order = self._results.table | {"return": self._results.returns}, self._curve_rows
        names = ["step", "return", *sorted(table.keys() - set(_NOT_IN_CURVES))]
        return frame(self._who(table["member"][order]) | {n: table[n][order] for n in names})

    @property
    def curve_scores(self) -> np.ndarray:
        """For each row of `curves`, its return, or minus infinity where the member was failing."""
        return score(self._results.returns, self._results.table["diverged"])[self._curve_rows]

    @functools.cached_property
    def summary(self) -> "pd.DataFrame":
        """A row per configuration, best first, indexed by the number that `config` takes.

        `iqm` is the interquartile mean of the final returns, in which a failed member counts as
        the worst. `iqm_low` and `iqm_high` are its 95% interval, or NaN with too few `seeds`.
        Over several environments, the returns are first normalised by `score_ranges`.
        """
        return self.summarize()

    def summarize(self, ranges: Mapping[str, tuple[float, float]] | None = None) -> "pd.DataFrame":
        """`summary`, given for some environments the returns that are to count as 0 and as 1."""
        return self._summary(self.normalized(ranges))

    @functools.cached_property
    def by_env(self) -> "pd.DataFrame":
        """A row per environment and configuration, like `summary` but in raw returns."""
        import pandas as pd  # Slow to import.

        each = [self.scores[:, [index]] for index in range(len(self.plan.envs))]
        tables = [self._summary(scores) for scores in each]
        return pd.concat(tables, keys=self.plan.envs, names=["env", None]).reset_index("env")

    @functools.cached_property
    def score_ranges(self) -> dict[str, tuple[float, float]]:
        """For each environment, the 5th and 95th percentiles of its members' final returns."""
        return {env: stats.usual_range(self.scores[:, i]) for i, env in enumerate(self.plan.envs)}

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """`[configurations, environments, seeds]`: minus infinity if failed, NaN if to come."""
        return self.plan.as_grid(self._results.scores_at(self._scored_rows))

    def normalized(self, ranges: Mapping[str, tuple[float, float]] | None = None) -> np.ndarray:
        """`scores` on one scale, with equally many seeds in each environment that has begun."""
        for name, ends in (ranges or {}).items():
            if name not in self.plan.envs:
                raise unknown_name("environment", name, self.plan.envs)
            if np.shape(ends) != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
                raise InputError(f"The range of {name} must rise, as (-200, 0) does; got {ends}.")
        scale = list((self.score_ranges | dict(ranges)).values()) if ranges else None
        return stats.normalized(self.scores, scale)

    @functools.cached_property
    def ranking(self) -> np.ndarray:
        """The indices of `summary`."""
        return self._ranking(self.normalized())

    @functools.cached_property
    def standing(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each member, best first: its configuration, and its rank in its env from 1 to 0."""
        configurations, envs, _ = places = np.nonzero(~np.isnan(self.scores))
        scores, standing = self.scores[places], np.empty(len(envs))
        marks = np.column_stack([np.isfinite(scores), self._legs[configurations], scores])
        for own in (envs == env for env in np.unique(envs)):
            _, level, ties = np.unique(marks[own], axis=0, return_inverse=True, return_counts=True)
            standing[own] = (ties.cumsum() - (ties + 1) / 2)[level.ravel()] / max(own.sum() - 1, 1)
        order = np.argsort(-standing, kind="stable")
        return configurations[order], standing[order]

    @functools.cached_property
    def effects(self) -> list[Effect]:
        """What `importance` is made of. Population-based training keeps no field fixed for one."""
        return [] if self.plan.copies else effects(self.plan, *self.standing, self.ranking)

    @functools.cached_property
    def importance(self) -> "pd.DataFrame":
        """A row per swept field: `importance`, its `best` value, the `good` ones, any `edge`."""
        effects = self.effects
        columns = {
            "field": [each.field for each in effects],
            "importance": [each.importance for each in effects],
            "best": np.fromiter((_cell(x.best) if x.good else np.nan for x in effects), object),
            "good": [
                (x.good[0], x.good[-1]) if x.is_ordered and x.good else [*map(_cell, x.good)]
                for x in effects
            ],
            "edge": [each.edge or "" for each in effects],
        }
        return frame(columns).set_index("field")

    def config(self, index: int) -> Config:
        """The configuration that has this index in `summary`."""
        index = whole_number("A configuration's index", index, 0, self.plan.configurations - 1)
        config = self.plan.configuration(index)
        steps = [*self.plan.earlier_steps, config.steps]
        return config if self.plan.rungs else config.replace(steps=steps[self._leg])

    @functools.cached_property
    def _leg(self) -> int:
        """After `steps` is raised, the shorter results stand until a member has gone further."""
        legs = self._results.table["leg"]
        return int(legs.max()) if len(legs) else self.plan.last_leg

    @functools.cached_property
    def _legs(self) -> np.ndarray:
        """Where each configuration is scored: under halving, at the last leg that it finished."""
        if not self.plan.rungs:
            return np.full(self.plan.configurations, self._leg)
        reached = np.append(self._results.table["leg"], 0)[self._last_rows]
        return self.plan.as_grid(reached).min((1, 2)).astype(int)

    @functools.cached_property
    def _curve_rows(self) -> np.ndarray:
        return np.argsort(self._results.table["member"], kind="stable")

    @functools.cached_property
    def _last_rows(self) -> np.ndarray:
        return self._results.last_rows(len(self.plan))

    @functools.cached_property
    def _scored_rows(self) -> np.ndarray:
        return self._results.last_rows(len(self.plan), self._legs[self.plan.places[0]])

    def _ranking(self, scores: np.ndarray) -> np.ndarray:
        """Under halving the last rung leads, but for configurations that failed outright."""
        ranking = stats.ranking(scores)
        has_failed = ~np.isfinite(scores[ranking]).any((1, 2))
        return ranking[np.lexsort([-self._legs[ranking], has_failed])]

    def _summary(self, scores: np.ndarray) -> "pd.DataFrame":
        scores = scores[ranking := self._ranking(scores)]
        known, strata = ~np.isnan(scores), scores.shape[1]
        pairs = zip(scores, known, strict=True)
        intervals = [stats.interval(own[keep].reshape(strata, -1)) for own, keep in pairs]
        low, high = np.reshape(intervals, (-1, 2)).T
        columns = {
            **self._settings(ranking),
            "seeds": known[:, 0].sum(1),
            "iqm": stats.pooled_iqm(scores),
            "iqm_low": low,
            "iqm_high": high,
            "failure_rate": np.isneginf(scores).sum((1, 2)) / known.sum((1, 2)),
        }
        return frame(columns).set_axis(ranking)

    def _who(self, member: np.ndarray) -> dict[str, Any]:
        _, env, seed = self.plan.places
        columns = {"member": member, "seed": np.array(self.plan.seeds)[seed[member]]}
        if len(self.plan.envs) > 1:
            columns["env"] = taken(self.plan.envs, env[member])
        return columns

    def _settings(self, configurations: np.ndarray) -> dict[str, Any]:
        columns = {name: taken(*self.plan.column(name, configurations)) for name in self.plan.swept}
        return columns | ({"rung": self._legs[configurations]} if self.plan.rungs else {})


def taken(values: Sequence[Any], indices: np.ndarray) -> Any:
    """A column of settings. With `NONE` among numbers it is categorical, so that it still sorts."""
    import pandas as pd  # Slow to import.

    cells = frame({0: [*map(_cell, values)]})[0]
    if any(value is None for value in values):
        cells = cells.astype(pd.CategoricalDtype(cells.drop_duplicates()))
    return cells.array.take(indices)


def _cell(value: Any) -> Any:
    if value is None:
        return NONE
    return shown(value) if is_part(value) else value


def frame(columns: Mapping[Any, Any]) -> "pd.DataFrame":
    import pandas as pd  # Slow to import.

    return pd.DataFrame(dict(columns))
