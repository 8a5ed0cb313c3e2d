"""A sweep's results as tables: scores, curves, rankings and what mattered."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import whole_number
from ddpg_jax.config.parts import is_part
from ddpg_jax.config.settings import shown
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.results import stats
from ddpg_jax.results.importance import Effect, effects
from ddpg_jax.runs.axes import Setting
from ddpg_jax.runs.objective import RETURN, SUCCESS, Objective
from ddpg_jax.runs.plan import Plan, Scores
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Cost, Results
from ddpg_jax.runs.variants import VARIANT

if TYPE_CHECKING:
    import pandas as pd

# Stands for None, whose rows `groupby` would drop. `read_csv` takes "None" for a gap too.
NONE = "none"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tables:
    """The tables and statistics of one sweep's results, which `Runs` extends.

    The tables have an `env` column if the sweep has several environments, and a `variant` column if
    it has variants.
    """

    manifest: Manifest
    _results: Results

    @property
    def plan(self) -> Plan:
        return self.manifest.plan

    @property
    def cost(self) -> Cost:
        """The updates and the seconds that training took."""
        return self._results.cost

    @property
    def remaining(self) -> int:
        """How many members have yet to finish."""
        plan = self.plan
        unfinished = self._results.last_rows(len(plan), plan.leg_reached(plan.last_leg)) < 0
        return int((unfinished & self.rung[1][plan.config_index]).sum())

    @functools.cached_property
    def rung(self) -> tuple[int, Bool[np.ndarray, " configs"]]:
        """The leg that halving has reached, and for each configuration whether it survives."""
        plan, alive = self.plan, np.ones(self.plan.configurations, bool)
        for leg, (_, kept) in enumerate(plan.rungs):
            scores = plan.as_grid(self._results.scores(plan, leg))
            if np.isnan(scores[alive]).any():
                return leg, alive
            # Those that have gone on stay in, even if an earlier version ranked them differently.
            table, ranking = self._results.table, stats.ranking(stats.normalized(scores))
            has_gone_on = np.isin(ranking, plan.config_index[table["member"][table["leg"] > leg]])
            ranking = ranking[np.argsort(~has_gone_on, kind="stable")]
            alive = np.isin(np.arange(len(alive)), ranking[:kept])
        return plan.last_leg, alive

    @functools.cached_property
    def members(self) -> "pd.DataFrame":
        """A row per finished member: its seed, its settings, its `final_return` and any failure.

        `optimistic_return` is the highest return of its evaluations, at `best_step`. There is a
        `final_success` if the environment reports that, and a `score` if there is a `rank_by`.
        """
        member, results = np.flatnonzero(self._scored_rows >= 0), self._results
        rows, best = self._scored_rows[member], self._best_rows[member]
        objective, scores = self.plan.objective, self.scores[self.plan.places][member]
        optional = {}
        if SUCCESS in results.table:
            optional["final_success"] = results.table[SUCCESS][rows].astype(float)
        if objective != Objective():
            optional["score"] = np.where(np.isfinite(scores), objective.unsigned(scores), np.nan)
        return self._member_table(member).assign(
            final_return=results.returns[rows].astype(float),
            **optional,
            diverged=results.table["diverged"][rows],
            broken_episodes=results.broken_episodes[rows],
            failed=np.isneginf(scores),
            optimistic_return=results.returns[best].astype(float),
            best_step=results.table["step"][best],
        )

    @functools.cached_property
    def curves(self) -> "pd.DataFrame":
        """A row per member and evaluation: its seed and settings, `step`, `return`, the metrics.

        A swept setting that has a metric's name, as `temperature` does, is `config/NAME` here.
        """
        results, order = self._results, self._curve_rows
        member, step = results.table["member"][order], results.table["step"][order]
        curves = {name: results.curve(name)[order] for name in results.curve_names}
        settings = {
            f"config/{name}" if name in curves else name: column
            for name, column in self._settings_over_time(member, step).items()
        }
        return frame(self._member_columns(member) | settings | {"step": step} | curves)

    def curve_scores(self, objective: Objective) -> Float[np.ndarray, " rows"]:
        """Returns a curve's signed value in each row of `curves`, or minus infinity for none."""
        return self._results.row_scores(objective)[self._curve_rows]

    def check_curve(self) -> None:
        """Refuses a ranking by a curve that the finished members lack."""
        self._results.check_curve(self.plan)

    @functools.cached_property
    def summary(self) -> "pd.DataFrame":
        """A row per configuration, best first, indexed by the number that `config` takes.

        `iqm` is the interquartile mean of the final returns, or of what `rank_by` names. In it, a
        failed member counts as the worst. `iqm_low` and `iqm_high` are its 95% confidence interval,
        or NaN with too few `seeds`. Over several environments, the values are first normalised by
        `score_ranges`. In one, `final_return` and `final_success` are those curves' own `iqm`.
        """
        return self.summarize()

    def summarize(self, ranges: Mapping[str, tuple[float, float]] | None = None) -> "pd.DataFrame":
        """Returns `summary`, with `ranges` giving the values that count as 0 and 1, by env."""
        if len(self.plan.envs) > 1:
            return self._summary(self.normalized(ranges))
        table = self._summary(self.normalized(ranges)) if ranges else self._raw_summary(0)
        return self._with_final_values(table, 0)

    @functools.cached_property
    def by_env(self) -> "pd.DataFrame":
        """A row per environment and configuration, like `summary` but in raw values."""
        import pandas as pd  # Slow to import.

        envs = range(len(self.plan.envs))
        tables = [self._with_final_values(self._raw_summary(env), env) for env in envs]
        return pd.concat(tables, keys=self.plan.envs, names=["env", None]).reset_index("env")

    @functools.cached_property
    def score_ranges(self) -> dict[str, tuple[float, float]]:
        """For each environment, the 5th and 95th percentiles of its members, worst to best."""
        unsigned = self.plan.objective.unsigned
        ranges = map(stats.percentile_range, self.scores.swapaxes(0, 1))
        return {
            env: (unsigned(worst), unsigned(best))
            for env, (worst, best) in zip(self.plan.envs, ranges, strict=True)
        }

    @functools.cached_property
    def scores(self) -> Scores:
        """Each member's score, by default its final return: -inf if it failed, NaN if unfinished.

        Where lower values rank first, it is their negative.
        """
        return self.plan.as_grid(self._results.scores(self.plan, self._scored_legs))

    def normalized(self, ranges: Mapping[str, tuple[float, float]] | None = None) -> Scores:
        """Returns `scores` on one scale, with equally many seeds in each begun environment."""
        sign = self.plan.objective.sign
        for name, ends in (ranges or {}).items():
            if name not in self.plan.envs:
                raise unknown_name("environment", name, self.plan.envs)
            if np.shape(ends) != (2,) or not -np.inf < sign * ends[0] < sign * ends[1] < np.inf:
                way = "rise, as (-200, 0)" if sign > 0 else "fall, as (200, 0)"
                raise InputError(f"The range of {name} must {way} does; got {ends}.")
        if not ranges:
            return stats.normalized(self.scores)
        scale = (self.score_ranges | dict(ranges)).values()
        return stats.normalized(self.scores, [(sign * worst, sign * best) for worst, best in scale])

    def as_in_summary(self, scores: Any) -> Any:
        """Converts `normalized()` scores to the units of `summary`'s `iqm`, or back."""
        return self.plan.objective.unsigned(scores) if len(self.plan.envs) == 1 else scores

    @functools.cached_property
    def ranking(self) -> Int[np.ndarray, " ranked"]:
        """The configurations' indices, best first, as in `summary`."""
        return self._ranking(self.normalized())

    @functools.cached_property
    def standing(self) -> tuple[Int[np.ndarray, " runs"], Float[np.ndarray, " runs"]]:
        """Each finished member's configuration and normalised rank, best first.

        The rank is within the member's environment, from 1 for the best to 0 for the worst.
        """
        configurations, envs, _ = places = np.nonzero(~np.isnan(self.scores))
        scores, standing = self.scores[places], np.empty(len(envs))
        marks = np.column_stack([np.isfinite(scores), self._legs[configurations], scores])
        for mask in (envs == env for env in np.unique(envs)):
            _, level, ties = np.unique(marks[mask], axis=0, return_inverse=True, return_counts=True)
            mean_rank = ties.cumsum() - (ties + 1) / 2
            standing[mask] = mean_rank[level.ravel()] / max(int(mask.sum()) - 1, 1)
        order = np.argsort(-standing, kind="stable")
        return configurations[order], standing[order]

    @functools.cached_property
    def effects(self) -> list[Effect]:
        """The fits behind `importance`. Population-based training has none, as values change."""
        return [] if self.plan.copies else effects(self.plan, *self.standing, self.ranking)

    @functools.cached_property
    def importance(self) -> "pd.DataFrame":
        """A row per swept field: `importance`, its `best` value, the `good` ones, any `edge`."""
        effects = self.effects
        columns = {
            "field": [effect.field for effect in effects],
            "importance": [effect.importance for effect in effects],
            "best": np.fromiter((_cell(x.best) if x.good else np.nan for x in effects), object),
            "good": [
                (x.good[0], x.good[-1]) if x.is_ordered and x.good else [*map(_cell, x.good)]
                for x in effects
            ],
            "edge": [effect.edge or "" for effect in effects],
        }
        return frame(columns).set_index("field")

    def config(self, index: int, env: str | None = None) -> Config:
        """Returns the configuration that has this index in `summary`.

        Args:
            index: The configuration's index.
            env: Where settings differ by environment, the name of one. By default the first.
        """
        plan, env = self.plan, self.plan.envs[0] if env is None else env
        index = whole_number("A configuration's index", index, 0, plan.configurations - 1)
        if env not in plan.envs:
            raise unknown_name("environment", env, plan.envs)
        config = plan.configuration(index, env)
        steps = [*plan.steps_by_leg(plan.variant(index), env)[:-1], config.steps]
        return config if plan.rungs else config.replace(steps=steps[self._leg])

    @functools.cached_property
    def _leg(self) -> int:
        """The leg that is scored. After `steps` is raised, the old one until a member passes it."""
        legs = self._results.table["leg"]
        return int(legs.max()) if len(legs) else self.plan.last_leg

    @functools.cached_property
    def _legs(self) -> Int[np.ndarray, " configs"]:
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
    def _best_rows(self) -> np.ndarray:
        """Each member's first row with its highest return, or its last if it has no return."""
        members, returns = self._results.table["member"], self._results.returns
        rows = np.flatnonzero(~np.isnan(returns))
        rows = rows[np.lexsort([-returns[rows], members[rows]])]
        scored, first = np.unique(members[rows], return_index=True)
        best = self._last_rows.copy()
        best[scored] = rows[first]
        return best

    @functools.cached_property
    def _scored_legs(self) -> int | Int[np.ndarray, " members"]:
        plan = self.plan
        return self._legs[plan.config_index] if plan.rungs else plan.leg_reached(self._leg)

    @functools.cached_property
    def _scored_rows(self) -> np.ndarray:
        return self._results.last_rows(len(self.plan), self._scored_legs)

    def _ranking(self, scores: Scores) -> Int[np.ndarray, " ranked"]:
        """Under halving the last rung leads, but for configurations that failed outright."""
        ranking = stats.ranking(scores)
        has_failed = ~np.isfinite(scores[ranking]).any((1, 2))
        return ranking[np.lexsort([-self._legs[ranking], has_failed])]

    def _summary(self, scores: Scores) -> "pd.DataFrame":
        scores = scores[ranking := self._ranking(scores)]
        known, strata = ~np.isnan(scores), scores.shape[1]
        pairs = zip(scores, known, strict=True)
        intervals = [stats.confidence_interval(x[keep].reshape(strata, -1)) for x, keep in pairs]
        low, high = np.reshape(intervals, (-1, 2)).T
        columns = {
            **self._setting_columns(ranking),
            "seeds": known[:, 0].sum(1),
            "iqm": stats.pooled_iqm(scores),
            "iqm_low": low,
            "iqm_high": high,
            "failure_rate": np.isneginf(scores).sum((1, 2)) / known.sum((1, 2)),
        }
        return frame(columns).set_axis(ranking)

    def _raw_summary(self, env: int) -> "pd.DataFrame":
        """Summarises one environment in the units of the ranked curve."""
        table, objective = self._summary(self.scores[:, [env]]), self.plan.objective
        if not objective.minimize:
            return table
        iqm, high, low = objective.unsigned(table[["iqm", "iqm_low", "iqm_high"]].to_numpy().T)
        return table.assign(iqm=iqm, iqm_low=low, iqm_high=high)

    def _with_final_values(self, table: "pd.DataFrame", env: int) -> "pd.DataFrame":
        """Adds the final return and any success rate, unless `iqm` already is that."""
        for curve in (RETURN, SUCCESS):
            if (final := Objective(curve)) != self.plan.objective:
                scores = self.plan.as_grid(self._results.scores_at(self._scored_rows, final))
                if np.isfinite(scores := scores[table.index.to_numpy(), env]).any():
                    table[f"final_{curve}"] = stats.interquartile_mean(scores)
        return table

    def _settings_over_time(self, member: np.ndarray, step: np.ndarray) -> dict[str, Any]:
        """Returns the swept settings in force before each evaluation, given in order of member."""
        plan, configurations = self.plan, self.plan.config_index[member]
        if not (plan.copies or plan.is_scheduled(0)):
            return {name: as_column(*plan.column(name, configurations)) for name in plan.swept}
        first = np.searchsorted(member, member)
        generations = np.maximum(np.arange(len(member)) - first - (step[first] == 0), 0)
        pairs, rows = np.unique([configurations, generations], axis=1, return_inverse=True)
        points = [plan.point(index, generation) for index, generation in pairs.T.tolist()]
        return {name: as_column([x[name] for x in points], rows.ravel()) for name in plan.swept}

    def _member_columns(self, member: np.ndarray) -> dict[str, Any]:
        configuration, env, seed = self.plan.places
        columns = {"member": member, "seed": np.array(self.plan.seeds)[seed[member]]}
        if len(self.plan.envs) > 1:
            columns["env"] = as_column(self.plan.envs, env[member])
        if VARIANT in self.plan.swept:
            columns[VARIANT] = as_column(*self.plan.column(VARIANT, configuration[member]))
        return columns

    def _setting_columns(self, configurations: np.ndarray) -> dict[str, Any]:
        plan = self.plan
        columns = {name: as_column(*plan.column(name, configurations)) for name in plan.swept}
        return columns | ({"rung": self._legs[configurations]} if plan.rungs else {})

    def _member_table(self, members: np.ndarray) -> "pd.DataFrame":
        """Returns a row for each of these members, with its seed and its settings."""
        settings = self._setting_columns(self.plan.config_index[members])
        return frame(self._member_columns(members) | settings)


def as_column(values: Sequence[Any], indices: np.ndarray) -> "pd.api.extensions.ExtensionArray":
    """Returns `values[indices]` as a column. With `NONE` it is categorical, so that it sorts."""
    import pandas as pd  # Slow to import.

    cells = frame({0: [*map(_cell, values)]})[0]
    if any(value is None for value in values):
        cells = cells.astype(pd.CategoricalDtype(cells.drop_duplicates()))
    return cells.array.take(indices)


def _cell(value: Setting) -> Setting:
    if value is None:
        return NONE
    return shown(value) if is_part(value) else value


def frame(columns: Mapping[Any, Any]) -> "pd.DataFrame":
    """Makes a `DataFrame`, importing pandas only when it is needed."""
    import pandas as pd  # Slow to import.

    return pd.DataFrame(dict(columns))
