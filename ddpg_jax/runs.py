"""What a sweep found."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ddpg_jax import agent, envs, keys, snapshot, stats
from ddpg_jax.agent import TrainState
from ddpg_jax.config import Config
from ddpg_jax.envs.params import Variation
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.fields import whole_number
from ddpg_jax.parts import is_part
from ddpg_jax.plan import Plan
from ddpg_jax.playing import evaluate
from ddpg_jax.policy import Policy
from ddpg_jax.results import Cost, Results
from ddpg_jax.settings import shown
from ddpg_jax.store import folder as run_folder
from ddpg_jax.store import policies
from ddpg_jax.store.checkpoints import Checkpoints
from ddpg_jax.store.manifest import Manifest
from ddpg_jax.video import record

if TYPE_CHECKING:
    import pandas as pd

_NOT_IN_CURVES = ("member", "leg", "step", "return", "diverged", "policy_file")


class NoWinnerError(RuntimeError):
    """There is no best configuration to give."""


def load(folder: str | os.PathLike[str], parts: Any = ()) -> "Runs":
    """Opens a run folder, with the members that have finished so far. Runs no code from it.

    Args:
        folder: Written by `sweep` or `Result.save`.
        parts: The run's own actor, losses and so on, in a list or by field. A policy needs the
            actor, and going on needs all.
    """
    about, results = run_folder.read(path := run_folder.path_of(folder))
    stored = [(field, shown(part)) for field, part in about.plan.parts()]
    if isinstance(parts, Mapping):
        given = list(parts.items())
    else:
        listed = parts if isinstance(parts, list | tuple) else [parts]
        if len(set(map(shown, listed))) < len(set(listed)):
            raise InputError("Two parts have one name. Pass a dict by field, as in {'actor': ...}.")
        fields = {part: [f for f, name in stored if name == shown(part)] or [""] for part in listed}
        given = [(field, part) for part in listed for field in fields[part]]
    for field, part in given:
        if (field, shown(part)) not in stored:
            raise unknown_name("part", shown(part), [name for _, name in stored])
    return Runs(about.with_parts(given), results, path)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Runs:
    """A sweep's results. The tables have an `env` column if it has several environments."""

    manifest: Manifest
    _results: Results
    folder: Path | None
    # Without a folder: for each member, a stack of policies and its place in that.
    _policies: Mapping[int, tuple[Policy, int]] = dataclasses.field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return self.manifest.plan

    @property
    def cost(self) -> Cost:
        return self._results.cost

    @property
    def remaining(self) -> int:
        """How many members have yet to finish."""
        last_rows = self._results.last_rows(len(self.plan), len(self.plan.earlier_steps))
        return int((last_rows < 0).sum())

    @functools.cached_property
    def members(self) -> "pd.DataFrame":
        """A row per finished member: `member`, `seed`, swept fields, `final_return`, `diverged`."""
        rows, table = self._results.last_rows(len(self.plan), self._leg), self._results.table
        member = np.flatnonzero(rows >= 0)
        return _frame(
            {
                **self._who(member),
                **self._settings(self.plan.places[0][member]),
                "final_return": table["return"][rows[member]].astype(float),
                "diverged": table["diverged"][rows[member]],
            }
        )

    @functools.cached_property
    def curves(self) -> "pd.DataFrame":
        """A row per member and evaluation: `member`, `seed`, `step`, `return`, the metrics."""
        table = self._results.table
        order = np.argsort(table["member"], kind="stable")
        names = ["step", "return", *sorted(table.keys() - set(_NOT_IN_CURVES))]
        return _frame(self._who(table["member"][order]) | {n: table[n][order] for n in names})

    @functools.cached_property
    def summary(self) -> "pd.DataFrame":
        """A row per configuration, best first, indexed by the number that `config` takes.

        `iqm` is the interquartile mean of the final returns, in which a failed member counts as
        the worst. `iqm_low` and `iqm_high` are its 95% interval, or NaN with too few `seeds`.
        Over several environments, the returns are first normalised by `score_ranges`.
        """
        return self.summarize()

    def summarize(self, ranges: Mapping[str, tuple[float, float]] | None = None) -> "pd.DataFrame":
        """`summary`, given for some environments the returns that are to count as 0 and as 1."""
        scores = self.normalized(ranges)
        return self._summary(scores, stats.ranking(scores))

    @functools.cached_property
    def by_env(self) -> "pd.DataFrame":
        """A row per environment and configuration, like `summary` but in raw returns."""
        import pandas as pd  # Slow to import.

        each = [self.scores[:, [index]] for index in range(len(self.plan.envs))]
        tables = [self._summary(scores, stats.ranking(scores)) for scores in each]
        return pd.concat(tables, keys=self.plan.envs, names=["env", None]).reset_index("env")

    @functools.cached_property
    def score_ranges(self) -> dict[str, tuple[float, float]]:
        """For each environment, the 5th and 95th percentiles of its members' final returns."""
        return {env: stats.usual_range(self.scores[:, i]) for i, env in enumerate(self.plan.envs)}

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """`[configurations, environments, seeds]`: minus infinity if failed, NaN if to come."""
        return self.plan.as_grid(self._results.scores(len(self.plan), self._leg))

    def normalized(self, ranges: Mapping[str, tuple[float, float]] | None = None) -> np.ndarray:
        """`scores` on one scale, with equally many seeds in each environment that has begun."""
        for name, ends in (ranges or {}).items():
            if name not in self.plan.envs:
                raise unknown_name("environment", name, self.plan.envs)
            if np.shape(ends) != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
                raise InputError(f"The range of {name} must rise, as (-200, 0) does; got {ends}.")
        if not ranges and len(self.plan.envs) == 1:
            return self.scores
        lows, highs = np.transpose(list((self.score_ranges | dict(ranges or {})).values()))
        scores = (self.scores - lows[:, None]) / (highs - lows)[:, None]
        if (begun := ~np.isnan(scores).all((0, 2))).any():
            scores = scores[:, begun]
        known = ~np.isnan(scores)
        return np.where(known.cumsum(2) <= known.sum(2).min(1)[:, None, None], scores, np.nan)

    @property
    def best(self) -> Config:
        """The configuration with the highest interquartile mean."""
        return self.config(self.winner)

    @functools.cached_property
    def winner(self) -> int:
        """The index of `best`."""
        scores = self.normalized()
        for index in stats.ranking(scores):
            if np.isfinite(scores[index]).any():
                return int(index)
        all_failed = np.isneginf(scores).any()
        cause = "Every member diverged or had no return" if all_failed else "Too few have finished"
        raise NoWinnerError(f"{cause}, so no configuration is best.")

    @property
    def best_member(self) -> int:
        """Of the best configuration's members, the one with the highest final return."""
        if len(self.plan.envs) > 1:
            raise NoWinnerError("This sweep has several environments, and a best member for each.")
        own = np.flatnonzero(self.plan.places[0] == self.winner)
        return int(own[np.nanargmax(self.scores[self.plan.places][own])])

    def config(self, index: int) -> Config:
        """The configuration that has this index in `summary`."""
        index = whole_number("A configuration's index", index, 0, self.plan.configurations - 1)
        config = self.plan.configuration(index)
        return config.replace(steps=[*self.plan.earlier_steps, config.steps][self._leg])

    def policy(self, member: int) -> Policy:
        """A member's final policy."""
        row = self._row(member)
        if self.folder is not None:
            actor = self.config(self.plan.places[0][int(member)]).actor
            return policies.read(
                self.folder, self._results.table["policy_file"][row], int(member), actor
            )
        stack, index = self._policies[int(member)]
        return jax.tree.map(lambda x: x[index], stack)

    def evaluate(
        self,
        members: Any = None,
        episodes: int = 100,
        seed: int = 0,
        env: Any = None,
    ) -> "pd.DataFrame":
        """Plays episodes that had no part in training or ranking, and gives a row per member.

        Args:
            members: By default, those of the best configuration that did not fail.
            episodes: For each member.
            seed: Another gives other episodes. All members play the same ones.
            env: Needed where `sweep` was not given it by name. Any with the same shapes will do.
        """
        episodes = whole_number("episodes", episodes, 1, 10**6)
        if members is None:
            sound = np.isfinite(self.scores[self.plan.places])
            members = np.flatnonzero(sound & (self.plan.places[0] == self.winner)).tolist()
        members, env = np.atleast_1d(members).tolist(), env and self._given(env)
        returns = np.zeros((len(members), episodes))
        for row, member in enumerate(members):
            resolved, config, _ = self._setting_of(member, env)
            returns[row] = evaluate(
                resolved, self.policy(member), episodes, seed, *Variation.of(config)
            )
        whole, numbers = _frame(dict(enumerate(returns))), np.array(members, int)
        return _frame(
            {
                **self._who(numbers),
                **self._settings(self.plan.places[0][numbers]),
                "return": whole.mean().to_numpy(),
                "standard_error": whole.sem().to_numpy(),
                "episodes": whole.count().to_numpy(),
            }
        )

    def record(
        self,
        file: str | os.PathLike[str],
        member: int | None = None,
        seed: int = 0,
        env: Any = None,
    ) -> None:
        """Writes an episode of a member, by default the best, as a `.gif` or an `.mp4`."""
        member = self.best_member if member is None else member
        resolved, config, _ = self._setting_of(member, env)
        record(resolved, self.policy(member), file, seed, *Variation.of(config))

    def state(self, member: int, env: Any = None) -> TrainState:
        """What `train` needs to go on with a member, if its state was kept."""
        resolved, config, root = self._setting_of(member, env)
        stored = Checkpoints(self.folder).of(int(member)) if self.folder else ()
        if not (finals := [checkpoint for checkpoint in stored if checkpoint.final]):
            raise InputError(f"Member {member} has no stored state. That needs keep_state=True.")
        saved, config = finals[0].read([int(member)]), agent.prepare(resolved, config)
        blank = jax.tree.map(lambda x: x[None], agent.init(resolved, saved.capacity, config, root))
        state = jax.tree.map(lambda x: x[0], snapshot.restore(blank, saved))
        return TrainState(state, saved.steps, saved.cursor)

    def __repr__(self) -> str:
        unfinished = f", {self.remaining:,} members to come" if self.remaining else ""
        return f"Runs({self.plan}{unfinished})"

    @functools.cached_property
    def _leg(self) -> int:
        """After `steps` is raised, the shorter results stand until a member has gone further."""
        legs = self._results.table["leg"]
        return int(legs.max()) if len(legs) else len(self.plan.earlier_steps)

    @functools.cached_property
    def _last_rows(self) -> np.ndarray:
        return self._results.last_rows(len(self.plan))

    def _row(self, member: int) -> int:
        row = self._last_rows[whole_number("member", member, 0, len(self.plan) - 1)]
        if row < 0:
            raise InputError(f"Member {member} has not finished.")
        return row

    def _setting_of(self, member: int, env: Any) -> tuple[envs.StaticEnv, Config, Any]:
        """A member's environment, configuration and root key."""
        self._row(member)
        index, name, seed = self.plan.place(int(member))
        given = {} if env is None else self._given(env)
        env = given.get(name, self.manifest.environments[name]["registered_as"])
        if name not in given and not envs.is_registered(env):
            raise InputError(
                f"Member {member} was trained on {name}, your own code, which a run folder cannot "
                f"rebuild. Pass it as `env`, or to the command as --env MODULE:ATTRIBUTE."
            )
        return envs.resolve(env), self.plan.configuration(index), keys.root_of(seed)

    def _given(self, env: Any) -> dict[str, envs.StaticEnv]:
        """By the sweep's names. A lone environment stands for its only one, whatever its name."""
        given = envs.by_name(env)
        if len(given) == len(self.plan.envs) == 1:
            given = dict(zip(self.plan.envs, given.values(), strict=True))
        for unknown in given.keys() - set(self.plan.envs):
            raise unknown_name("environment", unknown, self.plan.envs)
        return {name: envs.resolve(each) for name, each in given.items()}

    def _summary(self, scores: np.ndarray, ranking: np.ndarray) -> "pd.DataFrame":
        scores = scores[ranking]
        known, strata = ~np.isnan(scores), scores.shape[1]
        pairs = zip(scores, known, strict=True)
        intervals = [stats.interval(own[keep].reshape(strata, -1)) for own, keep in pairs]
        low, high = np.reshape(intervals, (-1, 2)).T
        columns = {
            **self._settings(ranking),
            "seeds": known[:, 0].sum(1),
            "iqm": stats.pooled_iqm(scores),
            "iqm_low": low,
            "iqm_high": high,
            "failure_rate": np.isneginf(scores).sum((1, 2)) / known.sum((1, 2)),
        }
        return _frame(columns).set_axis(ranking)

    def _who(self, member: np.ndarray) -> dict[str, Any]:
        _, env, seed = self.plan.places
        columns = {"member": member, "seed": np.array(self.plan.seeds)[seed[member]]}
        if len(self.plan.envs) > 1:
            columns["env"] = _taken(self.plan.envs, env[member])
        return columns

    def _settings(self, configurations: np.ndarray) -> dict[str, Any]:
        return {
            name: _taken(values, self.plan.value_indices(name, configurations))
            for name, values in self.plan.space.items()
        }


def _taken(values: Sequence[Any], indices: np.ndarray) -> Any:
    return _frame({0: [shown(x) if is_part(x) else x for x in values]})[0].array.take(indices)


def _frame(columns: Mapping[Any, Any]) -> "pd.DataFrame":
    import pandas as pd  # Slow to import.

    return pd.DataFrame(dict(columns))
