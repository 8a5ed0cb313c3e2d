"""From a sweep's evaluations to the curves that trackers take."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ddpg_jax.config.settings import as_plain, shown
from ddpg_jax.runs.axes import DICTS
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Table
from ddpg_jax.sweeps.tracking import Curve, Feed


class Curves:
    def __init__(self, feeds: Sequence[Feed], about: Manifest, prefix: str) -> None:
        self.feeds, self.about, self.prefix = feeds, about, prefix
        self._of_configuration = functools.lru_cache(maxsize=256)(self._scalars)

    def put(self, members: Sequence[int], columns: Table, is_whole: bool) -> None:
        for row, member in enumerate(members if self.feeds else ()):
            own = {name: column[row] for name, column in columns.items()}
            name = f"{self.prefix}-{member}-{self.about.tag}"
            curve = Curve(name, functools.partial(self._settings, member), own, is_whole)
            for feed in self.feeds:
                feed.put(curve)

    def put_finished(self, table: Table) -> None:
        """For a tracker that is new, or that failed."""
        if self.feeds and len(table["member"]):
            order = np.argsort(table["member"], kind="stable")
            members, firsts = np.unique(table["member"][order], return_index=True)
            names = table.keys() - {"member", "leg", "policy_file"}
            for member, rows in zip(members.tolist(), np.split(order, firsts[1:]), strict=True):
                self.put([member], {name: table[name][rows][None] for name in names}, True)

    def _settings(self, member: int) -> dict[str, Any]:
        """Those that it starts with, as scalars."""
        index, env, seed = self.about.plan.place(member)
        return self._of_configuration(index) | {"env": env, "seed": seed, "member": member}

    def _scalars(self, index: int) -> dict[str, Any]:
        point = self.about.plan.point(index, 0)
        settings = self.about.plan.configuration(index, point).settings()
        entries = {f"{field}.{k}": x for field in DICTS for k, x in settings.pop(field).items()}
        settings = as_plain(settings | entries | point)
        return {k: x if isinstance(x, int | float) else shown(x) for k, x in settings.items()}
