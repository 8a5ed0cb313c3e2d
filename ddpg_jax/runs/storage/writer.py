"""Committing finished members: to a run folder, or without one to memory."""

import collections
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

from ddpg_jax.algorithm.policy import Trained
from ddpg_jax.runs.storage import policies
from ddpg_jax.runs.storage.checkpoints import Checkpoints
from ddpg_jax.runs.storage.results import Cost, Results, Table, joined


class Writer:
    """Collects finished waves from any thread, and commits them in batches.

    The caller holds the folder's lock.

    Attributes:
        results: All the results that have been committed, by earlier calls too.
        policies: Used without a folder. For each member, the stack that holds it and its index.
    """

    def __init__(
        self,
        folder: Path | None,
        members: int,
        results: Results,
        checkpoints: Checkpoints | None,
        leg: int,
    ) -> None:
        """Members that reach the end of `leg` count as finished."""
        self.folder, self.results = folder, results
        self.checkpoints, self.policies = checkpoints, dict[int, tuple[Trained, int]]()
        self._pending: collections.deque[tuple[Sequence[int], Table, Trained]] = collections.deque()
        self._last_leg, self._lock = leg, threading.Lock()
        self._leg = np.full(members, -1)
        np.maximum.at(self._leg, results.table["member"], results.table["leg"])
        self.prune(range(members))

    def prune(self, members: Iterable[int]) -> None:
        """Deletes the checkpoints that these members no longer need."""
        if self.checkpoints:
            self.checkpoints.prune(members, self._is_finished)

    def add(self, members: Sequence[int], rows: Table, stacked: Trained) -> None:
        """Holds finished members until the next commit."""
        self._pending.append((members, rows, stacked))

    def drop_pending(self) -> None:
        """Forgets the members that have been added since the last commit."""
        self._pending.clear()

    @property
    def pending_bytes(self) -> int:
        stacks = [stacked for *_, stacked in list(self._pending)]
        return sum(leaf.nbytes for leaf in jax.tree.leaves(stacks))

    def commit(self, cost: Cost) -> None:
        """Stores the policies, then the table that points to them, and only then prunes."""
        with self._lock:
            by_shape = collections.defaultdict(list)
            for _ in range(len(self._pending)):
                wave = self._pending.popleft()
                by_shape[jax.tree.structure(wave[2])].append(wave)
            used = int(self.results.table["policy_file"].max(initial=0))
            tables, finished = [], []
            for number, waves in enumerate(by_shape.values(), used + 1):
                members, rows, stacks = zip(*waves, strict=True)
                self._store_policies(number, members, stacks)
                tables.append(self._new_rows(joined(rows), number))
                finished += [member for wave in members for member in wave]
            results = self.results.extended(tables, cost)
            if self.folder:
                results.write(self.folder)
            self.results, self._leg[finished] = results, self._last_leg
            self.prune(finished)

    def _store_policies(
        self, number: int, waves: Sequence[Sequence[int]], stacks: Sequence[Trained]
    ) -> None:
        if self.folder:
            members = [member for wave in waves for member in wave]
            return policies.write(self.folder, number, members, stacks)
        for wave, stack in zip(waves, stacks, strict=True):
            self.policies |= {member: (stack, index) for index, member in enumerate(wave)}

    def _new_rows(self, rows: Table, policy_file: int) -> Table:
        """Drops the rows of earlier legs, which a wave's history repeats."""
        is_new = rows["leg"] > self._leg[rows["member"]]
        rows = {name: column[is_new] for name, column in rows.items()}
        return rows | {"policy_file": np.full(is_new.sum(), policy_file)}

    def _is_finished(self, member: int) -> bool:
        return member < len(self._leg) and self._leg[member] == self._last_leg
