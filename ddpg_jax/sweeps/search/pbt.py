"""Population-based training (Jaderberg et al., 2017), and the engine that runs it."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.errors import InputError, SimulatorError
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.population.wave import Population, Wave
from ddpg_jax.results import stats
from ddpg_jax.runs.axes import Setting
from ddpg_jax.runs.plan import TRIAL, Copy, Plan, Trial
from ddpg_jax.runs.search_spec import Range
from ddpg_jax.runs.storage.results import Results, joined, rows_of
from ddpg_jax.sweeps.engine import Engine, SaveClock
from ddpg_jax.sweeps.events import AllSaved, Listener
from ddpg_jax.sweeps.search.method import Method
from ddpg_jax.sweeps.sweeper import Sweeper
from ddpg_jax.sweeps.work import Job, Work

# A perturbation moves a value by this fraction of its range, on that range's scale.
_PERTURBATION = 0.1
_RESAMPLE_PROBABILITY = 0.25

# The time between opportunities to save or stop.
_SLICE_SECONDS = 2.0


class PopulationBased(Method):
    """After each evaluation, the worst trials copy the best and perturb their hyperparameters."""

    def prepare(self, sweeper: Sweeper, plan: Plan) -> Plan:
        plan = super().prepare(sweeper, plan)
        schedules = plan.schedules
        if len({(x.num_envs, x.stops, x.warmup) for x in schedules}) > 1:
            raise InputError(
                "Under population-based training all members move in step, so no axis, preset, "
                "variant or per_env may change steps, num_envs, evals or warmup_steps."
            )
        if not any(stop > schedules[0].warmup for stop in schedules[0].stops[:-1]):
            raise InputError(
                "Population-based training copies at evaluations between the warm-up and the end, "
                "and there are none: raise evals."
            )
        return plan

    def first_work(self, sweeper: Sweeper) -> Work:
        work = sweeper.work(lockstep=True)
        static = {f"extra.{x}" for job in work.jobs for x in job.group.example.config.static_extras}
        for name in sorted(static & self.search.ranges.keys()):
            raise InputError(
                f"{name} is static, so population-based training cannot change it in a run. "
                f"List its values, as a grid axis."
            )
        return work

    def run(self, sweeper: Sweeper, plan: Plan) -> bool:
        work = self.first_work(sweeper)

        def record(made: Sequence[Copy]) -> None:
            sweeper.record(plan=dataclasses.replace(work.plan, copies=tuple(made)))

        return sweeper.train(work, functools.partial(LockstepEngine, record=record))


def follower(work: Work, listener: Listener) -> Engine:
    """Returns the engine with which another process trains what the leader sends."""
    return LockstepEngine(work, listener) if work.lockstep else Engine(work, listener)


def exploit(
    plan: Plan, generation: int, scores: Float[np.ndarray, " members"], current: list[Trial]
) -> Iterator[Copy]:
    """Truncation selection: each trial in the worst quarter copies one in the best quarter.

    Trials compete only within a cell of the grid. The copied hyperparameters are then perturbed.

    Args:
        plan: The search's plan.
        generation: How many evaluations there have been.
        scores: Each member's score at the last of those.
        current: Each configuration's current hyperparameters.
    """
    assert plan.search
    generator = np.random.default_rng([plan.search.seed, generation])
    grid, trials = stats.normalized(plan.as_grid(scores)), len(plan.space[TRIAL])
    for cell in np.arange(plan.configurations).reshape(trials, -1).T:
        ranked, quarter = cell[stats.ranking(grid[cell])].tolist(), max(trials // 4, 1)
        for target in ranked[-quarter:]:
            source = ranked[generator.integers(quarter)]
            draws = generator.random((len(current[source]), 2)).tolist()
            by_name = dict(zip(sorted(current[source]), draws, strict=True))
            values = {
                name: _explore(range_, current[source][name], *by_name[name])
                for name, range_ in plan.search.ranges.items()
            }
            yield Copy(generation, source, target, values)


def _explore(range_: Range, value: Setting, coin: float, unit: float) -> Setting:
    """Perturbs one hyperparameter, given two uniform random numbers."""
    if range_.kind == "choice":
        return range_.from_unit(unit) if coin < _RESAMPLE_PROBABILITY else value
    one_step = 2 * range_.to_unit(range_.values[0]) if range_.kind == "integer" else 0
    step = max(_PERTURBATION, one_step)
    moved = range_.to_unit(value) + (step if coin < 0.5 else -step)
    return range_.from_unit(min(max(moved, 0), 1))


class _Live(NamedTuple):
    job: Job
    wave: Wave


class LockstepEngine(Engine):
    """Keeps every wave in memory, and copies members' states between them after each evaluation.

    A checkpoint is of all members at one step, after any copies that are made there. Every process
    takes the same decisions, from the scores of all.

    Args:
        record: On the leader, gets all the copies that were made, before results are committed.
    """

    def __init__(
        self, work: Work, listener: Listener, record: Callable[[Sequence[Copy]], None] | None = None
    ) -> None:
        super().__init__(work, listener)
        self._record, self._copies = record, list[Copy]()
        self._current = [work.plan.in_ranges(index, 0) for index in range(work.plan.configurations)]

    def _submit_all(self, pool: futures.Executor) -> None:
        self._pool = pool
        with contextlib.ExitStack() as stack:
            self._processes = stack.enter_context(self._listener.processes.next_topic())
            compiled = list(self._compiled())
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
            stops, dues, lengths = zip(*votes, strict=True)
            stopping, is_due, length = any(stops), any(dues), min(lengths)
            if clock.is_behind(first.step) and (stopping or is_due):
                with clock.saving(first.step):
                    self._save_all()
            if stopping:
                return
            before, generation, now = first.step, first.generation, time.monotonic()
            self._advance(min(before + length, schedule.ends[generation]))
            speed = (first.step - before) / (time.monotonic() - now)
            length = min(1 + int(speed * _SLICE_SECONDS), 8 * length)
            if first.generation > generation:
                self._copy(self._decide_copies(first.generation))
        if self._record:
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
        if not schedule.warmup < schedule.ends[generation - 1] < schedule.last:
            return []
        local, step = [], schedule.ends[generation - 1] * schedule.num_envs
        for job, wave in self._live:
            rows = rows_of(job.members, wave.history(), ())
            local.append({name: column[rows["step"] <= step] for name, column in rows.items()})
        results = Results(joined([*itertools.chain(*self._processes.all_gather(local))]))
        results.check_curve(plan)
        scores = results.scores(dataclasses.replace(plan, copies=self._copies), None)
        copies = list(exploit(plan, generation, scores, self._current))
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
            self._emit(AllSaved())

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
