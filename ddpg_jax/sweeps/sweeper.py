"""One run folder, or its stand-in in memory, trained towards a plan in one call or in several."""

import contextlib
import dataclasses
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from ddpg_jax.agent.evaluation import Callback
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.population import kernel_choice
from ddpg_jax.population.placement import Placement
from ddpg_jax.results.runs import Runs
from ddpg_jax.runs import growth
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage import folder as run_folder
from ddpg_jax.runs.storage.checkpoints import Checkpoints
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Results
from ddpg_jax.runs.storage.withdrawal import Withdrawal
from ddpg_jax.runs.storage.writer import Writer
from ddpg_jax.sweeps import multiprocess, profiling
from ddpg_jax.sweeps.engine import Engine
from ddpg_jax.sweeps.events import Listener
from ddpg_jax.sweeps.groups import Group, check_axes_are_read, grouped
from ddpg_jax.sweeps.options import Options
from ddpg_jax.sweeps.progress import Messages, Progress
from ddpg_jax.sweeps.recorder import Recorder
from ddpg_jax.sweeps.tracking.curves import Curves
from ddpg_jax.sweeps.work import Work


class Sweeper:
    """Runs on the leading process, and holds the folder's lock from its first use until closed.

    Attributes:
        stage: In a search, which part of it this is.
    """

    def __init__(self, options: Options, folder: Path | None, stage: str | None = None) -> None:
        self.options, self.folder, self.stage = options, folder, stage
        self.stored: Manifest | None = None
        self._has_trained = False
        self._explained: set[kernel_choice.KernelChoice] = set()
        self._results, self._policies = Results(), dict[int, tuple[Policy, int]]()
        self._held = contextlib.ExitStack()
        self._checkpoints: Checkpoints | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as held:
            if self.folder and run_folder.is_used(self.folder):
                if not self.options.dry_run:
                    held.enter_context(run_folder.locked(self.folder))
                stored, self._results = run_folder.read(self.folder)
                self.stored = stored.migrated(self.options.envs)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def runs(self) -> Runs:
        return Runs(self._manifest, self._results, self.folder, self._policies)

    def aim(self, plan: Plan) -> None:
        """Checks a plan, against the folder too. Only one that takes a change back alters that."""
        options, manifest = self.options, Manifest(plan, keep_state=self.options.keep_state)
        withdrawal = self.stored and Withdrawal.of(self.stored, self._results, plan)
        stored, results = withdrawal[:2] if withdrawal else (self.stored, self._results)
        if stored:
            finished = np.unique(results.table["member"])
            manifest = stored.extended(self.folder, plan, options.keep_state, finished)
        if options.feeds and not manifest.tag:
            manifest = dataclasses.replace(manifest, tag=secrets.token_hex(4))
        self._covered = growth.covered(manifest.plan, plan)
        self._groups = grouped(manifest.plan, options.envs)
        check_axes_are_read(manifest.plan, self._groups, is_new=not manifest.environments)
        self._manifest = options.with_code_recorded(manifest, self._groups, self.folder)
        self.stored, self._results = stored, results
        if withdrawal and self.folder:
            self._withdraw(withdrawal, self.folder)

    def work(
        self, leg: int | None = None, wanted: np.ndarray | bool = True, lockstep: bool = False
    ) -> Work:
        """What it takes for the `wanted` members to reach the end of a leg, by default the last."""
        manifest, plan, machines = self._manifest, self._manifest.plan, self.options.machines()
        leg = plan.last_leg if leg is None else leg
        unfinished = np.isnan(self._results.scores(len(plan), leg)) & self._covered & wanted
        work = Work(
            plan=plan,
            leg=leg,
            folder=self.folder,
            free=machines.free,
            checkpoint_seconds=self.options.checkpoint_seconds,
            keeps_state=manifest.keep_state or leg < plan.last_leg,
            lockstep=lockstep,
        ).planned(manifest, self._groups, unfinished, self._stored_states(), machines, self._tiling)
        work.check_room()
        return work

    def train(self, work: Work, engine: Callable[[Work, Listener], Engine] = Engine) -> bool:
        """Does the work. Returns whether all of it was done, which a callback can prevent."""
        plan, options = work.plan, self.options
        scores = self._results.scores(len(plan), work.leg)
        progress = Progress(plan, scores, work.steps, options.quiet, len(work.members))
        writer = self._begin(work, progress)
        curves = Curves(options.feeds, self._manifest, self.stage or "member")
        if not self._has_trained:
            curves.put_finished(self._results.table)
        try:
            if work.jobs:
                if options.profile and not self._has_trained and self.stage in (None, "search"):
                    progress.say(profiling.record(work.jobs[0], options.profile))
                order = multiprocess.ordered(options.team, work, self._manifest, self._checkpoints)
                with progress, order as team:
                    recorder = Recorder(team, work, writer, progress, self._callback(), curves.put)
                    engine(work, recorder).run()
        finally:
            self._has_trained, self._results = True, writer.results
            self._policies |= writer.policies
        return not np.isnan(self._results.scores(len(plan), work.leg)[work.members]).any()

    def record(self, **changes: Any) -> None:
        """Changes fields of the manifest, and writes it to the folder."""
        self.stored = self._manifest = dataclasses.replace(self._manifest, **changes)
        if self.folder:
            self._manifest.write(self.folder)

    def drop_states(self, members: np.ndarray) -> None:
        if checkpoints := self._stored_states():
            checkpoints.discard(np.flatnonzero(members).tolist())

    def _withdraw(self, withdrawal: Withdrawal, folder: Path) -> None:
        say = Messages(quiet=False).say  # Nobody must be left to wonder where their work went.
        if self.options.dry_run:
            say("This would take back unfinished steps or seeds, and move their work aside.")
            empty = self._held.enter_context(tempfile.TemporaryDirectory())
            self._checkpoints = Checkpoints(Path(empty))
        else:
            aside = withdrawal.carry_out(folder)
            say(f"Took back unfinished steps or seeds. The sweep as it stood can go on in {aside}.")
            self._checkpoints = None

    def _tiling(self, group: Group, placed: Placement) -> Tiling | None:
        env, config, device = group.env, group.example.config, placed.devices[0]
        say = Messages(self.options.quiet).say
        if self.options.dry_run:  # It compiles nothing, so it tries nothing on the card.
            choice = kernel_choice.without_trial(env, config, device)
        else:
            choice = kernel_choice.choose(env, config, placed.tile, device, say)
        if choice and choice.reason and choice not in self._explained:
            self._explained.add(choice)
            say(str(choice))
        return choice.tiling if choice else None

    def _begin(self, work: Work, progress: Progress) -> Writer:
        """Says what the work will take, and readies the folder for it."""
        manifest, text, checkpoints = self._manifest, work.describe(), self._checkpoints
        if not self.stage:
            progress.say(text)
        elif work.jobs:  # A search has many such calls, and the first of its own is the largest.
            is_first = self.stage == "search" and not self._has_trained
            progress.say(f"{self.stage.title()}: {text if is_first else text.splitlines()[0]}")
        machines = manifest.with_machine(self.options.machines().name).machines
        has_moved = bool(work.jobs) and machines != manifest.machines
        if self.stored and (work.rounds_differently(manifest) or has_moved):
            progress.say("The versions, devices or memory have changed, so rounding may differ.")
        if self.folder and not self.stored:  # Only now, so that a refused sweep leaves nothing.
            self._held.enter_context(run_folder.claimed(self.folder))
        self.record(**{"layouts": work.layouts, "machines": machines} if work.jobs else {})
        if checkpoints:
            while checkpoints.damage:
                progress.say(f"{checkpoints.damage.pop()} Going on without that checkpoint.")
            checkpoints.clear_leftovers()
            if work.lockstep:
                checkpoints.discard_unshared(range(len(work.plan)))
        return Writer(self.folder, len(work.plan), self._results, checkpoints, work.leg)

    def _stored_states(self) -> Checkpoints | None:
        """Without a run folder, halving still has states to put aside, which may exceed memory."""
        if not self._checkpoints and (self.folder or self._manifest.plan.rungs):
            place = self.folder or self._held.enter_context(tempfile.TemporaryDirectory())
            self._checkpoints = Checkpoints(Path(place).resolve())
        return self._checkpoints

    def _callback(self) -> Callback | None:
        callback = self.options.callback
        if callback and self.stage:
            return lambda row: callback({"stage": self.stage, **row})
        return callback
