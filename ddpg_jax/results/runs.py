"""What a sweep found: its winner, and its members as policies and states."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.agent.agent import TrainState
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends import keys
from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import whole_number
from ddpg_jax.config.settings import identity, shown
from ddpg_jax.envs.params import Variation
from ddpg_jax.errors import FolderError, InputError, unknown_name
from ddpg_jax.policies.playing import evaluate
from ddpg_jax.policies.video import record
from ddpg_jax.population import snapshot
from ddpg_jax.results import stats
from ddpg_jax.results.tables import Tables, frame, taken
from ddpg_jax.runs.plan import TRIAL
from ddpg_jax.runs.storage import folder as run_folder
from ddpg_jax.runs.storage import policies
from ddpg_jax.runs.storage.checkpoints import Checkpoints
from ddpg_jax.runs.storage.manifest import NAME
from ddpg_jax.runs.storage.results import Cost

if TYPE_CHECKING:
    import pandas as pd

# What follows a search, each a sweep of its own in a folder of that name.
STAGES = ("finalists", "winner")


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
class Runs(Tables):
    """A sweep's results."""

    folder: Path | None
    # Without a folder: for each member, a stack of policies and its place in that.
    _policies: Mapping[int, tuple[Policy, int]] = dataclasses.field(default_factory=dict)
    _stages: Mapping[str, "Runs"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def stages(self) -> dict[str, "Runs"]:
        """After a search, the sweeps of its `finalists` and of its `winner` on fresh seeds."""
        stages = dict(self._stages)
        for name in STAGES if self.folder else ():
            if name not in stages and self.folder and (self.folder / name / NAME).exists():
                about, results = run_folder.read(self.folder / name)
                stages[name] = Runs(
                    about.with_parts(self.plan.parts()), results, self.folder / name
                )
        return stages

    @property
    def total_cost(self) -> Cost:
        """`cost`, and that of the stages."""
        return functools.reduce(Cost.plus, (x.cost for x in self.stages.values()), self.cost)

    @functools.cached_property
    def ranking(self) -> np.ndarray:
        """The indices of `summary`."""
        return self._finalists_first(self._ranking(self.normalized()))

    def summarize(self, ranges: Mapping[str, tuple[float, float]] | None = None) -> "pd.DataFrame":
        """`summary`, given for some environments the returns that are to count as 0 and as 1.

        A search's finalists lead, in the order of their `finals_iqm` on fresh seeds.
        """
        table = super().summarize(ranges)
        if not len(self.finalists):
            return table
        scale = self.score_ranges | dict(ranges) if ranges else self._scale
        finals = self.stages[STAGES[0]].summarize(scale).iqm
        table = table.assign(finals_iqm=finals.rename(self._indices(0, self.shortlist)))
        return table.loc[self._finalists_first(table.index)]

    @functools.cached_property
    def finalists(self) -> "pd.DataFrame":
        """Like `summary`, for a search's best few on fresh seeds. Empty until they have finished.

        `search_iqm` is the optimistic score that selected each, and `p_best` the probability that
        it is truly the best of them.
        """
        if len(self.shortlist) < 2 or (table := self._stage(0, self.shortlist)) is None:
            return self._search_summary.head(0).assign(search_iqm=[], p_best=[])
        scores = self.stages[STAGES[0]].normalized(self._scale)
        return table.assign(
            p_best=stats.chances_of_best(scores)[self.stages[STAGES[0]]._ranking(scores)]
        )

    @functools.cached_property
    def shortlist(self) -> list[int]:
        """The configurations that are to be finalists, once the search itself has finished."""
        if not self.plan.search or self._to_search:
            return []
        sound = (int(i) for i in self._search_summary.index if np.isfinite(self.scores[i]).any())
        return list(itertools.islice(sound, self.plan.search.finalists))

    @property
    def has_chosen(self) -> bool:
        """Whether a search has got as far as a winner to confirm."""
        return len(self.shortlist) == 1 or bool((self.finalists.failure_rate < 1).any())

    @property
    def remaining(self) -> int:
        """How many members have yet to finish: in a search, at most, and over all its stages."""
        search, to_come = self.plan.search, self._to_search
        if not search or not (to_come or self.shortlist) or self.confirmed is not None:
            return to_come
        finalists = (
            min(search.finalists, self.plan.configurations) if to_come else len(self.shortlist)
        )
        if len(self.finalists) and not self.has_chosen:
            return 0
        fresh = search.fresh_runs(1 if self.has_chosen else finalists)
        return to_come + len(self.plan.envs) * fresh

    @functools.cached_property
    def confirmed(self) -> "pd.Series | None":
        """The winner's row of the same, if it has one, on seeds that had no part in choosing it."""
        table = self._stage(1, [self.winner]) if self.has_chosen else None
        return None if table is None else table.loc[[self.winner]].iloc[0]

    @property
    def evidence(self) -> tuple["Runs", int]:
        """The sweep whose members give the winner's quoted score, and the winner's index in it."""
        if self.confirmed is None:
            return self, self.winner
        return self.stages[STAGES[1]], self._places(1)[self._trial(self.winner)]

    @functools.cached_property
    def lineage(self) -> "pd.DataFrame":
        """From each `step` on, the `configuration` that trained the winner, and its values."""
        plan, schedule = self.plan, self.plan.legs(self.best)[-1]
        owners = plan.lineage(self.winner)
        points = [plan.point(owner, generation) for generation, owner in enumerate(owners)]
        values = {
            name: taken([p[name] for p in points], np.arange(len(points))) for name in plan.swept
        }
        return frame(
            {
                "step": [0, *schedule.eval_steps[: len(owners) - 1]],
                "configuration": owners,
                **values,
            }
        )

    @property
    def best(self) -> Config:
        """The first configuration of `summary`."""
        return self.config(self.winner)

    @functools.cached_property
    def winner(self) -> int:
        """The index of `best`."""
        if len(self.finalists) and not self.has_chosen:
            raise NoWinnerError("Every finalist failed on fresh seeds, so none is best.")
        if np.isfinite(scores := self.normalized()).any():
            return int(self.ranking[0])
        cause = "Too few have finished"
        if np.isneginf(scores).any():
            cause = "Every member diverged or broke an evaluation episode"
        raise NoWinnerError(f"{cause}, so no configuration is best.")

    @property
    def best_member(self) -> int:
        """Of the best configuration's members, the one with the highest final return."""
        if len(self.plan.envs) > 1:
            raise NoWinnerError("This sweep has several environments, and a best member for each.")
        own = np.flatnonzero(self.plan.places[0] == self.winner)
        return int(own[np.nanargmax(self.scores[self.plan.places][own])])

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
        whole, numbers = frame(dict(enumerate(returns))), np.array(members, int)
        return frame(
            {
                **self._who(numbers),
                **self._settings(self.plan.places[0][numbers]),
                "return": whole.mean(skipna=False).to_numpy(),
                "standard_error": whole.sem(skipna=False).to_numpy(),
                "episodes": np.full(len(members), episodes),
                "broken_episodes": np.isnan(returns).sum(1),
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
        stored = Checkpoints(self.folder) if self.folder else None
        if not (finals := [x for x in (stored.of(int(member)) if stored else ()) if x.final]):
            if stored and stored.damage:
                raise FolderError(stored.damage[0])
            raise InputError(f"Member {member} has no stored state. That needs keep_state=True.")
        saved, config = finals[0].read([int(member)]), agent.prepare(resolved, config)
        blank = jax.tree.map(lambda x: x[None], agent.init(resolved, saved.capacity, config, root))
        state = jax.tree.map(lambda x: x[0], snapshot.restore(blank, saved))
        return TrainState(state, saved.steps, saved.cursor)

    def __repr__(self) -> str:
        unfinished = f", {self.remaining:,} members to come" if self.remaining else ""
        return f"Runs({self.plan}{unfinished})"

    @functools.cached_property
    def _search_summary(self) -> "pd.DataFrame":
        """`summary` as it stood before any finals."""
        return super().summarize()

    def _finalists_first(self, indices: Any) -> np.ndarray:
        if not self.plan.search:
            return indices
        return np.array([*dict.fromkeys([*self.finalists.index, *indices])], int)

    @property
    def _scale(self) -> dict[str, tuple[float, float]] | None:
        return self.score_ranges if len(self.plan.envs) > 1 else None

    @property
    def _to_search(self) -> int:
        """The members of the search itself that are to come, those not yet asked for too."""
        plan, search = self.plan, self.plan.search
        unasked = search.trials - len(plan.asked) if search and search.asks and plan.asked else 0
        return super().remaining + (unasked and unasked * len(plan) // len(plan.space[TRIAL]))

    def _stage(self, number: int, wanted: Sequence[int]) -> "pd.DataFrame | None":
        """A stage's summary by this sweep's indices, unless it lags what is now asked of it."""
        plan, stage = self.plan, self.stages.get(STAGES[number])
        if not stage or not plan.search or stage.remaining:
            return None
        if (
            (stage.plan.envs, stage.plan.config["steps"]) != (plan.envs, plan.config["steps"])
            or len(stage.plan.seeds) < (plan.search.final_seeds, plan.search.confirm_seeds)[number]
            or not self._places(number).keys() >= set(map(self._trial, wanted))
        ):
            return None
        table = stage.summarize(self._scale).rename(index=self._indices(number, wanted))
        return table.assign(search_iqm=self._search_summary.iqm[table.index])

    def _indices(self, number: int, wanted: Sequence[int]) -> dict[int, int]:
        """From a stage's indices to this sweep's. It keeps the finalists of earlier calls too."""
        places, indices = self._places(number), dict[int, int]()
        for index in [*wanted, *self._search_summary.index]:
            if len(indices) < len(places) and (trial := self._trial(index)) in places:
                indices.setdefault(places[trial], index)
        return indices

    def _places(self, number: int) -> dict[Hashable, int]:
        trials = self.stages[STAGES[number]].plan.space[TRIAL]
        return {identity(trial): place for place, trial in enumerate(trials)}

    def _trial(self, index: int) -> Hashable:
        return identity(self.plan.as_trial(index))

    def _row(self, member: int) -> int:
        row = self._last_rows[whole_number("member", member, 0, len(self.plan) - 1)]
        if row < 0:
            raise InputError(f"Member {member} has not finished.")
        return row

    def _setting_of(self, member: int, env: Any) -> tuple[envs.StaticEnv, Config, Any]:
        """A member's environment, configuration and root key."""
        self._row(member)
        index, name, seed = self.plan.place(int(member))
        return self.environment(name, env), self.plan.configuration(index), keys.root_of(seed)

    def environment(self, name: str, env: Any = None) -> envs.StaticEnv:
        """From `env` as the user passes it, or else by the name that it was trained with."""
        given = {} if env is None else self._given(env)
        found = given.get(name, self.manifest.environments[name]["registered_as"])
        if name not in given and not envs.is_registered(found):
            raise InputError(
                f"This run was trained on {name}, your own code, which a run folder cannot "
                f"rebuild. Pass it as `env`, or to the command as --env MODULE:ATTRIBUTE."
            )
        return envs.resolve(found)

    def _given(self, env: Any) -> dict[str, envs.StaticEnv]:
        """By the sweep's names. A lone environment stands for its only one, whatever its name."""
        given = envs.by_name(env)
        if len(given) == len(self.plan.envs) == 1:
            given = dict(zip(self.plan.envs, given.values(), strict=True))
        for unknown in given.keys() - set(self.plan.envs):
            raise unknown_name("environment", unknown, self.plan.envs)
        return {name: envs.resolve(each) for name, each in given.items()}
