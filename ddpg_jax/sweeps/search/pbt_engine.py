"""The engine of population-based training: every wave stays alive, and all move in step."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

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

# Between two chances to save or stop.
_SLICE_SECONDS = 2.0


# Takes the plan, the evaluations so far, the members' last scores and the trials' current values.
Decide = Callable[[Plan, int, np.ndarray, list[Trial]], Iterable[Copy]]


class _Live(NamedTuple):
    job: Job
    wave: Wave


class LockstepEngine(Engine):
    """Keeps every wave in memory, and copies members' states between them after each evaluation.

    A checkpoint is of all members at one step, after any copies that are made there. Every process
    takes the same decisions, from scores that they pool.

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
        with contextlib.ExitStack() as held:
            self._team = held.enter_context(self._listener.team.next_topic())
            compiled = [(self._compile(jobs), jobs) for jobs in self._work.by_population.values()]
            held.enter_context(self._busy())
            self._live = self._start_all([(own, job) for own, jobs in compiled for job in jobs])
            held.callback(self._each, lambda live: live.wave.close())
            for live in self._live:
                live.wave.remembers_divergence = False  # A copy puts an end to it.
                self._take_up(*live)
            self._evolve()

    def _start_all(self, jobs: list[tuple[Population, Job]]) -> list[_Live]:
        """From the newest step at which every member has a sound checkpoint."""
        for start in range(len(jobs[0][1].starts)):
            waves = [self._resumed(population, job, start) for population, job in jobs]
            if all(self._team.pooled(all(waves))):
                return [_Live(x[1], wave) for x, wave in zip(jobs, waves, strict=True) if wave]
            waves.clear()
        return [_Live(job, self._start(own, job._replace(starts=()))) for own, job in jobs]

    def _evolve(self) -> None:
        first, schedule, length = self._live[0].wave, self._live[0].job.group.schedule, 16
        for generation in range(1, first.generation + 1):
            self._breed(generation)
        self._reassign()
        clock = SaveClock(self._work.checkpoint_seconds, first.step)
        while not first.is_done:
            votes = self._team.pooled((self._listener.stopping, clock.is_due, length))
            (stopping, is_due, _), length = np.any(votes, 0), min(vote[2] for vote in votes)
            if clock.is_behind(first.step) and (stopping or is_due):
                with clock.saving(first.step):
                    self._save_all()
            if stopping:
                return
            before, generation, now = first.step, first.generation, time.monotonic()
            self._advance(min(before + length, schedule.stops[generation]))
            pace = (first.step - before) / (time.monotonic() - now)
            length = min(1 + int(pace * _SLICE_SECONDS), 8 * length)
            if first.generation > generation:
                self._copy(self._breed(first.generation))
        self._record(self._copies)
        self._each(lambda live: self._finish(*live))

    def _advance(self, end: int) -> None:
        """A wave whose simulator raises still goes on to `end`, as all must save at one step."""

        def advance(live: _Live) -> None:
            wave, failed_at = live.wave, None
            while wave.step < end or wave.owes_evaluation:
                try:
                    self._train_chunk(*live, end)
                except SimulatorError as error:
                    if failed_at == wave.step:
                        raise
                    self._blame(*live, error)
                    wave.recover()
                    failed_at = wave.step

        self._each(advance)

    def _breed(self, generation: int) -> list[Copy]:
        """Decides the copies after an evaluation. There are none before learning or at the end."""
        schedule, plan = self._live[0].job.group.schedule, self._work.plan
        if not schedule.warmup < schedule.stops[generation - 1] < schedule.last:
            return []
        own, scores = [], np.empty(len(plan))
        for job, wave in self._live:
            history = wave.history()
            own.append((job.members, score(history["return"], history["diverged"])))
        for process in self._team.pooled([(m, x[:, generation - 1]) for m, x in own]):
            for members, theirs in process:
                scores[members] = theirs
        copies = list(self._decide(plan, generation, scores, self._current))
        for copy in copies:
            self._current[copy.target] = copy.values
        self._copies += copies
        return copies

    def _copy(self, copies: list[Copy]) -> None:
        plan, rank = self._work.plan, self._team.rank
        places = {m: (x.wave, i) for x in self._live for i, m in enumerate(x.job.members)}
        owners = {
            m: i % self._all.processes for i, job in enumerate(self._all.jobs) for m in job.members
        }

        def copy_member(source: int, target: int) -> None:
            if owners[source] == owners[target] == rank:
                places[target][0].copy_in(places[target][1], *places[source])
            elif owners[source] != owners[target]:
                sent = self._team.passed(
                    owners[source],
                    owners[target],
                    lambda: places[source][0].snapshot_of(places[source][1]).as_message(),
                )
                if owners[target] == rank:
                    places[target][0].restore_to(places[target][1], Snapshot.from_message(sent))

        members = plan.as_grid(np.arange(len(plan))).astype(int).reshape(plan.configurations, -1)
        for copy in copies:
            for pair in zip(members[copy.source], members[copy.target], strict=True):
                copy_member(*pair)
        self._reassign()

    def _reassign(self) -> None:
        configurations = self._work.plan.places[0]
        for job, wave in self._live:
            wave.reassign(
                [job.group.member(m, self._current[configurations[m]]) for m in job.members]
            )

    def _save_all(self) -> None:
        for live in self._live:
            self._save(*live)
        self._team.pooled(True)
        if not self._team.rank:
            self._tell(events.AllSaved())

    def _each(self, function: Callable[[_Live], Any]) -> None:
        def with_settings(live: _Live) -> None:
            with live.wave.population.settings():
                function(live)

        tasks = [self._pool.submit(with_settings, live) for live in self._live]
        while futures.wait(tasks, WAKE_SECONDS).not_done:
            pass
        for task in tasks:
            task.result()
