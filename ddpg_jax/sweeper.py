"""One run folder, or its stand-in in memory, trained towards a plan in one call or in several."""

import contextlib
import dataclasses
import functools
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ddpg_jax import memory
from ddpg_jax.axes import DICTS
from ddpg_jax.engine import Engine
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.description import describe
from ddpg_jax.envs.params import Variation
from ddpg_jax.evaluation import Callback
from ddpg_jax.groups import Group, Roster, grouped
from ddpg_jax.placement import available_devices
from ddpg_jax.plan import Plan
from ddpg_jax.policy import Policy
from ddpg_jax.progress import Progress
from ddpg_jax.results import Results, Table
from ddpg_jax.runs import Runs
from ddpg_jax.settings import as_plain, shown
from ddpg_jax.store import folder as run_folder
from ddpg_jax.store.checkpoints import Checkpoints
from ddpg_jax.store.manifest import Manifest
from ddpg_jax.tracking import Curve, Feed
from ddpg_jax.work import Work


@dataclasses.dataclass(frozen=True)
class Options:
    """`sweep`'s, checked. `given` has each environment as the user gave it."""

    given: Mapping[str, Any]
    envs: Mapping[str, StaticEnv]
    callback: Callback | None
    keep_state: bool
    checkpoint_seconds: float
    memory_bytes: float
    dry_run: bool
    quiet: bool
    feeds: Sequence[Feed] = ()


class Sweeper:
    """Holds the folder's lock from its first use until it is closed.

    Attributes:
        stage: In a search, which part of it this is.
    """

    def __init__(self, options: Options, folder: Path | None, stage: str | None = None) -> None:
        self.options, self.folder, self.stage = options, folder, stage
        self.stored: Manifest | None = None
        self._has_trained = False
        self._results, self._policies = Results(), dict[int, tuple[Policy, int]]()
        self._held, self._states = contextlib.ExitStack(), folder

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as held:
            if self.folder and run_folder.is_used(self.folder):
                if not self.options.dry_run:
                    held.enter_context(run_folder.locked(self.folder))
                self.stored, self._results = run_folder.read(self.folder)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def runs(self) -> Runs:
        return Runs(self._about, self._results, self.folder, self._policies)

    def aim(self, plan: Plan) -> None:
        """Checks a plan, against the folder too, and changes nothing."""
        options, about = self.options, Manifest(plan, keep_state=self.options.keep_state)
        if self.stored:
            finished = np.unique(self._results.table["member"])
            about = self.stored.extended(self.folder, plan, options.keep_state, finished)
        if options.feeds and not about.tag:
            about = dataclasses.replace(about, tag=secrets.token_hex(4))
        self._roster, self._covered = Roster(about.plan, options.envs), about.plan.covered_by(plan)
        self._about, self._groups = self._with_digests(about, grouped(self._roster))

    def work(self, leg: int | None = None, wanted: Any = True, together: bool = False) -> Work:
        """What it takes for the `wanted` members to reach the end of a leg, by default the last.

        If they train `together`, they must fit in memory at once, and all go on or none does.
        """
        plan, devices = self._about.plan, available_devices()
        leg = plan.last_leg if leg is None else leg
        unfinished = np.isnan(self._results.scores(len(plan), leg)) & self._covered & wanted
        free = min(memory.free_bytes(devices), self.options.memory_bytes)
        groups = [dataclasses.replace(each, legs=each.legs[: leg + 1]) for each in self._groups]
        self._checkpoints = self._stored_states()
        work = Work.of(
            self._about, groups, unfinished, None if together else self._checkpoints, devices, free
        )
        work.check_room(self.folder)
        if together:
            work.check_fits_at_once()
        return work

    def train(self, work: Work, engine: type[Engine] = Engine) -> bool:
        """Returns whether all of it was done, which a callback can prevent."""
        about, options = self._about, self.options
        scores = self._results.scores(len(about.plan), work.leg)
        progress = Progress(about.plan, scores, work.steps, options.quiet, len(work.members))
        if not self.stage:
            progress.say(work.describe(self.folder))
        elif work.stages:  # A search has many such calls, and the first of its own is the largest.
            text, is_first = (
                work.describe(self.folder),
                self.stage == "search" and not self._has_trained,
            )
            progress.say(f"{self.stage.title()}: {text if is_first else text.splitlines()[0]}")
        self._has_trained = True
        started = work.manifest.with_machine(available_devices()) if work.stages else about
        if self.stored and (work.rounds_differently(about) or started.machines != about.machines):
            progress.say("The versions, devices or memory have changed, so rounding may differ.")
        writer = None
        if self.folder and self._checkpoints:
            if not self.stored:  # Only now, so that a sweep that is refused leaves nothing behind.
                self._held.enter_context(run_folder.claimed(self.folder))
            for message in self._checkpoints.damage:
                progress.say(f"{message} Going on without that checkpoint.")
            writer = run_folder.Writer(
                self.folder, started, self._results, self._checkpoints, work.leg
            )
        self._track_finished()

        listeners = self._callback(), self._track if options.feeds else None
        running = engine(
            work, self._roster, progress, writer, options.checkpoint_seconds, *listeners
        )
        try:
            if work.stages:
                with progress:
                    running.run()
        finally:
            before, cost = self._results, self._results.cost.plus(running.cost)
            self._results = writer.results if writer else before.including(running.tables, cost)
            self._policies |= running.policies
            self.stored = self._about = started.with_copies(running.copies or started.plan.copies)
        return not np.isnan(self._results.scores(len(about.plan), work.leg)[work.members]).any()

    def drop_states(self, members: np.ndarray) -> None:
        if checkpoints := self._stored_states():
            checkpoints.discard(set(np.flatnonzero(members).tolist()))

    def _stored_states(self) -> Checkpoints | None:
        """Without a run folder, halving still has states to put aside, which may exceed memory."""
        if not self._states and self._about.plan.rungs:
            self._states = Path(self._held.enter_context(tempfile.TemporaryDirectory())).resolve()
        return Checkpoints(self._states) if self._states else None

    def _callback(self) -> Callback | None:
        callback = self.options.callback
        return (
            (lambda row: callback({"stage": self.stage, **row}))
            if callback and self.stage
            else callback
        )

    def _track_finished(self) -> None:
        """For a tracker that is new, or that failed."""
        table = self._results.table
        if self.options.feeds and len(table["member"]):
            order = np.argsort(table["member"], kind="stable")
            members, firsts = np.unique(table["member"][order], return_index=True)
            names = table.keys() - {"member", "leg", "policy_file"}
            for member, rows in zip(members.tolist(), np.split(order, firsts[1:]), strict=True):
                self._track([member], {name: table[name][rows][None] for name in names}, True)

    def _track(self, members: Sequence[int], columns: Table, is_whole: bool) -> None:
        for row, member in enumerate(members):
            own = {name: column[row] for name, column in columns.items()}
            name = f"{self.stage or 'member'}-{member}-{self._about.tag}"
            curve = Curve(name, functools.partial(self._settings, member), own, is_whole)
            for feed in self.options.feeds:
                feed.put(curve)

    def _settings(self, member: int) -> dict[str, Any]:
        """Those that it starts with, as scalars."""
        plan = self._about.plan
        index, env, seed = plan.place(member)
        point = plan.point(index, 0)
        settings = plan.configuration(index, point).settings()
        entries = {f"{field}.{k}": x for field in DICTS for k, x in settings.pop(field).items()}
        settings = as_plain(settings | entries | point) | {
            "env": env,
            "seed": seed,
            "member": member,
        }
        return {k: x if isinstance(x, int | float) else shown(x) for k, x in settings.items()}

    def _with_digests(
        self, about: Manifest, groups: Sequence[Group]
    ) -> tuple[Manifest, list[Group]]:
        """Refuses code that the folder did not begin with, and ties programs to today's code."""
        plan, roster, current = about.plan, self._roster, []
        described = {
            name: describe(
                self.options.given[name],
                roster.envs[name],
                Variation.of(roster.prepared(0, name)[1]),
            )
            for name in plan.envs
        }
        about = about.with_environments(self.folder, described)
        for group in groups:
            env, digests = plan.place(group.members[0])[1], group.digests()
            if digests:
                names = " or ".join(map(shown, group.example.config.own_parts().values()))
                about = about.with_program(self.folder, group.name, names, digests)
            salted = group.env.salted((described[env]["programs"], digests))
            current.append(dataclasses.replace(group, env=salted))
        return about, current
