"""The package's errors, and helpers for their messages."""

import difflib
import importlib.util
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
    """Another process of a sweep raised an error, which a restart would probably meet again."""


class SimulatorError(RuntimeError):
    """A host environment raised an error or returned an invalid value. See `__cause__`.

    Attributes:
        index: The simulator's index in its pool. A wave changes it to the member's index.
        state: From `train`, the state at the last complete step, from which the run can continue.
        policy: From `train`, the policy at that step.
        evaluations: From `train`, the evaluations so far, each as the dict that a callback gets.
    """

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index
        self.state: Any = None
        self.policy: Any = None
        self.evaluations: list[dict[str, Any]] = []


def require_extra(package: str, what: str, extra: str) -> None:
    """Raises `InputError` unless `package` is installed. `what` needs it, and `extra` has it."""
    if not importlib.util.find_spec(package):
        raise InputError(
            f"{what} needs the extra '{extra}'. In ddpg_jax's checkout, run: "
            f"pip install '.[{extra}]'"
        )


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Returns the error for a name that does not exist, which suggests the nearest known one."""
    known = list(known)
    near = difflib.get_close_matches(str(name), known, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known) or 'none'}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 seed" or "1,000 seeds"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
