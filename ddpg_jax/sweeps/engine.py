"""The host loop of one process: it compiles, trains waves side by side, saves and stops."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures

import jax

from ddpg_jax.agent.schedule import updates_between
from ddpg_jax.backends import signals
from ddpg_jax.backends.programs import MOST_PROGRAMS
from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.errors import PeerError, SimulatorError, counted
from ddpg_jax.population.placement import layout_of
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.population.wave import Population, Wave
from ddpg_jax.runs.storage import checkpoints
from ddpg_jax.runs.storage.files import DamagedError
from ddpg_jax.sweeps import compiling, events
from ddpg_jax.sweeps.work import Job, Work

# The time between saves is at least this many times as long as a save takes.
SAVE_SPACING = 10


class SaveClock:
    """Decides when some members, last saved at `step`, are to be saved again."""

    def __init__(self, seconds: float, step: int) -> None:
        self._seconds, self._step, self._due = seconds, step, time.monotonic() + seconds

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def is_behind(self, step: int) -> bool:
        """Returns whether the members have trained since their last save."""
        return step > self._step

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Times a save at `step`, and schedules the next one."""
        start = time.monotonic()
        yield
        spacing = max(self._seconds, SAVE_SPACING * (time.monotonic() - start))
        self._step, self._due = step, time.monotonic() + spacing


class Engine:
    """Trains this process's share of some `Work`, and reports to a `Listener` in events.

    The calling thread has the groups compiled, several at a time, while worker threads train those
    that are ready.
    """

    def __init__(self, work: Work, listener: events.Listener) -> None:
        self._all_work, self._work = work, work.share(listener.processes.rank)
        self._listener, self._emit = listener, listener.handle

    def run(self) -> None:
        """Trains every job. Whatever stops it early, every wave first saves what it can."""
        listener, trained = self._listener, threading.Event()
        with signals.deferred(listener.stop):
            with futures.ThreadPoolExecutor(1) as listener_thread:
                listener_thread.submit(listener.catching_errors()(listener.serve), trained)
                try:
                    with (
                        futures.ThreadPoolExecutor(self._work.workers) as pool,
                        listener.catching_errors(),
                    ):
                        self._submit_all(pool)
                finally:
                    trained.set()
            # For other errors a signal takes precedence: it says that a rerun will get further.
            if listener.error and not isinstance(listener.error, PeerError | SimulatorError):
                raise listener.error
        if error := listener.error or listener.members_error:
            raise error

    def _submit_all(self, pool: futures.Executor) -> None:
        work, workers, listener = self._work, self._work.workers, self._listener
        submitted: dict[futures.Future[None], tuple[Job, Population]] = {}

        def wait_until(max_waves: int, max_bytes: float) -> None:
            while submitted and (
                len(submitted) > max_waves
                or sum(job.wave_bytes for job, _ in submitted.values()) > max_bytes
                or len({population for _, population in submitted.values()}) > MOST_PROGRAMS
            ):
                for done in futures.wait(submitted, WAKE_SECONDS, futures.FIRST_COMPLETED).done:
                    del submitted[done]

        with contextlib.closing(self._compiled(lambda: listener.stopping)) as compiled:
            for population, jobs in compiled:
                for job in jobs:
                    # A few wait in the pool's queue, so that no worker waits for this thread.
                    wait_until(2 * workers - 1, work.budget - job.wave_bytes)
                    if listener.stopping:
                        break
                    submitted[pool.submit(self._run_job, population, job)] = job, population
        wait_until(0, 0)

    def _compiled(
        self, is_stopping: Callable[[], bool] = lambda: False
    ) -> Generator[tuple[Population, Sequence[Job]], None, None]:
        """Yields each population with the jobs that share it, and says where they will train."""
        by_population = self._work.by_population
        with contextlib.closing(compiling.populations([*by_population], is_stopping)) as compiled:
            for (population, seconds), jobs in zip(compiled, by_population.values(), strict=False):
                self._listener.compiled(seconds, self._describe(jobs))
                yield population, jobs

    def _describe(self, jobs: Sequence[Job]) -> str:
        (group, placed, *_), work = jobs[0], self._work
        members = sum(len(job.members) for job in self._all_work.by_population[group, placed])
        at_once = max(min(work.workers, len(jobs), work.budget / jobs[0].wave_bytes), 1)
        where = placed.describe(int(at_once))
        if self._all_work.processes > 1:
            where += f" in each of {self._all_work.processes} processes"
        return f"Training {counted(members, 'member')} on {where}."

    def _run_job(self, population: Population, job: Job) -> None:
        if self._listener.stopping:
            return
        with self._listener.catching_errors(), self._busy(), population.settings():
            wave = self._start(population, job)
            self._report_start(job, wave)
            while (rest := self._run_wave(job, wave)) is not None:
                job, start = rest
                wave = job.start(population, start)

    def _run_wave(self, job: Job, wave: Wave) -> tuple[Job, Snapshot] | None:
        """Trains a wave. If a simulator raises, returns the job and state of the others."""
        with wave:
            try:
                self._train(job, wave)
            except SimulatorError as error:
                culprit = self._report_error(job, wave, error)
                if wave.step * job.group.schedule.num_envs > job.steps_done:
                    self._save(job, wave)
                others = [member for member in job.members if member != culprit]
                rest = job._replace(members=others, starts=())
                return (rest, wave.snapshot().without(error.index)) if others else None
            if wave.is_done:
                self._finish(job, wave)
        return None

    def _report_error(self, job: Job, wave: Wave, error: SimulatorError) -> int:
        """Reports a simulator's error, and returns the member that it belongs to."""
        steps, culprit = wave.step * job.group.schedule.num_envs, job.members[error.index]
        error.add_note(f"That stopped member {culprit} at step {steps:,}.")
        self._emit(events.Logged(f"{error} {error.__notes__[-1]}"))
        self._listener.fail(error, stops=self._work.lockstep)
        return culprit

    def _start(self, population: Population, job: Job) -> Wave:
        """Starts from the newest readable checkpoints. Any start leads to the same result."""
        for start in range(len(job.starts)):
            if wave := self._resumed(population, job, start):
                return wave
        return job.start(population)

    def _resumed(self, population: Population, job: Job, start: int) -> Wave | None:
        try:
            saved = checkpoints.read_wave(job.starts[start], job.members, job.group.replay_shapes)
            return job.start(population, saved)
        except DamagedError as error:
            self._emit(events.Logged(f"{error} Going back to an earlier state."))
            return None

    def _report_start(self, job: Job, wave: Wave) -> None:
        """Reports any steps lost to damaged checkpoints, and the evaluations restored."""
        lost = job.steps_done - wave.step * job.group.schedule.num_envs
        self._emit(events.Advanced(-lost * len(job.members), 0))
        if history := wave.history():
            self._emit(events.Evaluated(job.members, history, is_new=False))

    def _train(self, job: Job, wave: Wave) -> None:
        clock = SaveClock(self._work.checkpoint_seconds, wave.step)
        plan, ends, assigned = self._work.plan, job.group.schedule.ends, None
        indices = plan.config_index[job.members]
        while not wave.is_done:
            stopping = self._listener.stopping
            if clock.is_behind(wave.step) and (stopping or clock.is_due):
                with clock.saving(wave.step):
                    self._save(job, wave)
            if stopping:
                return
            if plan.is_scheduled(indices[0]) and assigned != wave.generation:
                points = (plan.point(index, wave.generation) for index in indices)
                wave.reassign(list(map(job.group.member, job.members, points)))
                assigned = wave.generation
            self._train_chunk(job, wave, None if assigned is None else ends[assigned])

    def _train_chunk(self, job: Job, wave: Wave, limit: int | None) -> None:
        schedule, count, before = job.group.schedule, len(job.members), wave.step
        if (columns := wave.train_chunk(limit)) is not None:
            self._emit(events.Evaluated(job.members, columns, is_new=True))
        config, is_learning = job.group.example.config, before >= schedule.warmup
        updates = count * updates_between(config, before, wave.step) if is_learning else 0
        self._emit(events.Advanced(count * (wave.step - before) * schedule.num_envs, updates))

    def _save(self, job: Job, wave: Wave, final: bool = False) -> None:
        # Without a run folder, only halving's states at a rung are of any use.
        if (final or self._work.folder) and (saver := self._listener.saver):
            saver.save(job.members, wave.snapshot(), layout_of(job.placement), final)

    def _finish(self, job: Job, wave: Wave) -> None:
        if self._work.keeps_state:
            self._save(job, wave, final=True)
        trained = jax.tree.leaves(wave.trained(self._work.keeps_critics))
        self._emit(events.Finished(job.members, wave.history(), trained))

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._emit(events.Busy(1))
        try:
            yield
        finally:
            self._emit(events.Busy(-1))
