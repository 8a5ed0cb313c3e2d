"""The host loop of a sweep: compile, train waves side by side, save and stop when told to."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from ddpg_jax import memory, signals
from ddpg_jax.agent import updates_between
from ddpg_jax.device_wave import DevicePopulation
from ddpg_jax.envs import is_hosted
from ddpg_jax.errors import SimulatorError, counted
from ddpg_jax.evaluation import Callback, score
from ddpg_jax.groups import Roster, layout_of
from ddpg_jax.host_wave import HostPopulation
from ddpg_jax.kernels import MOST_PROGRAMS
from ddpg_jax.plan import Copy
from ddpg_jax.policy import Policy
from ddpg_jax.population import Population, Wave
from ddpg_jax.progress import Progress
from ddpg_jax.results import Cost, Table, rows_of
from ddpg_jax.snapshot import Snapshot
from ddpg_jax.store.files import DamagedError
from ddpg_jax.store.folder import Writer
from ddpg_jax.work import Job, Stage, Work

# Saves are at least this many of their own lengths apart, whatever else is asked for.
SAVE_SPACING = 10
# Finished members wait for others to share a commit: briefly at first, and never longer than this.
_LONGEST_WAIT = 15.0
_MOST_PENDING_BYTES = 2**25
_POLL_SECONDS = 0.25


class Engine:
    """The calling thread compiles each group while workers train the one before."""

    def __init__(
        self,
        work: Work,
        roster: Roster,
        progress: Progress,
        writer: Writer | None,
        checkpoint_seconds: float,
        callback: Callback | None,
        track: Callable[[Sequence[int], Table, bool], None] | None,
    ) -> None:
        """`track` gets members' evaluations, and whether those are their last."""
        self._track = track or (lambda *_: None)
        self._work, self._roster, self._progress, self._writer = work, roster, progress, writer
        self._checkpoint_seconds = checkpoint_seconds
        self._callback, self._callback_lock = callback, threading.Lock()
        self._cost_before = writer.results.cost if writer else Cost()
        self._stopping = False  # Not an Event, whose lock a signal handler could find held.
        self._errors: list[BaseException] = []
        self._lock = threading.Lock()
        self._updates = self._active = 0
        self._compile_seconds = self._train_seconds = self._active_since = 0.0
        # Where there is no writer, finished members stay here.
        self.tables: list[Table] = []
        self.policies: dict[int, tuple[Policy, int]] = {}
        self.copies: Sequence[Copy] = ()

    @property
    def cost(self) -> Cost:
        with self._lock:
            running = time.perf_counter() - self._active_since if self._active else 0
            own = Cost(self._updates, self._compile_seconds, self._train_seconds + running)
        return self._cost_before.plus(own)

    def run(self) -> None:
        """Whatever stops it early, every wave first saves what it can."""
        all_trained = threading.Event()
        with signals.deferred(self._stop):
            with futures.ThreadPoolExecutor(1) as committer:
                if self._writer:
                    committer.submit(self._guarded, self._keep_committing, all_trained)
                try:
                    with futures.ThreadPoolExecutor(self._work.workers) as pool:
                        self._guarded(self._submit_all, pool)
                finally:
                    all_trained.set()
            if self._errors:
                raise self._errors[0]

    def _stop(self) -> None:
        self._stopping = True

    def _guarded(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except BaseException as error:
            self._errors.append(error)
            self._stop()

    def _submit_all(self, pool: futures.Executor) -> None:
        work, workers = self._work, self._work.workers
        submitted: dict[futures.Future[None], Stage] = {}

        def wait_until(most_waves: int, most_bytes: float) -> None:
            while submitted and (
                len(submitted) > most_waves
                or sum(stage.wave_bytes for stage in submitted.values()) > most_bytes
                or len(set(map(id, submitted.values()))) > MOST_PROGRAMS
            ):
                # With a timeout, since a signal that reaches another thread does not wake this one.
                for done in futures.wait(submitted, _POLL_SECONDS, futures.FIRST_COMPLETED).done:
                    del submitted[done]

        for stage in work.stages:
            if self._stopping:
                break
            population = self._compile(stage)
            for job in stage.jobs:
                # A few wait in the pool's queue, so that no worker waits for this thread.
                wait_until(2 * workers - 1, work.budget - stage.wave_bytes)
                if self._stopping:
                    break
                submitted[pool.submit(self._guarded, self._run_job, stage, population, job)] = stage
        wait_until(0, 0)

    def _compile(self, stage: Stage) -> Population:
        group, start = stage.group, time.perf_counter()
        kind = HostPopulation if is_hosted(group.env) else DevicePopulation
        population = kind(group.env, group.schedule, group.example, stage.placement)
        memory.release()
        self._compile_seconds += (seconds := time.perf_counter() - start)
        where = stage.placement.describe(self._work.at_once(stage))
        self._progress.say(
            f"Compiled in {seconds:.1f} s. Training {counted(stage.members, 'member')} on {where}."
        )
        return population

    def _run_job(self, stage: Stage, population: Population, job: Job) -> None:
        if self._stopping:
            return
        with self._counted_as_training(), population.settings():
            wave, schedule = self._start(population, job), stage.group.schedule
            self._progress.add_steps(
                len(job.members) * (wave.step * schedule.num_envs - job.steps_done), 0
            )
            while (rest := self._run_wave(stage, job, wave)) is not None:
                job, start = rest
                wave = population.wave([self._roster[member] for member in job.members], start)

    def _run_wave(self, stage: Stage, job: Job, wave: Wave) -> tuple[Job, Snapshot] | None:
        """If a simulator raises, sets its member aside and gives the others to go on with."""
        with wave:
            try:
                self._train(stage, job, wave)
            except SimulatorError as error:
                steps, culprit = wave.step * stage.group.schedule.num_envs, job.members[error.index]
                error.add_note(f"That stopped member {culprit} at step {steps:,}.")
                self._progress.say(f"{error} {error.__notes__[-1]}")
                self._errors += [error] * (
                    not self._errors
                )  # One, as each holds its wave's arrays.
                if self._writer and steps > job.steps_done:
                    self._writer.save(job.members, wave.snapshot(), layout_of(stage.placement))
                others = [member for member in job.members if member != culprit]
                return (Job(others, ()), wave.snapshot().without(error.index)) if others else None
            if wave.is_done:
                self._finish(stage, job, wave)
        return None

    def _start(self, population: Population, job: Job) -> Wave:
        """From the newest checkpoint that is sound. Any start leads to the same end."""
        members = [self._roster[member] for member in job.members]
        for checkpoint in job.checkpoints:
            try:
                return population.wave(members, checkpoint.read(job.members))
            except DamagedError as error:
                self._progress.say(f"{error} Going back to an earlier state.")
        return population.wave(members)

    def _train(self, stage: Stage, job: Job, wave: Wave) -> None:
        schedule = stage.group.schedule
        saved_step, due = wave.step, time.monotonic() + self._checkpoint_seconds
        if wave.generation:
            self._track(job.members, wave.history(), False)
        plan, assigned = self._roster.plan, None
        indices = plan.places[0][job.members]
        while not wave.is_done:
            stopping, now = self._stopping, time.monotonic()
            if self._writer and wave.step > saved_step and (stopping or now >= due):
                self._writer.save(job.members, wave.snapshot(), layout_of(stage.placement))
                spacing = max(self._checkpoint_seconds, SAVE_SPACING * (time.monotonic() - now))
                saved_step, due = wave.step, time.monotonic() + spacing
            if stopping:
                return
            if plan.is_scheduled(indices[0]) and assigned != wave.generation:
                points = (plan.point(index, wave.generation) for index in indices)
                wave.reassign(list(map(self._roster.changed, job.members, points)))
                assigned = wave.generation
            self._train_chunk(
                stage, job, wave, None if assigned is None else schedule.stops[assigned]
            )

    def _train_chunk(self, stage: Stage, job: Job, wave: Wave, limit: int | None) -> None:
        schedule, count, before = stage.group.schedule, len(job.members), wave.step
        if (columns := wave.train_chunk(limit)) is not None:
            self._announce(job.members, columns)
        updates = count * updates_between(stage.group.example.config, before, wave.step)
        updates *= before >= schedule.warmup
        with self._lock:
            self._updates += updates
        self._progress.add_steps(count * (wave.step - before) * schedule.num_envs, updates)

    def _announce(self, members: Sequence[int], columns: Table) -> None:
        self._progress.set_scores(members, score(columns["return"], columns["diverged"])[:, -1])
        self._track(members, columns, False)
        if self._callback is not None:
            with self._callback_lock:
                for row, column in np.ndindex(columns["step"].shape):
                    values = {name: x[row, column].item() for name, x in columns.items()}
                    if not self._stopping and self._callback({"member": members[row], **values}):
                        self._stop()

    def _finish(self, stage: Stage, job: Job, wave: Wave) -> None:
        history, policy = wave.finished()
        rows = rows_of(job.members, history, [leg.last_step for leg in stage.group.legs])
        if self._work.keeps_state and (store := self._writer or self._work.checkpoints):
            store.save(job.members, wave.snapshot(), layout_of(stage.placement), final=True)
        if self._writer:
            self._writer.add(job.members, rows, policy)
        else:
            is_new = rows["leg"] >= (self._work.leg if self._roster.plan.rungs else 0)
            self.tables.append({name: x[is_new] for name, x in rows.items()})
            self.policies.update({member: (policy, i) for i, member in enumerate(job.members)})
        self._track(job.members, history, True)
        self._progress.add_members(job.members)

    def _keep_committing(self, all_trained: threading.Event) -> None:
        assert self._writer is not None
        started = due = time.monotonic()
        while not all_trained.wait(_POLL_SECONDS):
            now, pending = time.monotonic(), self._writer.pending_bytes
            if pending and (now >= due or pending > _MOST_PENDING_BYTES):
                self._writer.commit(self.cost)
                wait = min(1 + (now - started) / 10, _LONGEST_WAIT, self._checkpoint_seconds)
                due = time.monotonic() + max(wait, SAVE_SPACING * (time.monotonic() - now))
        self._writer.commit(self.cost)

    @contextlib.contextmanager
    def _counted_as_training(self) -> Iterator[None]:
        """Counts the time in which any wave is running."""
        with self._lock:
            if not self._active:
                self._active_since = time.perf_counter()
            self._active += 1
        try:
            yield
        finally:
            with self._lock:
                self._active -= 1
                if not self._active:
                    self._train_seconds += time.perf_counter() - self._active_since
