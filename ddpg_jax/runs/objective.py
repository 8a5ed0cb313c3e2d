"""What a sweep ranks its members by: its argument `rank_by`, checked."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from ddpg_jax.errors import InputError, unknown_name

RETURN, SUCCESS = "return", "success"

type RankBy = str | Mapping[str, Any] | None


class MissingCurveError(InputError):
    """The curve to rank by does not exist."""


@dataclasses.dataclass(frozen=True)
class Objective:
    """How a member's evaluations become its score, of which higher is always better.

    Attributes:
        curve: The name of the return or of a metric.
        area: Whether to take the curve's mean over training, in place of its last value.
        minimize: Whether lower values are better, so that a score is their negative.
    """

    curve: str = RETURN
    area: bool = False
    minimize: bool = False

    @classmethod
    def of(cls, rank_by: object) -> Self:
        """Checks a curve's name, or a dict of the attributes. None stands for the final return."""
        fields = {"curve": rank_by} if isinstance(rank_by, str) else rank_by
        if not isinstance(fields := {} if fields is None else fields, Mapping):
            example = "{'curve': 'success', 'area': True}"
            raise InputError(f"rank_by must be a name or a dict such as {example}: {rank_by!r}.")
        for key, value in fields.items():
            if key not in cls.__dataclass_fields__:
                raise unknown_name("key of rank_by", key, cls.__dataclass_fields__)
            if key == "curve" and not (isinstance(value, str) and value):
                raise InputError(f"rank_by needs the name of a curve, got {value!r}.")
            if key != "curve" and not isinstance(value, bool):
                raise InputError(f"rank_by's {key} must be true or false, got {value!r}.")
        return cls(**fields)

    def as_argument(self) -> RankBy:
        """Inverts `of`, as briefly as it can."""
        switches = {key: True for key in ("area", "minimize") if getattr(self, key)}
        if switches:
            return {"curve": self.curve, **switches}
        return None if self.curve == RETURN else self.curve

    @property
    def sign(self) -> int:
        """What the curve's values are multiplied by to give scores."""
        return -1 if self.minimize else 1

    def unsigned(self, scores: Any) -> Any:
        """Returns scores in the curve's own units. The sum avoids a negative zero."""
        return self.sign * scores + 0.0

    @property
    def measure(self) -> str:
        """What is measured, in words."""
        return f"mean {self.curve} over training" if self.area else f"final {self.curve}"

    def __str__(self) -> str:
        return f"{'lowest' if self.minimize else 'highest'} {self.measure}"

    def missing_from(self, known: Iterable[str], env: str | None = None) -> MissingCurveError:
        """Returns the error for when there are only the `known` curves."""
        where = f" on {env}" if env else ""
        return MissingCurveError(f"rank_by{where}: {unknown_name('curve', self.curve, known)}")
