"""The ranges that a search draws from. Each maps [0, 1] onto its values, and back."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import is_numeric
from ddpg_jax.config.parts import is_part
from ddpg_jax.config.settings import as_plain, identity, shown
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.runs import axes
from ddpg_jax.runs.axes import Setting

KINDS = ("uniform", "log_uniform", "integer", "choice")
# A drawn number is rounded to about this fraction of its range's width, so that it can be typed.
_RESOLUTION = 1e-4


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a search may give one hyperparameter.

    Attributes:
        kind: One of `KINDS`.
        values: The low and the high end, both included, or else the choices.
    """

    kind: str
    values: Sequence[Any]

    @classmethod
    def of(cls, name: str, spec: Mapping[str, Any]) -> Self:
        """Checks a range such as `{"log_uniform": [1e-5, 1e-2]}`."""
        if len(spec) != 1:
            raise InputError(
                f"{name} needs one of {', '.join(KINDS)}, "
                f"as in {{uniform: [0, 1]}}; got {dict(spec)}."
            )
        ((kind, values),) = spec.items()
        if kind not in KINDS:
            raise unknown_name(f"kind of range for {name}", kind, KINDS)
        if name in ("preset", "steps", "evals", *axes.DICTS):
            raise InputError(f"{name} cannot have a range. A list of values makes it a grid axis.")
        if kind != "choice":
            return cls(kind, _ends(name, kind, as_plain(values)))
        if any(map(is_part, values := axes.axis(name, values))):
            raise InputError(f"{name} has custom parts: list them, as a grid axis.")
        return cls(kind, values)

    def from_unit(self, unit: float) -> Setting:
        """Maps a number in [0, 1] to a value: the quantile function of the range's distribution."""
        low, high = self.values[0], self.values[-1]
        if self.kind in ("choice", "integer"):
            values = self.values if self.kind == "choice" else range(low, high + 1)
            return values[min(int(unit * len(values)), len(values) - 1)]
        if self.kind == "log_uniform":
            value = low * (high / low) ** unit
            width = value * min(math.log(high / low), 1)
        else:
            value, width = low + unit * (high - low), high - low
        return min(max(round(value, -round(math.log10(width * _RESOLUTION))), low), high)

    def to_unit(self, value: Setting) -> float:
        """Inverts `from_unit`. A choice or an integer maps to the middle of its bin."""
        low, high = self.values[0], self.values[-1]
        if self.kind == "choice":
            return ([*map(identity, self.values)].index(identity(value)) + 0.5) / len(self.values)
        if self.kind == "integer":
            return (value - low + 0.5) / (high - low + 1)
        if self.kind == "log_uniform":
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)

    def checked(self, name: str, value: object) -> Setting:
        """Checks a value that an optimiser has proposed, and returns it in plain form."""
        value = axes.setting(name, value)
        if self.kind == "choice":
            fits = identity(value) in map(identity, self.values)
        else:
            fits = isinstance(value, int | float) and self.values[0] <= value <= self.values[1]
        if not fits or (self.kind == "integer" and value % 1):
            raise InputError(f"The optimiser asked for {name}={shown(value)}, outside {self}.")
        return value

    def __str__(self) -> str:
        return f"{self.kind} {shown(tuple(self.values))}"


def _ends(name: str, kind: str, ends: Setting) -> tuple[float, float]:
    is_pair = isinstance(ends, tuple) and len(ends) == 2
    if not is_pair or not all(is_numeric(end) and math.isfinite(end) for end in ends):
        raise InputError(
            f"{name}'s {kind} needs two finite numbers, low and high; got {shown(ends)}."
        )
    low, high = ends
    if not low < high:
        raise InputError(f"{name}'s range needs its low end below its high end, got {shown(ends)}.")
    if kind == "log_uniform" and low <= 0:
        raise InputError(f"{name}'s log_uniform range must lie above zero, got {shown(ends)}.")
    if kind == "integer" and (low % 1 or high % 1):
        raise InputError(f"{name}'s integer range needs whole ends, got {shown(ends)}.")
    for end in ends:
        axes.setting(name, end)
    field = Config.__dataclass_fields__.get(name)
    if kind != "integer" and field and "number" not in field.metadata:
        raise InputError(f"{name} cannot take every number in a range: use integer or choice.")
    return (int(low), int(high)) if kind == "integer" else (float(low), float(high))
