"""Driving a sweep on the leading process: its run folder, its plan and its results."""

import contextlib
import dataclasses
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float

from ddpg_jax.agent.evaluation import Callback
from ddpg_jax.agent.prior import unused_data_error
from ddpg_jax.algorithm.policy import Trained
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.errors import InputError
from ddpg_jax.population import kernel_choice
from ddpg_jax.population.placement import Placement
from ddpg_jax.results.runs import Runs
from ddpg_jax.runs import growth
from ddpg_jax.runs.objective import MissingCurveError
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
from ddpg_jax.sweeps.groups import Group, check_axes_are_read, grouped, repeats_in_variants
from ddpg_jax.sweeps.options import Options
from ddpg_jax.sweeps.progress import Messages, Progress
from ddpg_jax.sweeps.recorder import Recorder
from ddpg_jax.sweeps.tracking import Curves
from ddpg_jax.sweeps.work import Work


class Sweeper:
    """Trains one run folder, or its stand-in in memory, towards a plan.

    Call `set_plan`, then `work` to find what is left, then `train`. A search repeats these calls.
    The sweeper runs on the leading process, is the only writer of the manifest, and holds the
    folder's lock from its first use until it is closed.

    Attributes:
        stage: In a search, which stage this is: "search", "finalists" or "winner".
        stored: The manifest that the folder holds, or None while the folder is new.
        runs: The current manifest and results, from the first `set_plan` on.
    """

    def __init__(self, options: Options, folder: Path | None, stage: str | None = None) -> None:
        self.options, self.folder, self.stage = options, folder, stage
        self.stored: Manifest | None = None
        self._has_trained = False
        self._explained: set[kernel_choice.KernelChoice] = set()
        self._results, self._policies = Results(), dict[int, tuple[Trained, int]]()
        self._stack = contextlib.ExitStack()
        self._checkpoints: Checkpoints | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self.folder and run_folder.is_used(self.folder):
                if not self.options.dry_run:
                    stack.enter_context(run_folder.locked(self.folder))
                stored, self._results = run_folder.read(self.folder)
                self.stored = stored.migrated(self.options.envs)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def set_plan(self, plan: Plan) -> None:
        """Checks a plan, against the folder too, and makes it the one to train.

        The folder changes only if the plan takes back steps, seeds or variants that are unfinished.
        """
        options, manifest = self.options, Manifest(plan, keep_state=self.options.keep_state)
        withdrawal = self.stored and Withdrawal.of(self.stored, self._results, plan)
        stored, results = withdrawal[:2] if withdrawal else (self.stored, self._results)
        if stored:
            finished = np.unique(results.table["member"])
            manifest = stored.extended(self.folder, plan, options.keep_state, finished)
        if options.keep_critic:
            manifest = dataclasses.replace(manifest, keep_critic=True)
        if options.feeds and not manifest.tag:
            manifest = dataclasses.replace(manifest, tag=secrets.token_hex(4))
        self._covered = growth.covered(manifest.plan, plan)
        self._groups = grouped(manifest.plan, options.envs, options.priors)
        is_used = any(group.prior.data is not None for group in self._groups)
        if options.priors.has_data and not is_used and self.stage in (None, "search"):
            raise unused_data_error()
        check_axes_are_read(manifest.plan, self._groups, is_new=not manifest.environments)
        manifest = options.with_code_recorded(manifest, self._groups, self.folder)
        self.stored, self._results = stored, results
        self.runs = Runs(manifest, results, self.folder, self._policies)
        self.runs.check_curve()
        if withdrawal and self.folder:
            self._withdraw(withdrawal, self.folder)

    def work(
        self, leg: int | None = None, wanted: np.ndarray | bool = True, lockstep: bool = False
    ) -> Work:
        """Returns the work that takes members to the end of a leg.

        Args:
            leg: By default the last.
            wanted: A mask of the members to train. By default all of them.
            lockstep: Whether the members must train together, as in population-based training.
        """
        manifest, plan, machines = self.runs.manifest, self.runs.plan, self.options.machines()
        leg = plan.last_leg if leg is None else leg
        unfinished = np.isnan(self._scores(plan, leg)) & self._covered & wanted
        work = Work(
            plan=plan,
            leg=leg,
            folder=self.folder,
            free=machines.free,
            checkpoint_seconds=self.options.checkpoint_seconds,
            keeps_state=manifest.keep_state or leg < plan.last_leg,
            keeps_critics=manifest.keep_critic,
            lockstep=lockstep,
        )
        stored = self._stored_states()
        work = work.with_jobs(manifest, self._groups, unfinished, stored, machines, self._tiling)
        work.check_room()
        if not self._has_trained:
            for sentence in repeats_in_variants(plan, self._groups):
                Messages(self.options.quiet).say(sentence)
        return work

    def train(self, work: Work, engine: Callable[[Work, Listener], Engine] = Engine) -> bool:
        """Does the work. Returns whether all of it was done, which a callback can prevent."""
        try:
            self._train(work, engine)
            self._results.check_curve(work.plan)
        except MissingCurveError as error:
            self.record(lacks_curve=True)
            if not self.folder:
                raise
            kept = f"{self.folder} keeps its work, and can go on with another rank_by."
            raise InputError(f"{error} {kept}") from None
        return not np.isnan(self._scores(work.plan, work.leg)[work.members]).any()

    def _train(self, work: Work, engine: Callable[[Work, Listener], Engine]) -> None:
        plan, options = work.plan, self.options
        progress = Progress(work, self._scores(plan, work.leg), options.quiet)
        writer = self._begin(work, progress)
        manifest = self.runs.manifest
        curves = Curves(options.feeds, manifest, self.stage or "member")
        if not self._has_trained:
            curves.put_finished(self._results.table)
        try:
            if work.jobs:
                if options.profile and not self._has_trained and self.stage in (None, "search"):
                    progress.say(profiling.record(work.jobs[0], options.profile))
                sent = multiprocess.dispatch(options.processes, work, manifest, self._checkpoints)
                with progress.showing(), sent as processes:
                    recorder = Recorder(processes, work, writer, progress, self._callback(), curves)
                    engine(work, recorder).run()
        finally:
            self._has_trained, self._results = True, writer.results
            self._policies |= writer.policies
            self.runs = dataclasses.replace(self.runs, _results=self._results)

    def record(self, **changes: Any) -> None:
        """Changes fields of the manifest, and writes it to the folder."""
        self.stored = dataclasses.replace(self.runs.manifest, **changes)
        self.runs = dataclasses.replace(self.runs, manifest=self.stored)
        if self.folder:
            self.stored.write(self.folder)

    def drop_states(self, members: Bool[np.ndarray, " members"]) -> None:
        """Deletes the checkpoints of the members in a mask."""
        if checkpoints := self._stored_states():
            checkpoints.discard(np.flatnonzero(members).tolist())

    def _scores(self, plan: Plan, leg: int) -> Float[np.ndarray, " members"]:
        """Returns each member's score at the end of `leg`, or NaN if it has not got there."""
        return self._results.scores(plan, plan.leg_reached(leg))

    def _withdraw(self, withdrawal: Withdrawal, folder: Path) -> None:
        say = Messages(quiet=False).say  # Even a quiet sweep must say where work has moved to.
        if self.options.dry_run:
            say("This would take back unfinished steps, seeds or variants, and move them aside.")
            empty = self._stack.enter_context(tempfile.TemporaryDirectory())
            self._checkpoints = Checkpoints(Path(empty))
        else:
            aside = withdrawal.carry_out(folder)
            say(
                f"Took back unfinished steps, seeds or variants. "
                f"The sweep as it stood can go on in {aside}."
            )
            self._checkpoints = None

    def _tiling(self, group: Group, placed: Placement) -> Tiling | None:
        env, config, device = group.env, group.example.config, placed.devices[0]
        say = Messages(self.options.quiet).say
        if self.options.dry_run:  # It compiles nothing, so it times no kernels.
            choice = kernel_choice.without_trial(env, config, device)
        else:
            choice = kernel_choice.choose(env, config, placed.tile, device, say)
        if choice and choice.reason and choice not in self._explained:
            self._explained.add(choice)
            say(str(choice))
        return choice.tiling if choice else None

    def _begin(self, work: Work, progress: Progress) -> Writer:
        """Prints what the work will take, and prepares the folder for it."""
        manifest, text, checkpoints = self.runs.manifest, work.describe(), self._checkpoints
        if not self.stage:
            progress.say(text)
        elif work.jobs:  # A search has many such calls, of which the first is the largest.
            is_first = self.stage == "search" and not self._has_trained
            progress.say(f"{self.stage.title()}: {text if is_first else text.splitlines()[0]}")
        machines = manifest.with_machine(self.options.machines().name).machines
        has_moved = bool(work.jobs) and machines != manifest.machines
        if self.stored and (work.rounds_differently(manifest) or has_moved):
            progress.say("The versions, devices or memory have changed, so rounding may differ.")
        if self.folder and not self.stored:  # Only now, so that a refused sweep leaves nothing.
            self._stack.enter_context(run_folder.claimed(self.folder))
        placed = {"layouts": work.layouts, "machines": machines} if work.jobs else {}
        self.record(lacks_curve=False, **placed)
        if checkpoints:
            while checkpoints.damage:
                progress.say(f"{checkpoints.damage.pop()} Going on without that checkpoint.")
            checkpoints.clear_leftovers()
            if work.lockstep:
                checkpoints.discard_unshared(range(len(work.plan)))
        return Writer(self.folder, len(work.plan), self._results, checkpoints, work.leg)

    def _stored_states(self) -> Checkpoints | None:
        """Returns the index of checkpoints, if this sweep has any use for them.

        Without a run folder, halving still has states to put aside, which may exceed memory.
        """
        if not self._checkpoints and (self.folder or self.runs.plan.rungs):
            root = self.folder or self._stack.enter_context(tempfile.TemporaryDirectory())
            self._checkpoints = Checkpoints(Path(root).resolve())
        return self._checkpoints

    def _callback(self) -> Callback | None:
        callback = self.options.callback
        if callback and self.stage:
            return lambda row: callback({"stage": self.stage, **row})
        return callback
