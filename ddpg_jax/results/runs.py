"""`Runs` and `load`: a sweep's winner, and its members' policies and states."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Int

from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.agent.prior import Prior
from ddpg_jax.algorithm.policy import Policy, QFunction, Trained
from ddpg_jax.algorithm.pretrained import Pretrained
from ddpg_jax.backends import keys
from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import whole_number
from ddpg_jax.config.parts import RateSchedule
from ddpg_jax.config.settings import identity, shown
from ddpg_jax.envs.params import Variation
from ddpg_jax.errors import FolderError, InputError, unknown_name
from ddpg_jax.policies.playing import evaluate
from ddpg_jax.policies.video import record
from ddpg_jax.population import snapshot
from ddpg_jax.results import stats
from ddpg_jax.results.tables import Tables, as_column, frame
from ddpg_jax.runs.objective import Objective, RankBy
from ddpg_jax.runs.plan import TRIAL
from ddpg_jax.runs.storage import folder as run_folder
from ddpg_jax.runs.storage import policies
from ddpg_jax.runs.storage.checkpoints import Checkpoints
from ddpg_jax.runs.storage.manifest import MANIFEST_NAME
from ddpg_jax.runs.storage.policies import Which
from ddpg_jax.runs.storage.results import Cost

if TYPE_CHECKING:
    import pandas as pd

# What follows a search, each a sweep of its own in a folder of that name.
STAGES = ("finalists", "winner")


class NoWinnerError(RuntimeError):
    """There is no best configuration to give."""


def load(folder: str | os.PathLike[str], parts: object = (), *, rank_by: RankBy = None) -> "Runs":
    """Opens a run folder, with the members that have finished so far. Runs no code from it.

    Args:
        folder: A folder that `sweep` or `Result.save` wrote.
        parts: The run's custom actor, losses and so on, in a list or a dict by field. A list
            can hold those of several variants. Loading a policy needs its actor, and continuing to
            train needs all of its parts.
        rank_by: Another ranking for a grid than the stored one, as for `sweep`.
    """
    manifest, results = run_folder.read(path := run_folder.path_of(folder))
    stored = [(field, shown(part)) for field, part in manifest.plan.parts()]

    def as_stored(part: object) -> object:
        """A schedule goes by another name as a learning rate than as a plain function."""
        rates = [name for field, name in stored if field.endswith("_lr")]
        return schedule if shown(schedule := RateSchedule.of(part)) in rates else part

    if isinstance(parts, Mapping):
        custom = [(field, as_stored(part)) for field, part in parts.items()]
    else:
        listed = [*map(as_stored, parts if isinstance(parts, list | tuple) else [parts])]
        if len(set(map(shown, listed))) < len(set(listed)):
            raise InputError("Two parts have one name. Pass a dict by field, as in {'actor': ...}.")
        fields = {part: [f for f, name in stored if name == shown(part)] or [""] for part in listed}
        custom = [(field, part) for part in listed for field in fields[part]]
    for field, part in custom:
        if (field, shown(part)) not in stored:
            raise unknown_name("part", shown(part), dict.fromkeys(name for _, name in stored))
    runs = Runs(manifest.with_parts(custom), results, path)
    return runs if rank_by is None else runs.ranked_by(rank_by)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Runs(Tables):
    """A sweep's results: tables, statistics, the winner, and each member's policy.

    `sweep` and `load` return one. It pairs the sweep's `plan`, which says what configuration,
    environment and seed each member has, with the rows of results that were recorded for them. The
    tables are computed when first used. After a search, its finalists and its winner are further
    sweeps, in `stages`.

    Attributes:
        folder: The run folder, or None if the results are only in memory.
    """

    folder: Path | None
    # Without a folder: for each member, the stack that holds it and its index.
    _policies: Mapping[int, tuple[Trained, int]] = dataclasses.field(default_factory=dict)
    _stages: Mapping[str, "Runs"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def stages(self) -> dict[str, "Runs"]:
        """After a search, the sweeps of its `finalists` and of its `winner` on fresh seeds."""
        stages = dict(self._stages)
        for name in STAGES:
            if name not in stages and self.folder and (self.folder / name / MANIFEST_NAME).exists():
                manifest, results = run_folder.read(folder := self.folder / name)
                stage = Runs(manifest.with_parts(self.plan.parts()), results, folder)
                stages[name] = stage._with_objective(self.plan.objective)
        return stages

    def ranked_by(self, rank_by: RankBy) -> "Runs":
        """Returns a grid's results under another ranking. The folder stays as it is."""
        objective = Objective.of(rank_by)
        if self.plan.search and objective != self.plan.objective:
            raise InputError(
                f"This search chose what to train by the {self.plan.objective}, so its results "
                f"cannot be ranked by the {objective}. Give `sweep` that rank_by instead."
            )
        (runs := self._with_objective(objective)).check_curve()
        return runs

    def _with_objective(self, objective: Objective) -> "Runs":
        plan = dataclasses.replace(self.plan, objective=objective)
        return dataclasses.replace(self, manifest=dataclasses.replace(self.manifest, plan=plan))

    @property
    def total_cost(self) -> Cost:
        """The `cost` of the sweep and of its `stages` together."""
        return functools.reduce(Cost.plus, (x.cost for x in self.stages.values()), self.cost)

    @functools.cached_property
    def ranking(self) -> Int[np.ndarray, " ranked"]:
        """The configurations' indices, best first, as in `summary`."""
        return self._finalists_first(self._ranking(self.normalized()))

    def summarize(self, ranges: Mapping[str, tuple[float, float]] | None = None) -> "pd.DataFrame":
        """Returns `summary`, with `ranges` giving the values that count as 0 and 1, by env.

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
        finals = self.stages[STAGES[0]]
        scores = finals.normalized(self._scale)
        return table.assign(p_best=stats.probability_of_best(scores)[finals._ranking(scores)])

    @functools.cached_property
    def shortlist(self) -> list[int]:
        """The configurations that are to be finalists, once the search itself has finished."""
        if not self.plan.search or self._to_search:
            return []
        usable = (int(i) for i in self._search_summary.index if np.isfinite(self.scores[i]).any())
        return list(itertools.islice(usable, self.plan.search.finalists))

    @property
    def has_chosen(self) -> bool:
        """Whether a search has got as far as a winner to confirm."""
        return len(self.shortlist) == 1 or bool((self.finalists.failure_rate < 1).any())

    @property
    def remaining(self) -> int:
        """How many members have yet to finish. For a search, an upper bound over all its stages."""
        search, to_come = self.plan.search, self._to_search
        if not search or not (to_come or self.shortlist) or self.confirmed is not None:
            return to_come
        if len(self.finalists) and not self.has_chosen:
            return 0
        count = min(search.finalists, self.plan.configurations) if to_come else len(self.shortlist)
        return to_come + len(self.plan.envs) * search.fresh_runs(1 if self.has_chosen else count)

    @functools.cached_property
    def confirmed(self) -> "pd.Series | None":
        """The winner's `summary` row on seeds that had no part in choosing it, if there is one."""
        table = self._stage(1, [self.winner]) if self.has_chosen else None
        return None if table is None else table.loc[[self.winner]].iloc[0]

    @property
    def evidence(self) -> tuple["Runs", int]:
        """The sweep whose members give the winner's quoted score, and the winner's index in it."""
        if self.confirmed is None:
            return self, self.winner
        return self.stages[STAGES[1]], self._stage_trials(1)[self._trial(self.winner)]

    @functools.cached_property
    def lineage(self) -> "pd.DataFrame":
        """The winner's hyperparameter schedule under population-based training.

        It has a row per interval: its first `step`, the `configuration` that trained the winner's
        state in it, and that configuration's values.
        """
        plan, schedule = self.plan, self.plan.legs(self.winner, self.plan.envs[0])[-1]
        owners = plan.lineage(self.winner)
        points = [plan.point(owner, generation) for generation, owner in enumerate(owners)]
        steps, rows = list(schedule.eval_steps[: len(owners)]), np.arange(len(points))
        values = {name: as_column([point[name] for point in points], rows) for name in plan.swept}
        return frame({"step": steps, "configuration": owners, **values})

    @property
    def best(self) -> Config:
        """The best configuration, which is the first of `summary`, as in the first environment."""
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
            if self.plan.objective != Objective():
                cause += f", or has no {self.plan.objective.measure}"
        raise NoWinnerError(f"{cause}, so no configuration is best.")

    @property
    def best_member(self) -> int:
        """Of the best configuration's members, the one with the best score."""
        if len(self.plan.envs) > 1:
            raise NoWinnerError("This sweep has several environments, and a best member for each.")
        members = np.flatnonzero(self.plan.config_index == self.winner)
        return int(members[np.nanargmax(self.scores[self.plan.places][members])])

    def policy(self, member: int, which: Which = "last") -> Policy:
        """Returns a member's "last" policy, or its "best": that of its highest evaluation."""
        if which not in ("last", "best"):
            raise unknown_name("policy", which, ("last", "best"))
        if self.folder is None:
            trained = self._in_memory(member)
            return trained.policy if which == "last" else trained.best_policy
        stored = self.folder, self._policy_file(member), int(member)
        if which == "best" and not np.isnan(top := self._results.returns[self._best_rows[member]]):
            if policies.best_return(*stored) != top:
                raise InputError(f"Member {member}'s best policy is from before those were kept.")
            return policies.read(*stored, self._member_config(member).actor, "best")
        return policies.read(*stored, self._member_config(member).actor)

    def q(self, member: int) -> QFunction:
        """Returns a member's last critics, as `Result.q` has them. It needs `keep_critic`."""
        if self.folder is None:
            q = self._in_memory(member).q
        else:
            stored = self.folder, self._policy_file(member), int(member)
            q = policies.read_critic(*stored, self._member_config(member))
        if q is None:
            raise InputError(f"Member {member} has no stored critic. That needs keep_critic=True.")
        return q

    def pretrained(self, member: int) -> Pretrained:
        """Returns as much of a member's learner as is kept, for `init`. It runs no custom code."""
        architecture = self._member_config(member).architecture
        if self.folder is None:
            policy, _, _, q = self._in_memory(member)
            if q is None:
                return Pretrained.of_policy(policy)
            return Pretrained.of_networks(policy, q, architecture)
        stored = self.folder, self._policy_file(member), int(member)
        pretrained = policies.read_pretrained(*stored, architecture)
        if not self.manifest.keep_state:
            return pretrained
        arrays = self._final_state(member).arrays
        learner = {path.removeprefix(".learner"): array[0] for path, array in arrays.items()}
        return pretrained.with_learner(learner, architecture)

    def evaluate(
        self,
        members: Any = None,
        episodes: int = 100,
        seed: int = 0,
        env: object = None,
        which: Which = "last",
    ) -> "pd.DataFrame":
        """Plays episodes that had no part in training or ranking. Returns a row per member.

        Args:
            members: One member's number or several. By default, those of the best configuration
                that did not fail.
            episodes: The number of episodes for each member.
            seed: The seed of the episodes. All members play the same ones.
            env: Where to play: by default the sweep's `eval_env`, or else its environment. It is
                needed if `sweep` was not given that by name. Any with the same shapes will do.
            which: Each member's "last" policy, or its "best".
        """
        episodes = whole_number("episodes", episodes, 1, 10**6)
        if members is None:
            succeeded = np.isfinite(self.scores[self.plan.places])
            members = np.flatnonzero(succeeded & (self.plan.config_index == self.winner)).tolist()
        members, env = np.atleast_1d(members).tolist(), env and self._resolve_envs(env)
        returns = np.zeros((len(members), episodes))
        for row, member in enumerate(members):
            resolved, variation = self._where_to_play(member, env)
            policy = self.policy(member, which)
            returns[row] = evaluate(resolved, policy, episodes, seed, *variation)
        by_episode = frame(dict(enumerate(returns)))
        table = self._member_table(np.array(members, int))
        table["return"] = by_episode.mean(skipna=False).to_numpy()
        table["standard_error"] = by_episode.sem(skipna=False).to_numpy()
        return table.assign(episodes=episodes, broken_episodes=np.isnan(returns).sum(1))

    def record(
        self,
        file: str | os.PathLike[str],
        member: int | None = None,
        seed: int = 0,
        env: object = None,
        which: Which = "last",
    ) -> None:
        """Writes an episode of a member, by default the best, as a `.gif` or an `.mp4`."""
        member = self.best_member if member is None else member
        resolved, variation = self._where_to_play(member, env)
        record(resolved, self.policy(member, which), file, seed, *variation)

    def state(self, member: int, env: object = None) -> agent.TrainState:
        """Returns a member's final state, for `train` to continue. It needs `keep_state`."""
        resolved, config, root = self._member_setup(member, env)
        saved, config = self._final_state(member), agent.prepare(resolved, config)
        has_init = self.plan.place(int(member))[1] in self.manifest.priors.get("init", ())
        new = agent.init(resolved, saved.capacity, config, root, Prior(None, None, has_init))
        blank = jax.tree.map(lambda x: x[None], new)
        state = jax.tree.map(lambda x: x[0], snapshot.restore(blank, saved))
        return agent.TrainState(state.without_records(), saved.steps, saved.cursor)

    def __repr__(self) -> str:
        unfinished = f", {self.remaining:,} members to come" if self.remaining else ""
        return f"Runs({self.plan}{unfinished})"

    @functools.cached_property
    def _search_summary(self) -> "pd.DataFrame":
        """`summary` as it stood before any finals."""
        return super().summarize()

    def _finalists_first(self, indices: Iterable[int]) -> np.ndarray:
        finalists = self.finalists.index if self.plan.search else ()
        return np.array([*dict.fromkeys([*finalists, *indices])], int)

    @property
    def _scale(self) -> dict[str, tuple[float, float]] | None:
        return self.score_ranges if len(self.plan.envs) > 1 else None

    @property
    def _to_search(self) -> int:
        """The unfinished members of the search itself, with trials not yet asked for."""
        plan, search = self.plan, self.plan.search
        unasked = search.trials - len(plan.asked) if search and search.asks and plan.asked else 0
        return super().remaining + (unasked and unasked * len(plan) // len(plan.space[TRIAL]))

    def _stage(self, number: int, wanted: Sequence[int]) -> "pd.DataFrame | None":
        """Returns a stage's summary by this sweep's indices, or None if it is incomplete."""
        plan, stage = self.plan, self.stages.get(STAGES[number])
        if not stage or not plan.search or stage.remaining:
            return None
        cells = stage.plan.cells
        if (
            (stage.plan.envs, stage.plan.config["steps"]) != (plan.envs, plan.config["steps"])
            or any(stage.plan.steps_by_leg(*x)[-1] != plan.steps_by_leg(*x)[-1] for x in cells)
            or len(stage.plan.seeds) < (plan.search.final_seeds, plan.search.confirm_seeds)[number]
            or not self._stage_trials(number).keys() >= set(map(self._trial, wanted))
        ):
            return None
        table = stage.summarize(self._scale).rename(index=self._indices(number, wanted))
        return table.assign(search_iqm=self._search_summary.iqm[table.index])

    def _indices(self, number: int, wanted: Sequence[int]) -> dict[int, int]:
        """Maps a stage's indices to this sweep's. A stage keeps earlier calls' finalists too."""
        places, indices = self._stage_trials(number), dict[int, int]()
        for index in [*wanted, *self._search_summary.index]:
            if len(indices) < len(places) and (trial := self._trial(index)) in places:
                indices.setdefault(places[trial], index)
        return indices

    def _stage_trials(self, number: int) -> dict[Hashable, int]:
        """Maps each trial of a stage to its index there."""
        trials = self.stages[STAGES[number]].plan.space[TRIAL]
        return {identity(trial): index for index, trial in enumerate(trials)}

    def _trial(self, index: int) -> Hashable:
        return identity(self.plan.as_trial(index))

    def _row(self, member: int) -> int:
        row = self._last_rows[whole_number("member", member, 0, len(self.plan) - 1)]
        if row < 0:
            raise InputError(f"Member {member} has not finished.")
        return row

    def _policy_file(self, member: int) -> int:
        return self._results.table["policy_file"][self._row(member)]

    def _member_config(self, member: int) -> Config:
        self._row(member)
        return self.plan.configuration(*self.plan.place(int(member))[:2])

    def _in_memory(self, member: int) -> Trained:
        self._row(member)
        stack, index = self._policies[int(member)]
        return jax.tree.map(lambda x: x[index], stack)

    def _final_state(self, member: int) -> snapshot.Snapshot:
        stored = Checkpoints(self.folder) if self.folder else None
        if not (finals := [x for x in (stored.of(int(member)) if stored else ()) if x.final]):
            if stored and stored.damage:
                raise FolderError(stored.damage[0])
            raise InputError(f"Member {member} has no stored state. That needs keep_state=True.")
        return finals[0].read([int(member)])

    def _member_setup(self, member: int, env: object) -> tuple[envs.StaticEnv, Config, np.ndarray]:
        """A member's environment, configuration and root key."""
        self._row(member)
        index, name, seed = self.plan.place(int(member))
        resolved = self.environment(name, env)
        plan = self.manifest.migrated({name: resolved}).plan
        return resolved, plan.configuration(index, name), keys.root_of(seed)

    def _where_to_play(self, member: int, env: object) -> tuple[envs.StaticEnv, Variation]:
        """The environment and the parameters of a member's evaluations, or `env` in its place."""
        config, name = self._member_config(member), self.plan.place(int(member))[1]
        if name not in self.manifest.eval_envs:
            return self.environment(name, env), Variation.of(config)
        given = {} if env is None else self._resolve_envs(env)
        how = "as `env`, or to the command as --env MODULE:ATTRIBUTE"
        return given.get(name) or envs.resolve(self.eval_env_name(name, how)), Variation({}, {})

    def eval_env_name(self, env: str, how_to_pass: str) -> str:
        """Returns the stored name of an environment's `eval_env`, or asks the user for it."""
        stored = self.manifest.eval_envs[env]
        if not envs.is_registered(stored["registered_as"]):
            raise InputError(
                f"This run was evaluated on {stored['class']}, your own code, which a run folder "
                f"cannot rebuild. Pass it {how_to_pass}."
            )
        return stored["registered_as"]

    def environment(self, name: str, env: object = None) -> envs.StaticEnv:
        """Returns one of the sweep's environments, from `env` or else by its stored name."""
        given = {} if env is None else self._resolve_envs(env)
        found = given.get(name, self.manifest.environments[name]["registered_as"])
        if name not in given and not envs.is_registered(found):
            raise InputError(
                f"This run was trained on {name}, your own code, which a run folder cannot "
                f"rebuild. Pass it as `env`, or to the command as --env MODULE:ATTRIBUTE."
            )
        return envs.resolve(found)

    def _resolve_envs(self, env: object) -> dict[str, envs.StaticEnv]:
        """Resolves `env` by the sweep's names. A lone one stands for the sweep's only one."""
        given = envs.by_name(env)
        if len(given) == len(self.plan.envs) == 1:
            given = dict(zip(self.plan.envs, given.values(), strict=True))
        for unknown in given.keys() - set(self.plan.envs):
            raise unknown_name("environment", unknown, self.plan.envs)
        return {name: envs.resolve(source) for name, source in given.items()}
