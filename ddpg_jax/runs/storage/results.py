"""The table of results, with a row per member and evaluation. Rows are only ever added.

A member counts as finished once its rows are in the folder's `results.parquet`.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from ddpg_jax.agent.scores import is_zero_unless_reported
from ddpg_jax.population.snapshot import History
from ddpg_jax.runs.objective import RETURN, Objective
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage import files

type Table = dict[str, Shaped[np.ndarray, " rows"]]

_EMPTY = {
    "member": int,
    "leg": int,
    "step": int,
    "return": np.float32,
    "diverged": bool,
    "policy_file": int,
}

TABLE_NAME = "results.parquet"
_KEY = b"ddpg_jax"


class Cost(NamedTuple):
    """Updates summed over members, and wall time. Training includes set-up and evaluation."""

    updates: int = 0
    compile_seconds: float = 0.0
    train_seconds: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        """Adds two costs, field by field."""
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Results:
    """The stored results of a sweep.

    Attributes:
        table: The columns by name. A member's rows are in order of step, and `leg` counts the times
            that `steps` had been raised, or the rungs that had been passed.
        cost: What it took to train them.
    """

    table: Table = dataclasses.field(
        default_factory=lambda: {name: np.zeros(0, dtype) for name, dtype in _EMPTY.items()}
    )
    cost: Cost = Cost()  # noqa: RUF009

    @functools.cached_property
    def broken_episodes(self) -> Shaped[np.ndarray, " rows"]:
        return self.table.get("broken_episodes", np.zeros_like(self.table["member"]))

    @functools.cached_property
    def returns(self) -> Float[np.ndarray, " rows"]:
        """Each row's mean return, or NaN if an episode broke.

        Earlier formats hold the mean of the other episodes there.
        """
        return np.where(self.broken_episodes > 0, np.nan, self.table["return"])

    @functools.cached_property
    def is_failing(self) -> Bool[np.ndarray, " rows"]:
        """For each row, whether the member had diverged or broke an episode."""
        return self.table["diverged"] | ~np.isfinite(self.returns)

    @property
    def curve_names(self) -> list[str]:
        """The names of the return and of each metric."""
        return [RETURN, *sorted(self.table.keys() - _EMPTY.keys())]

    def curve(self, name: str) -> Shaped[np.ndarray, " rows"]:
        """Returns a curve's value in each row, or NaN if there is no such curve."""
        if name == RETURN:
            return self.returns
        values = self._reported(name)
        if is_zero_unless_reported(name) and not np.isnan(values).all():
            is_silent = np.isnan(values) & ~np.isnan(self._reported("episode_length"))
            return np.where(is_silent & ~self.is_failing, 0, values)
        return values

    def _reported(self, name: str) -> Shaped[np.ndarray, " rows"]:
        return self.table[name] if name in self.curve_names else np.full(len(self.returns), np.nan)

    def row_scores(self, objective: Objective) -> Float[np.ndarray, " rows"]:
        """Returns each row's value of the curve, signed, or minus infinity if it has none."""
        values = objective.sign * self.curve(objective.curve).astype(float)
        return np.where(np.isfinite(values) & ~self.is_failing, values, -np.inf)

    def check_curve(self, plan: Plan) -> None:
        """Refuses to rank by a curve of which no member in some environment has a value."""
        objective, env_of_row = plan.objective, plan.places[1][self.table["member"]]
        is_return = objective.curve == RETURN
        has_value = ~np.isnan(self.returns if is_return else self._reported(objective.curve))
        for env in np.unique(env_of_row[~self.is_failing & (self.table["step"] > 0)]):
            if not has_value[rows := env_of_row == env].any():
                known = [x for x in self.curve_names if not np.isnan(self.curve(x)[rows]).all()]
                raise objective.missing_from(known, plan.envs[env])

    def extended(self, tables: Sequence[Table], cost: Cost) -> "Results":
        """Returns the results with these rows appended, and with a new total cost."""
        if tables and len(self.table["member"]):
            tables = [self.table, *tables]
        return Results(joined(tables) if tables else self.table, cost)

    def last_rows(
        self, members: int, leg: int | np.ndarray | None = None
    ) -> Int[np.ndarray, " members"]:
        """Returns the index of each member's last row, or -1 if it has none.

        Args:
            members: The number of members in the plan.
            leg: Look only in this leg, which may be given for each member.
        """
        member, last = self.table["member"], np.full(members, -1)
        rows = np.arange(len(member))
        if leg is not None:
            rows = rows[self.table["leg"] == np.broadcast_to(leg, members)[member]]
        np.maximum.at(last, member[rows], rows)
        return last

    def scores(self, plan: Plan, leg: int | np.ndarray | None) -> Float[np.ndarray, " members"]:
        """Returns each member's score at the end of `leg`, or NaN if it has not got there."""
        rows = self.last_rows(len(plan), leg)
        results = self._along_lineages(plan) if plan.copies and plan.objective.area else self
        return results.scores_at(rows, plan.objective)

    def scores_at(
        self, rows: Int[np.ndarray, " members"], objective: Objective
    ) -> Float[np.ndarray, " members"]:
        """Returns each member's score as of its row in `rows`, or NaN if that is -1."""
        if objective.area:
            return np.where(rows >= 0, self._areas(rows, objective), np.nan)
        return np.append(self.row_scores(objective), np.nan)[rows]

    def _areas(
        self, rows: Int[np.ndarray, " members"], objective: Objective
    ) -> Float[np.ndarray, " members"]:
        """The mean of each member's curve up to its row, or minus infinity if it ever failed.

        An evaluation stands for the steps since the one before. So the one at step 0, which older
        members lack, has no weight.
        """
        member, step = self.table["member"], self.table["step"]
        order = np.argsort(member, kind="stable")
        order = order[(order <= rows[member[order]]) & (step[order] > 0)]
        member, step = member[order], step[order]
        is_first = np.diff(member, prepend=-1) > 0
        values = objective.sign * self.curve(objective.curve)[order].astype(float)
        # A metric has gaps, such as `train_return` in an interval in which no episode ended.
        is_known = np.isfinite(values)
        widths = np.where(is_first, step, np.diff(step, prepend=0)) * is_known
        total = functools.partial(np.bincount, member, minlength=len(rows))
        area, width = total(widths * np.where(is_known, values, 0)), total(widths)
        has_failed = (total(self.is_failing[order] | np.isinf(values)) > 0) | (width == 0)
        return np.where(has_failed, -np.inf, area / np.maximum(width, 1))

    def _along_lineages(self, plan: Plan) -> "Results":
        """Gives each copy in population-based training the earlier evaluations of its source."""
        member, step = self.table["member"], self.table["step"]
        trained = np.flatnonzero(step > 0)
        own = trained[np.argsort(member[trained], kind="stable")].reshape(len(plan), -1)
        members = plan.as_grid(np.arange(len(plan))).astype(int)
        inherited, sources = own.copy(), np.arange(len(member))
        for generation, source, target, _ in plan.copies:
            inherited[members[target], :generation] = inherited[members[source], :generation]
        sources[own] = inherited
        return Results({name: x[sources] for name, x in self.table.items()} | {"member": member})

    def write(self, folder: Path) -> None:
        """Replaces a folder's table of results, atomically."""
        import pyarrow as pa  # Slow to import.
        import pyarrow.parquet as pq

        header = json.dumps({"format_version": files.VERSION, "cost": self.cost._asdict()})
        table, sink = pa.table(self.table, metadata={_KEY: header}), pa.BufferOutputStream()
        pq.write_table(table, sink, use_dictionary=["leg", "step"], write_page_checksum=True)
        files.write(folder / TABLE_NAME, memoryview(sink.getvalue()))

    @staticmethod
    def read(folder: Path) -> "Results":
        """Reads a folder's table of results, which is empty if no member has finished."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        if not (path := folder / TABLE_NAME).exists():
            return Results()
        with files.reading(path):
            source = pa.BufferReader(path.read_bytes())
            table = pq.ParquetFile(source, page_checksum_verification=True).read(use_threads=False)
            header = json.loads(table.schema.metadata[_KEY])
            files.check_version(path, header["format_version"])
            names = dict.fromkeys([*table.column_names, *Results().table])
            return Results({name: table[name].to_numpy() for name in names}, Cost(**header["cost"]))


def rows_of(members: Sequence[int], history: History, leg_ends: Sequence[int]) -> Table:
    """Flattens a wave's history into table rows, given the step at which each leg ends."""
    table = {name: column.ravel() for name, column in history.items()}
    member = np.repeat(np.asarray(members), history["step"].shape[1])
    return {"member": member, "leg": np.searchsorted(leg_ends, table["step"]), **table}


def latest_scores(history: History, objective: Objective) -> Float[np.ndarray, " members"]:
    """Returns the score of each member of a wave, from its evaluations so far."""
    count = len(history["step"])
    results = Results(rows_of(range(count), history, ()))
    return results.scores_at(results.last_rows(count), objective)


def joined(tables: Sequence[Table]) -> Table:
    """Concatenates tables. A metric that only some members have is NaN for the others."""

    def column(table: Table, name: str) -> np.ndarray:
        return table[name] if name in table else np.full(len(table["member"]), np.nan, np.float32)

    names = dict.fromkeys(name for table in tables for name in table)
    return {name: np.concatenate([column(table, name) for table in tables]) for name in names}
