"""The host loop of one process: compile, train waves side by side, save and stop when told to."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures

import jax

from ddpg_jax.agent.update_schedule import updates_between
from ddpg_jax.backends import memory, signals
from ddpg_jax.backends.programs import MOST_PROGRAMS
from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.errors import PeerError, SimulatorError, counted
from ddpg_jax.population.placement import layout_of
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.population.wave import Population, Wave
from ddpg_jax.runs.storage import checkpoint_format
from ddpg_jax.runs.storage.files import DamagedError
from ddpg_jax.sweeps import events
from ddpg_jax.sweeps.events import Listener
from ddpg_jax.sweeps.work import Job, Work

# Saves are at least this many of their own lengths apart, whatever else is asked for.
SAVE_SPACING = 10


class SaveClock:
    """When some members, last saved at `step`, are to be saved again."""

    def __init__(self, seconds: float, step: int) -> None:
        self._seconds, self._step, self._due = seconds, step, time.monotonic() + seconds

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def is_behind(self, step: int) -> bool:
        return step > self._step

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        start = time.monotonic()
        yield
        spacing = max(self._seconds, SAVE_SPACING * (time.monotonic() - start))
        self._step, self._due = step, time.monotonic() + spacing


class Engine:
    """The calling thread compiles each group while workers train the one before."""

    def __init__(self, work: Work, listener: Listener) -> None:
        self._all, self._work = work, work.share(listener.team.rank)
        self._listener, self._tell = listener, listener.hear

    def run(self) -> None:
        """Whatever stops it early, every wave first saves what it can."""
        listener, trained = self._listener, threading.Event()
        with signals.deferred(listener.stop):
            with futures.ThreadPoolExecutor(1) as aside:
                aside.submit(listener.guarding()(listener.attend), trained)
                try:
                    with (
                        futures.ThreadPoolExecutor(self._work.workers) as pool,
                        listener.guarding(),
                    ):
                        self._submit_all(pool)
                finally:
                    trained.set()
            # Otherwise a signal comes first: it says that running again will get further.
            if listener.error and not isinstance(listener.error, PeerError | SimulatorError):
                raise listener.error
        if error := listener.error or listener.members_error:
            raise error

    def _submit_all(self, pool: futures.Executor) -> None:
        work, workers, listener = self._work, self._work.workers, self._listener
        submitted: dict[futures.Future[None], tuple[Job, Population]] = {}

        def wait_until(most_waves: int, most_bytes: float) -> None:
            while submitted and (
                len(submitted) > most_waves
                or sum(job.wave_bytes for job, _ in submitted.values()) > most_bytes
                or len({population for _, population in submitted.values()}) > MOST_PROGRAMS
            ):
                for done in futures.wait(submitted, WAKE_SECONDS, futures.FIRST_COMPLETED).done:
                    del submitted[done]

        for jobs in work.by_population.values():
            if listener.stopping:
                break
            population = self._compile(jobs)
            for job in jobs:
                # A few wait in the pool's queue, so that no worker waits for this thread.
                wait_until(2 * workers - 1, work.budget - job.wave_bytes)
                if listener.stopping:
                    break
                submitted[pool.submit(self._run_job, population, job)] = job, population
        wait_until(0, 0)

    def _compile(self, jobs: Sequence[Job]) -> Population:
        """Compiles the population that these jobs share, and says where it will train."""
        (group, placed, *_), work, start = jobs[0], self._work, time.perf_counter()
        population = group.population(placed)
        memory.release()
        members = sum(len(job.members) for job in self._all.by_population[group, placed])
        at_once = max(min(work.workers, len(jobs), work.budget / jobs[0].wave_bytes), 1)
        where = placed.describe(int(at_once))
        if self._all.processes > 1:
            where += f" in each of {self._all.processes} processes"
        text = f"Training {counted(members, 'member')} on {where}."
        self._listener.compiled(time.perf_counter() - start, text)
        return population

    def _run_job(self, population: Population, job: Job) -> None:
        if self._listener.stopping:
            return
        with self._listener.guarding(), self._busy(), population.settings():
            wave = self._start(population, job)
            self._take_up(job, wave)
            while (rest := self._run_wave(job, wave)) is not None:
                job, start = rest
                wave = population.wave([*map(job.group.member, job.members)], start)

    def _run_wave(self, job: Job, wave: Wave) -> tuple[Job, Snapshot] | None:
        """If a simulator raises, sets its member aside and gives the others to go on with."""
        with wave:
            try:
                self._train(job, wave)
            except SimulatorError as error:
                culprit = self._blame(job, wave, error)
                if wave.step * job.group.schedule.num_envs > job.steps_done:
                    self._save(job, wave)
                others = [member for member in job.members if member != culprit]
                rest = job._replace(members=others, starts=())
                return (rest, wave.snapshot().without(error.index)) if others else None
            if wave.is_done:
                self._finish(job, wave)
        return None

    def _blame(self, job: Job, wave: Wave, error: SimulatorError) -> int:
        steps, culprit = wave.step * job.group.schedule.num_envs, job.members[error.index]
        error.add_note(f"That stopped member {culprit} at step {steps:,}.")
        self._tell(events.Said(f"{error} {error.__notes__[-1]}"))
        self._listener.fail(error, stops=self._work.lockstep)
        return culprit

    def _start(self, population: Population, job: Job) -> Wave:
        """From the newest checkpoints that are sound. Any start leads to the same end."""
        for start in range(len(job.starts)):
            if wave := self._resumed(population, job, start):
                return wave
        return population.wave([*map(job.group.member, job.members)])

    def _resumed(self, population: Population, job: Job, start: int) -> Wave | None:
        try:
            saved = checkpoint_format.read_wave(job.starts[start], job.members)
            return population.wave([*map(job.group.member, job.members)], saved)
        except DamagedError as error:
            self._tell(events.Said(f"{error} Going back to an earlier state."))
            return None

    def _take_up(self, job: Job, wave: Wave) -> None:
        lost = job.steps_done - wave.step * job.group.schedule.num_envs
        self._tell(events.Advanced(-lost * len(job.members), 0))
        if wave.generation:
            self._tell(events.Evaluated(job.members, wave.history(), is_new=False))

    def _train(self, job: Job, wave: Wave) -> None:
        clock = SaveClock(self._work.checkpoint_seconds, wave.step)
        plan, stops, assigned = self._work.plan, job.group.schedule.stops, None
        indices = plan.places[0][job.members]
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
            self._train_chunk(job, wave, None if assigned is None else stops[assigned])

    def _train_chunk(self, job: Job, wave: Wave, limit: int | None) -> None:
        schedule, count, before = job.group.schedule, len(job.members), wave.step
        if (columns := wave.train_chunk(limit)) is not None:
            self._tell(events.Evaluated(job.members, columns, is_new=True))
        updates = count * updates_between(job.group.example.config, before, wave.step)
        updates *= before >= schedule.warmup
        self._tell(events.Advanced(count * (wave.step - before) * schedule.num_envs, updates))

    def _save(self, job: Job, wave: Wave) -> None:
        if self._work.folder and (saver := self._listener.saver):
            saver.save(job.members, wave.snapshot(), layout_of(job.placement), final=False)

    def _finish(self, job: Job, wave: Wave) -> None:
        if self._work.keeps_state and (saver := self._listener.saver):
            saver.save(job.members, wave.snapshot(), layout_of(job.placement), final=True)
        self._tell(events.Finished(job.members, wave.history(), jax.tree.leaves(wave.policies())))

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._tell(events.Busy(1))
        try:
            yield
        finally:
            self._tell(events.Busy(-1))
