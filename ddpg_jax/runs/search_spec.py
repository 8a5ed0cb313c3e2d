"""How a sweep searches: its `search` argument and its ranges, checked and in plain values."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ddpg_jax.config.config import TRACED_FIELDS, Config
from ddpg_jax.config.fields import is_numeric, whole_number
from ddpg_jax.config.parts import is_part
from ddpg_jax.config.settings import as_plain, identity, shown
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.runs import axes

METHODS = ("grid", "random", "sobol", "pbt", "optuna")
# What a folder calls a study or an optimiser of the user's.
CUSTOM = "own"

KINDS = ("uniform", "log_uniform", "integer", "choice")
# A drawn number is rounded to about this fraction of its range's width, so that it can be typed.
_RESOLUTION = 1e-4


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a search may give one hyperparameter, mapped to and from [0, 1].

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

    def from_unit(self, unit: float) -> axes.Setting:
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

    def to_unit(self, value: axes.Setting) -> float:
        """Inverts `from_unit`. A choice or an integer maps to the middle of its bin."""
        low, high = self.values[0], self.values[-1]
        if self.kind == "choice":
            return ([*map(identity, self.values)].index(identity(value)) + 0.5) / len(self.values)
        if self.kind == "integer":
            return (value - low + 0.5) / (high - low + 1)
        if self.kind == "log_uniform":
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)

    def checked(self, name: str, value: object) -> axes.Setting:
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


def _ends(name: str, kind: str, ends: axes.Setting) -> tuple[float, float]:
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


@dataclasses.dataclass(frozen=True)
class Search:
    """A hyperparameter search. docs/search.md explains the methods.

    Attributes:
        ranges: The range of each searched hyperparameter.
        method: One of `METHODS`, or `CUSTOM`.
        trials: How many points of the ranges to try, or 0 for a grid.
        halving: The factor by which each rung of successive halving cuts the trials, or None.
        batch: How many trials an optimiser proposes at a time, or None for the other methods.
        finalists: How many of the best configurations are trained again on fresh seeds.
        final_seeds: The number of those seeds, which choose the winner.
        confirm_seeds: The number of further seeds on which the winner is scored.
        seed: The seed of the search's own random draws.
    """

    ranges: dict[str, Range]
    method: str
    trials: int
    halving: int | None
    batch: int | None
    finalists: int
    final_seeds: int
    confirm_seeds: int
    seed: int

    @classmethod
    def of(cls, options: object, ranges: dict[str, Range]) -> Self:
        """Checks `sweep`'s `search` argument, and fills in the defaults."""
        if not isinstance(options, Mapping):
            example = "{'method': 'sobol', 'trials': 64}"
            cause = f"{next(iter(ranges))} has a range, so " if ranges and options is None else ""
            raise InputError(f"{cause}search must be a dict such as {example}; got {options!r}.")
        keys = [field.name for field in dataclasses.fields(cls) if field.name != "ranges"]
        if "rank_by" in options:
            raise InputError("rank_by belongs beside search, and not inside it.")
        for key in options.keys() - set(keys):
            raise unknown_name("key of search", key, keys)
        method = _method(options.get("method", "sobol" if ranges else "grid"))

        def count(key: str, default: int | None, least: int, most: int = axes.MOST_MEMBERS) -> Any:
            value = options.get(key, default)
            return None if value is default is None else whole_number(key, value, least, most)

        halving = options.get("halving") not in (None, False) or None
        search = cls(
            ranges,
            method,
            trials=count("trials", None, 1) or 0,
            halving=halving and (3 if options["halving"] is True else count("halving", 3, 2)),
            batch=count("batch", 16 if method in ("optuna", CUSTOM) else None, 1),
            finalists=count("finalists", 4, 0),
            final_seeds=count("final_seeds", 8, 1),
            confirm_seeds=count("confirm_seeds", 16, 1),
            seed=count("seed", 0, 0, 2**32 - 1),
        )
        search._check()
        return search

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Inverts `as_json`."""
        ranges = {k: Range(*next(iter(x.items()))) for k, x in as_plain(stored["ranges"]).items()}
        return cls(**{**stored, "ranges": ranges})

    def as_json(self) -> dict[str, Any]:
        """Returns the search as JSON values."""
        return vars(self) | {
            "ranges": {name: {x.kind: x.values} for name, x in self.ranges.items()}
        }

    @property
    def asks(self) -> bool:
        """Whether an optimiser proposes its trials, a batch at a time."""
        return self.method in ("optuna", CUSTOM)

    @property
    def is_competitive(self) -> bool:
        """Whether a member's training depends on the others, so that none can be added later."""
        return self.method == "pbt" or self.halving is not None

    def fresh_runs(self, finalists: int) -> int:
        """Counts the runs per environment that choose among `finalists` and confirm one."""
        finals = finalists * self.final_seeds if finalists > 1 else 0
        return finals + self.confirm_seeds if finalists else 0

    def differences(self, other: Self) -> list[str]:
        """Lists the ways in which `other` is neither this search nor an extension of it."""
        old, new = (search.as_json() | search.ranges for search in (self, other))
        may_change = {"ranges", "finalists", "final_seeds", "confirm_seeds"}
        if other.trials > self.trials and not self.is_competitive:
            may_change.add("trials")
        return [
            f"{name} was {shown(old.get(name))} and is now {shown(new.get(name))}"
            for name in old | new
            if name not in may_change and identity(old.get(name)) != identity(new.get(name))
        ]

    def _check(self) -> None:
        if self.method == "grid" and self.ranges:
            name = next(iter(self.ranges))
            raise InputError(f"A grid takes lists of values, but {name} has a range.")
        if self.method == "grid" and self.trials:
            raise InputError("trials needs a range in space, as in {log_uniform: [1e-4, 1e-2]}.")
        if self.method != "grid" and not self.ranges:
            raise InputError(
                f"The method {self.method} needs a range in space, as in "
                f"{{log_uniform: [1e-4, 1e-2]}}. A list is a grid axis."
            )
        if self.method != "grid" and not self.trials:
            raise InputError("search needs trials, the number of settings to try.")
        if self.batch and not self.asks:
            raise InputError(f"batch is for Optuna and other optimisers, not for {self.method}.")
        if self.halving and (self.asks or self.method == "pbt"):
            raise InputError("halving goes with the methods grid, random and sobol.")
        if self.method == "pbt":
            self._check_pbt()

    def _check_pbt(self) -> None:
        if self.trials < 2:
            raise InputError("Population-based training needs trials of at least 2.")
        for name, range_ in self.ranges.items():
            if name.startswith("env_"):
                raise InputError(
                    f"Population-based training would move {name} to the easiest environment. "
                    f"List its values, as a grid axis."
                )
            if name.partition(".")[0] not in TRACED_FIELDS or None in range_.values:
                raise InputError(
                    f"{name} is structural here, so population-based training cannot change it "
                    f"in a run. List its values, as a grid axis."
                )


def _method(method: object) -> str:
    if hasattr(method, "ask") and hasattr(method, "tell"):
        return CUSTOM
    if method == "halving":
        raise InputError("halving is a key of its own, as in {method: sobol, halving: 3}.")
    if not isinstance(method, str) or method not in METHODS:
        raise unknown_name("search method", method, METHODS)
    return method
