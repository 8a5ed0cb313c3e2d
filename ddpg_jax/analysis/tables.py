"""A sweep's results as tables: scores, curves, rankings and what mattered."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpg_jax.analysis import stats
from ddpg_jax.analysis.importance import Effect, effects
from ddpg_jax.configuration.config import Config
from ddpg_jax.configuration.fields import whole_number
from ddpg_jax.configuration.parts import is_part
from ddpg_jax.configuration.settings import shown
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.plans.plan import Plan
from ddpg_jax.store.manifest import Manifest
from ddpg_jax.store.results import Cost, Results

if TYPE_CHECKING:
    import pandas as pd

_NOT_IN_CURVES = ("member", "leg", "step", "return", "diverged", "policy_file")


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
            alive = np.isin(np.arange(len(alive)), stats.ranking(stats.normalized(scores))[:kept])
        return plan.last_leg, alive

    @functools.cached_property
    def members(self) -> "pd.DataFrame":
        """A row per finished member: `member`, `seed`, swept fields, `final_return`, `diverged`."""
        rows, table = self._scored_rows, self._results.table
        member = np.flatnonzero(rows >= 0)
        return frame(
            {
                **self._who(member),
                **self._settings(self.plan.places[0][member]),
                "final_return": table["return"][rows[member]].astype(float),
                "diverged": table["diverged"][rows[member]],
            }
        )

    @functools.cached_property
    def curves(self) -> "pd.DataFrame":
        """A row per member and evaluation: `member`, `seed`, `step`, `return`, the metrics."""
        table = self._results.table
        order = np.argsort(table["member"], kind="stable")
        names = ["step", "return", *sorted(table.keys() - set(_NOT_IN_CURVES))]
        return frame(self._who(table["member"][order]) | {n: table[n][order] for n in names})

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
    def standing(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each configuration and seed, best first: the configuration, and a rank from 1 to 0."""
        scores = self.normalized().mean(1)
        configurations, seeds = np.nonzero(~np.isnan(scores))
        marks = np.column_stack([self._legs[configurations], scores[configurations, seeds]])
        _, level, ties = np.unique(marks, axis=0, return_inverse=True, return_counts=True)
        standing = (ties.cumsum() - (ties + 1) / 2)[level.ravel()] / max(len(marks) - 1, 1)
        order = np.argsort(-standing, kind="stable")
        return configurations[order], standing[order]

    @functools.cached_property
    def effects(self) -> list[Effect]:
        """What `importance` is made of. Population-based training keeps no field fixed for one."""
        return [] if self.plan.evolves else effects(self.plan, *self.standing)

    @functools.cached_property
    def importance(self) -> "pd.DataFrame":
        """A row per swept field: `importance`, its `best` value, the `good` ones, any `edge`."""
        effects = self.effects
        columns = {
            "field": [each.field for each in effects],
            "importance": [each.importance for each in effects],
            "best": np.fromiter((each.best for each in effects), object),
            "good": [(x.good[0], x.good[-1]) if x.is_ordered else list(x.good) for x in effects],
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
    def _last_rows(self) -> np.ndarray:
        return self._results.last_rows(len(self.plan))

    @functools.cached_property
    def _scored_rows(self) -> np.ndarray:
        return self._results.last_rows(len(self.plan), self._legs[self.plan.places[0]])

    def _ranking(self, scores: np.ndarray) -> np.ndarray:
        ranking = stats.ranking(scores)
        return ranking[np.argsort(-self._legs[ranking], kind="stable")]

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
    return frame({0: [shown(x) if is_part(x) else x for x in values]})[0].array.take(indices)


def frame(columns: Mapping[Any, Any]) -> "pd.DataFrame":
    import pandas as pd  # Slow to import.

    return pd.DataFrame(dict(columns))
