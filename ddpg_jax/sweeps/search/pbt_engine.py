"""The engine of population-based training: every wave stays alive, and all move in step."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np

from ddpg_jax.agent.evaluation import score
from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.errors import SimulatorError
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.population.wave import Population, Wave
from ddpg_jax.runs.plan import Copy, Plan, Trial
from ddpg_jax.sweeps import events
from ddpg_jax.sweeps.engine import Engine, SaveClock
from ddpg_jax.sweeps.events import Listener
from ddpg_jax.sweeps.work import Job, Work

# The time between opportunities to save or stop.
_SLICE_SECONDS = 2.0


# Takes the plan, the evaluations so far, the members' last scores and the trials' current values.
Decide = Callable[[Plan, int, np.ndarray, list[Trial]], Iterable[Copy]]


class _Live(NamedTuple):
    job: Job
    wave: Wave


class LockstepEngine(Engine):
    """Keeps every wave in memory, and copies members' states between them after each evaluation.

    A checkpoint is of all members at one step, after any copies that are made there. Every process
    takes the same decisions, from the scores of all.

    Args:
        decide: Gives the copies to make after an evaluation.
        record: Gets all the copies that were made, before the members' results are committed.
    """

    def __init__(
        self,
        work: Work,
        listener: Listener,
        decide: Decide,
        record: Callable[[Sequence[Copy]], None] = lambda _: None,
    ) -> None:
        super().__init__(work, listener)
        self._decide, self._record, self._copies = decide, record, list[Copy]()
        self._current = [work.plan.in_ranges(index, 0) for index in range(work.plan.configurations)]

    def _submit_all(self, pool: futures.Executor) -> None:
        self._pool = pool
        with contextlib.ExitStack() as stack:
            self._processes = stack.enter_context(self._listener.processes.next_topic())
            compiled = [(self._compile(jobs), jobs) for jobs in self._work.by_population.values()]
            stack.enter_context(self._busy())
            self._live = self._start_all([(x, job) for x, jobs in compiled for job in jobs])
            stack.callback(self._for_each_wave, lambda live: live.wave.close())
            for live in self._live:
                live.wave.remembers_divergence = False  # A diverged member recovers by copying.
                self._report_start(*live)
            self._evolve()

    def _start_all(self, jobs: list[tuple[Population, Job]]) -> list[_Live]:
        """Starts from the newest step at which every member's checkpoint is readable."""
        for start in range(len(jobs[0][1].starts)):
            waves = [self._resumed(population, job, start) for population, job in jobs]
            if all(self._processes.all_gather(all(waves))):
                return [_Live(x[1], wave) for x, wave in zip(jobs, waves, strict=True) if wave]
            waves.clear()
        return [_Live(job, job.start(population)) for population, job in jobs]

    def _evolve(self) -> None:
        """Trains all waves in slices, with copies after each evaluation."""
        first, schedule, length = self._live[0].wave, self._live[0].job.group.schedule, 16
        for generation in range(1, first.generation + 1):
            self._decide_copies(generation)
        self._reassign()
        clock = SaveClock(self._work.checkpoint_seconds, first.step)
        while not first.is_done:
            votes = self._processes.all_gather((self._listener.stopping, clock.is_due, length))
            (stopping, is_due, _), length = np.any(votes, 0), min(vote[2] for vote in votes)
            if clock.is_behind(first.step) and (stopping or is_due):
                with clock.saving(first.step):
                    self._save_all()
            if stopping:
                return
            before, generation, now = first.step, first.generation, time.monotonic()
            self._advance(min(before + length, schedule.stops[generation]))
            speed = (first.step - before) / (time.monotonic() - now)
            length = min(1 + int(speed * _SLICE_SECONDS), 8 * length)
            if first.generation > generation:
                self._copy(self._decide_copies(first.generation))
        self._record(self._copies)
        self._for_each_wave(lambda live: self._finish(*live))

    def _advance(self, end: int) -> None:
        """Trains all waves to step `end`.

        A wave whose simulator raises still continues to there, as all must save at one step.
        """

        def advance(live: _Live) -> None:
            wave, failed_at = live.wave, None
            while wave.step < end or wave.needs_evaluation:
                try:
                    self._train_chunk(*live, end)
                except SimulatorError as error:
                    if failed_at == wave.step:
                        raise
                    self._report_error(*live, error)
                    wave.recover()
                    failed_at = wave.step

        self._for_each_wave(advance)

    def _decide_copies(self, generation: int) -> list[Copy]:
        """Decides the copies after an evaluation. There are none before learning or at the end."""
        schedule, plan = self._live[0].job.group.schedule, self._work.plan
        if not schedule.warmup < schedule.stops[generation - 1] < schedule.last:
            return []
        local, scores = [], np.empty(len(plan))
        for job, wave in self._live:
            history = wave.history()
            wave_scores = score(history["return"], history["diverged"])[:, generation - 1]
            local.append((job.members, wave_scores))
        for members, wave_scores in itertools.chain(*self._processes.all_gather(local)):
            scores[members] = wave_scores
        copies = list(self._decide(plan, generation, scores, self._current))
        for copy in copies:
            self._current[copy.target] = copy.values
        self._copies += copies
        return copies

    def _copy(self, copies: list[Copy]) -> None:
        """Copies the states of each seed and environment, between processes where needed."""
        plan, rank, work = self._work.plan, self._processes.rank, self._all_work
        rows = {m: (wave, i) for job, wave in self._live for i, m in enumerate(job.members)}
        owners = {m: i % work.processes for i, job in enumerate(work.jobs) for m in job.members}

        def state_of(member: int) -> Sequence[object]:
            wave, row = rows[member]
            return wave.snapshot_member(row).as_message()

        def copy_member(source: int, target: int) -> None:
            if owners[source] == owners[target] == rank:
                wave, row = rows[target]
                wave.copy_member(row, *rows[source])
            elif owners[source] != owners[target]:
                sent = self._processes.transfer(
                    owners[source], owners[target], lambda: state_of(source)
                )
                if owners[target] == rank:
                    wave, row = rows[target]
                    wave.restore_member(row, Snapshot.from_message(sent))

        members = plan.as_grid(np.arange(len(plan))).astype(int).reshape(plan.configurations, -1)
        for copy in copies:
            for pair in zip(members[copy.source], members[copy.target], strict=True):
                copy_member(*pair)
        self._reassign()

    def _reassign(self) -> None:
        indices = self._work.plan.config_index
        for job, wave in self._live:
            wave.reassign([job.group.member(m, self._current[indices[m]]) for m in job.members])

    def _save_all(self) -> None:
        for live in self._live:
            self._save(*live)
        self._processes.all_gather(True)  # A barrier.
        if not self._processes.rank:
            self._emit(events.AllSaved())

    def _for_each_wave(self, function: Callable[[_Live], object]) -> None:
        """Calls `function` for every wave on the worker threads, and waits for all."""

        def with_settings(live: _Live) -> None:
            with live.wave.population.settings():
                function(live)

        tasks = [self._pool.submit(with_settings, live) for live in self._live]
        while futures.wait(tasks, WAKE_SECONDS).not_done:
            pass
        for task in tasks:
            task.result()
