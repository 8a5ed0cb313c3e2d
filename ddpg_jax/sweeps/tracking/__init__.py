"""Sending each member's curve to experiment trackers, on a thread that training never waits for."""

import contextlib
import importlib
import itertools
import queue
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Shaped

from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.errors import require_extra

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


class Tracker(Protocol):
    """An experiment tracker. Its `folder` holds the ledger of what it has been sent."""

    folder: Path

    def log(self, curve: Curve, is_first: bool) -> None:
        """Logs evaluations, and the member's hyperparameters too if `is_first`."""

    def release(self, name: str) -> None:
        """Closes whatever is open for one member."""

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
                if (is_new := curve.columns["step"] > last.get(curve.name, 0)).any():
                    new = {name: column[is_new] for name, column in curve.columns.items()}
                    tracker.log(curve._replace(columns=new), curve.name not in last)
                    last[curve.name] = new["step"][-1]
                    print(curve.name, last[curve.name], file=ledger)
                if curve.is_whole:
                    tracker.release(curve.name)
