"""The errors that a user is meant to read."""

import difflib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """A configuration, environment or argument that cannot be used. The message says why."""


class FolderError(InputError):
    """A run folder that cannot be used as asked. The message names it."""


class StorageError(OSError):
    """A run folder could not be written. What it held before is intact."""


class PeerError(RuntimeError):
    """Another process of a sweep has died or stopped. What was saved is intact."""


class PeerRaisedError(PeerError):
    """It stopped for an error of its own, which it would probably meet again."""


class SimulatorError(RuntimeError):
    """A host environment raised or gave what it must not, and that error is this one's cause.

    Attributes:
        index: Of the simulator in its pool, and once it leaves a wave, of the member in that.
        state: If it was in `train`, the run up to its last whole step, to go on from.
        policy: Likewise, the policy at that step.
        evaluations: Likewise, those so far, each as the dict that a callback gets.
    """

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index
        self.state: Any = None
        self.policy: Any = None
        self.evaluations: list[dict[str, Any]] = []


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f"{what} needs the extra '{extra}'. In ddpg_jax's checkout, run: pip install '.[{extra}]'"
    )


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """An error for a name that does not exist, suggesting the nearest one that does."""
    known = list(known)
    near = difflib.get_close_matches(str(name), known, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known) or 'none'}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
