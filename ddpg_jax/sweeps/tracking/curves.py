"""From a sweep's evaluations to the curves that trackers take."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ddpg_jax.config.settings import as_plain, shown
from ddpg_jax.population.snapshot import History
from ddpg_jax.runs.axes import DICTS
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Table
from ddpg_jax.sweeps.tracking import Curve, Feed


class Curves:
    """Splits waves' evaluations into a `Curve` for each member, and puts those on every feed."""

    def __init__(self, feeds: Sequence[Feed], manifest: Manifest, prefix: str) -> None:
        self.feeds, self.manifest, self.prefix = feeds, manifest, prefix
        self._of_configuration = functools.lru_cache(maxsize=256)(self._scalars)

    def put(self, members: Sequence[int], columns: History, is_whole: bool) -> None:
        """Sends these members' evaluations, which are their last for now if `is_whole`."""
        for row, member in enumerate(members if self.feeds else ()):
            values = {name: column[row] for name, column in columns.items()}
            name = f"{self.prefix}-{member}-{self.manifest.tag}"
            curve = Curve(name, functools.partial(self._settings, member), values, is_whole)
            for feed in self.feeds:
                feed.put(curve)

    def put_finished(self, table: Table) -> None:
        """Sends the stored results, which a new or failed tracker has not seen."""
        if self.feeds and len(table["member"]):
            order = np.argsort(table["member"], kind="stable")
            members, firsts = np.unique(table["member"][order], return_index=True)
            names = table.keys() - {"member", "leg", "policy_file"}
            for member, rows in zip(members.tolist(), np.split(order, firsts[1:]), strict=True):
                self.put([member], {name: table[name][rows][None] for name in names}, True)

    def _settings(self, member: int) -> dict[str, Any]:
        """Returns the hyperparameters that a member starts with, as scalars."""
        index, env, seed = self.manifest.plan.place(member)
        return self._of_configuration(index) | {"env": env, "seed": seed, "member": member}

    def _scalars(self, index: int) -> dict[str, Any]:
        point = self.manifest.plan.point(index, 0)
        settings = self.manifest.plan.configuration(index, point).settings()
        entries = {f"{field}.{k}": x for field in DICTS for k, x in settings.pop(field).items()}
        settings = as_plain(settings | entries | point)
        return {k: x if isinstance(x, int | float) else shown(x) for k, x in settings.items()}
