"""What a sweep found."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ddpg_jax import stats
from ddpg_jax.config import Config, whole_number
from ddpg_jax.grid import setting
from ddpg_jax.policy import Policy
from ddpg_jax.population import Finished
from ddpg_jax.schedule import Schedule

if TYPE_CHECKING:
    import pandas as pd


class Cost(NamedTuple):
    """Updates summed over members, and wall time. Training includes set-up and evaluation."""

    updates: int
    compile_seconds: float
    train_seconds: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Runs:
    """A sweep's results. Members are numbered by configuration first, then by seed."""

    configs: Sequence[Config]
    seeds: Sequence[int]
    swept: Sequence[str]
    cost: Cost
    _finished: Sequence[Finished]

    @functools.cached_property
    def members(self) -> "pd.DataFrame":
        """A row per member: `member`, `seed`, swept fields, `final_return`, `diverged`."""
        histories = [member.evaluations for member in self._finished]
        return _frame(
            {
                "member": np.arange(len(self._finished)),
                "seed": np.tile(self.seeds, len(self.configs)),
                **self._settings(repeats=len(self.seeds)),
                "final_return": np.array([h.mean_return[-1] for h in histories], float),
                "diverged": np.array([h.diverged for h in histories]),
            }
        )

    @functools.cached_property
    def curves(self) -> "pd.DataFrame":
        """A row per member and evaluation: `member`, `seed`, `step`, `return`, the metrics."""
        histories = [member.evaluations for member in self._finished]
        steps = [Schedule.of(config).eval_steps for config in self.configs]
        member = np.repeat(np.arange(len(histories)), [len(h.mean_return) for h in histories])
        return _frame(
            {
                "member": member,
                "seed": np.asarray(self.seeds)[member % len(self.seeds)],
                "step": np.concatenate([np.tile(each, len(self.seeds)) for each in steps]),
                "return": np.concatenate([h.mean_return for h in histories]),
                **{
                    name: np.concatenate([h.metrics[name] for h in histories])
                    for name in histories[0].metrics
                },
            }
        )

    @functools.cached_property
    def summary(self) -> "pd.DataFrame":
        """A row per configuration, best first, indexed by its place in `configs`.

        `iqm` is the interquartile mean of the final returns, in which a diverged member counts as
        the worst; `iqm_low` and `iqm_high` are its 95% interval.
        """
        low, high = np.transpose([stats.interval(scores) for scores in self._scores])
        columns = {
            **self._settings(repeats=1),
            "seeds": len(self.seeds),
            "iqm": stats.interquartile_mean(self._scores),
            "iqm_low": low,
            "iqm_high": high,
            "failure_rate": np.isneginf(self._scores).mean(1),
        }
        return _frame(columns).iloc[self._ranking]

    @property
    def best(self) -> Config:
        """The configuration with the highest interquartile mean."""
        if np.isneginf(self._scores).all():
            raise RuntimeError("Every member diverged or had no return, so none is best.")
        return self.configs[self._ranking[0]]

    def policy(self, member: int) -> Policy:
        """A member's final policy."""
        return self._finished[whole_number("member", member, 0, len(self._finished) - 1)].policy

    def __repr__(self) -> str:
        return f"Runs({len(self.configs)} configurations x {len(self.seeds)} seeds)"

    @functools.cached_property
    def _scores(self) -> np.ndarray:
        """`[configurations, seeds]`."""
        return np.reshape([member.score for member in self._finished], (len(self.configs), -1))

    @functools.cached_property
    def _ranking(self) -> np.ndarray:
        failures = np.isneginf(self._scores).sum(1)
        return np.lexsort([failures, -stats.interquartile_mean(self._scores)])

    def _settings(self, repeats: int) -> dict[str, list[Any]]:
        return {
            name: [setting(config, name) for config in self.configs for _ in range(repeats)]
            for name in self.swept
        }


def _frame(columns: dict[str, Any]) -> "pd.DataFrame":
    import pandas as pd  # Slow to import.

    return pd.DataFrame(columns)
