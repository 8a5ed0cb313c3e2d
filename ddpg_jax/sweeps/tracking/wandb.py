"""Weights & Biases: a run for each member, in one group."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import wandb

from ddpg_jax.sweeps.tracking import Curve


class Tracker:
    """Logs to Weights & Biases, keeping a run open for each member that is training."""

    def __init__(self, project: str, folder: Path, group: str | None) -> None:
        # A ledger for each destination, as what went to one has not reached another.
        settings = wandb.setup().settings
        host = str(urlsplit(settings.base_url).hostname)
        self.folder = folder.joinpath("wandb", project, settings.mode, host, settings.entity or "")
        self._project, self._group = project, group
        self._root, self._runs = folder, dict[str, Any]()

    def log(self, curve: Curve, is_first: bool) -> None:
        if curve.name not in self._runs:
            self._runs[curve.name] = wandb.init(
                project=self._project,
                group=self._group,
                id=curve.name,
                name=curve.name,
                config=curve.settings(),
                dir=self._root,
                resume="allow",
                reinit="create_new",  # Beside any run of the user's own.
                settings=wandb.Settings(
                    silent=True, console="off", x_disable_stats=True, x_disable_meta=True
                ),
            )
        for step, values in curve.points():
            self._runs[curve.name].log(values, step=step, commit=True)

    def release(self, name: str) -> None:
        if name in self._runs:
            self._runs.pop(name).finish()

    def close(self) -> None:
        for name in list(self._runs):
            self.release(name)
