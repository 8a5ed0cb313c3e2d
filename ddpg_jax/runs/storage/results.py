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
from jaxtyping import Float, Int, Shaped

from ddpg_jax.agent.evaluation import score
from ddpg_jax.population.snapshot import History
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

    def scores(self, members: int, leg: int) -> Float[np.ndarray, " members"]:
        """Returns each member's score at the end of `leg`, or NaN if it has not got there."""
        return self.scores_at(self.last_rows(members, leg))

    def scores_at(self, rows: Int[np.ndarray, " members"]) -> Float[np.ndarray, " members"]:
        """Returns the scores in these rows, with NaN for an index of -1."""
        scores, done = np.full(len(rows), np.nan), rows[rows >= 0]
        scores[rows >= 0] = score(self.returns[done], self.table["diverged"][done])
        return scores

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


def joined(tables: Sequence[Table]) -> Table:
    """Concatenates tables. A metric that only some members have is NaN for the others."""

    def column(table: Table, name: str) -> np.ndarray:
        return table[name] if name in table else np.full(len(table["member"]), np.nan, np.float32)

    names = dict.fromkeys(name for table in tables for name in table)
    return {name: np.concatenate([column(table, name) for table in tables]) for name in names}
