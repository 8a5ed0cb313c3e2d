"""Committing finished members: to a run folder, or without one to memory."""

import collections
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.runs.storage import policies, table
from ddpg_jax.runs.storage.checkpoints import Checkpoints
from ddpg_jax.runs.storage.results import Cost, Results, Table, joined


class Writer:
    """Takes waves as they finish, from any thread. The caller holds the folder's lock.

    Attributes:
        policies: Without a folder: for each member, a stack of policies and its place in that.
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
        self.checkpoints, self.policies = checkpoints, dict[int, tuple[Policy, int]]()
        self._pending: collections.deque[tuple[Sequence[int], Table, Policy]] = collections.deque()
        self._last_leg, self._lock = leg, threading.Lock()
        self._leg = np.full(members, -1)
        np.maximum.at(self._leg, results.table["member"], results.table["leg"])
        self.prune(range(members))

    def prune(self, members: Iterable[int]) -> None:
        if self.checkpoints:
            self.checkpoints.prune(members, self._is_finished)

    def add(self, members: Sequence[int], rows: Table, stacked: Policy) -> None:
        """Holds finished members until the next commit."""
        self._pending.append((members, rows, stacked))

    def drop_pending(self) -> None:
        self._pending.clear()

    @property
    def pending_bytes(self) -> int:
        return sum(
            x.nbytes for *_, stacked in list(self._pending) for x in jax.tree.leaves(stacked)
        )

    def commit(self, cost: Cost) -> None:
        """Policies first, then the table that points to them, and only then is anything deleted."""
        with self._lock:
            by_shape = collections.defaultdict(list)
            for _ in range(len(self._pending)):
                wave = self._pending.popleft()
                by_shape[jax.tree.structure(wave[2])].append(wave)
            used = int(self.results.table["policy_file"].max(initial=0))
            tables, finished = [], []
            for number, waves in enumerate(by_shape.values(), used + 1):
                members, rows, stacks = zip(*waves, strict=True)
                self._keep(number, members, stacks)
                tables.append(self._new(joined(rows), number))
                finished += [member for own in members for member in own]
            results = self.results.including(tables, cost)
            if self.folder:
                table.write(self.folder, results)
            self.results, self._leg[finished] = results, self._last_leg
            self.prune(finished)

    def _keep(self, number: int, waves: Sequence[Sequence[int]], stacks: Sequence[Policy]) -> None:
        if self.folder:
            members = [member for wave in waves for member in wave]
            return policies.write(self.folder, number, members, policies.joined(stacks))
        for wave, stack in zip(waves, stacks, strict=True):
            self.policies |= {member: (stack, place) for place, member in enumerate(wave)}

    def _new(self, rows: Table, policy_file: int) -> Table:
        """A wave brings its whole history, of which earlier legs are there already."""
        is_new = rows["leg"] > self._leg[rows["member"]]
        rows = {name: column[is_new] for name, column in rows.items()}
        return rows | {"policy_file": np.full(is_new.sum(), policy_file)}

    def _is_finished(self, member: int) -> bool:
        return member < len(self._leg) and self._leg[member] == self._last_leg
