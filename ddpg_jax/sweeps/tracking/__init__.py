"""Sending each member's curve to experiment trackers, on a thread that training never waits for."""

import contextlib
import functools
import importlib
import itertools
import math
import queue
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Shaped

from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.config.settings import as_plain, shown
from ddpg_jax.errors import require_extra
from ddpg_jax.population.snapshot import History
from ddpg_jax.runs.axes import dotted
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Table

_LEDGER = "logged.txt"


class Curve(NamedTuple):
    """Some evaluations of one member.

    Attributes:
        name: The member's name, which is the same in every process and unique to the sweep.
        settings: Returns its hyperparameters, as scalars.
        columns: The evaluations' values, by name.
        is_whole: Whether these are its last evaluations for now.
    """

    name: str
    settings: Callable[[], dict[str, Any]]
    columns: dict[str, Shaped[np.ndarray, " evals"]]
    is_whole: bool

    def points(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yields each step with its values. A metric that was not measured there is left out."""
        columns = {name: column.tolist() for name, column in self.columns.items()}
        for row, step in enumerate(columns.pop("step")):
            values = {name: float(column[row]) for name, column in columns.items()}
            yield step, {k: x for k, x in values.items() if k == "return" or not math.isnan(x)}


class Tracker(Protocol):
    """An experiment tracker. Its `folder` holds the ledger of what it has been sent."""

    folder: Path

    def log(self, curve: Curve, is_first: bool) -> None:
        """Logs evaluations, and the member's hyperparameters too if `is_first`."""

    def release(self, name: str) -> None:
        """Closes whatever is open for one member, which by default is nothing."""

    def close(self) -> None:
        """Closes everything."""


class Feed:
    """A queue and a thread that pass curves to one tracker.

    A ledger on disk records what was sent, so that a resumed sweep logs only new evaluations.
    """

    def __init__(self, library: str, *args: object) -> None:
        """`args` are those of that library's `Tracker`."""
        require_extra(library, f"Logging to {library}", library)
        self._curves: queue.SimpleQueue[Curve | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(library, args), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._curves.put(None)
        while self._thread.is_alive():
            self._thread.join(WAKE_SECONDS)

    def put(self, curve: Curve) -> None:
        """Queues a curve, unless logging has failed."""
        if self._thread.is_alive():
            self._curves.put(curve)

    def _run(self, library: str, args: Iterable[object]) -> None:
        curves = iter(self._curves.get, None)
        try:
            # Only once there is a curve, as its folder may lie in a run folder yet to be made.
            for first in curves:
                module = importlib.import_module(f"{__name__}.{library}")
                with contextlib.closing(module.Tracker(*args)) as tracker:
                    self._pass_on(tracker, itertools.chain([first], curves))
        except Exception as error:
            message = (
                f"Logging to {library} has stopped, and training goes on: {type(error).__name__}: "
                f"{error}. The same sweep on its folder will log the rest."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _pass_on(self, tracker: Tracker, curves: Iterable[Curve]) -> None:
        tracker.folder.mkdir(parents=True, exist_ok=True)
        with (tracker.folder / _LEDGER).open("a+", buffering=1) as ledger:
            ledger.seek(0)
            entries = (line.rpartition(" ") for line in ledger if line.endswith("\n"))
            last = {name: int(step) for name, _, step in entries}
            for curve in curves:
                if (is_new := curve.columns["step"] > last.get(curve.name, -1)).any():
                    new = {name: column[is_new] for name, column in curve.columns.items()}
                    tracker.log(curve._replace(columns=new), curve.name not in last)
                    last[curve.name] = new["step"][-1]
                    print(curve.name, last[curve.name], file=ledger)
                if curve.is_whole:
                    tracker.release(curve.name)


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
        return self._of_configuration(index, env) | {"env": env, "seed": seed, "member": member}

    def _scalars(self, index: int, env: str) -> dict[str, Any]:
        point = self.manifest.plan.point(index, 0)
        settings = dotted(self.manifest.plan.configuration(index, env, point).settings())
        settings = as_plain(settings | point)
        return {k: x if isinstance(x, int | float) else shown(x) for k, x in settings.items()}
