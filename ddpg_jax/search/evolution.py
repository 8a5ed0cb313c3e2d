"""The engine of population-based training: every wave stays alive, and all move in step."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from ddpg_jax.engine import SAVE_SPACING, Engine
from ddpg_jax.errors import SimulatorError
from ddpg_jax.evaluation import score
from ddpg_jax.groups import layout_of
from ddpg_jax.plan import Copy
from ddpg_jax.population import Population, Wave
from ddpg_jax.search import breeding
from ddpg_jax.store.checkpoints import Joined
from ddpg_jax.store.files import DamagedError
from ddpg_jax.work import Job, Stage

# Between two chances to save or stop.
_SLICE_SECONDS = 2.0


class _Live(NamedTuple):
    stage: Stage
    population: Population
    job: Job
    wave: Wave


class Evolution(Engine):
    """A checkpoint is of all members at one step, after any copies that are made there."""

    def _submit_all(self, pool: futures.Executor) -> None:
        plan = self._roster.plan
        self._current = [plan.in_ranges(index, 0) for index in range(plan.configurations)]
        self._copies: list[Copy] = []
        populations = [self._compile(stage) for stage in self._work.stages]
        with contextlib.ExitStack() as held, self._counted_as_training():
            # A wave keeps to one thread, as a host simulator may need to.
            self._lanes = [
                held.enter_context(futures.ThreadPoolExecutor(1)) for _ in range(self._work.workers)
            ]
            self._live = self._start_all(populations)
            for _, _, job, wave in self._live:
                held.enter_context(wave)
                if wave.generation:
                    self._track(job.members, wave.history(), False)
            self._evolve()

    def _keep_committing(self, all_trained: threading.Event) -> None:
        """Once, since a commit deletes checkpoints that the other members would still need."""
        assert self._writer is not None
        all_trained.wait()
        self._writer.commit(self.cost)

    def _start_all(self, populations: list[Population]) -> list[_Live]:
        """From the newest step at which every member has a sound checkpoint."""
        members, stored = range(len(self._roster.plan)), self._writer and self._writer.checkpoints
        steps = [{each.steps for each in stored.of(m)} if stored else set() for m in members]

        def start(step: int | None) -> list[_Live]:
            everyone = []
            for stage, population in zip(self._work.stages, populations, strict=True):
                for job in stage.jobs:
                    own, saved = [self._roster[member] for member in job.members], None
                    if stored and step:
                        saved = Joined.at(step, job.members, stored).read(job.members)
                    wave = population.wave(own, saved)
                    wave.remembers_divergence = False  # A copy puts an end to it.
                    everyone.append(_Live(stage, population, job, wave))
            return everyone

        for step in sorted(set.intersection(*steps), reverse=True):
            try:
                return start(step)
            except DamagedError as error:
                self._progress.say(f"{error} Going back to an earlier state.")
        return start(None)

    def _evolve(self) -> None:
        first = self._live[0]
        schedule, saved_step, length = first.population.schedule, first.wave.step, 16
        self._progress.add_steps(len(self._roster.plan) * saved_step * schedule.num_envs, 0)
        for generation in range(1, first.wave.generation + 1):
            self._breed(generation)
        self._reassign()
        due = time.monotonic() + self._checkpoint_seconds
        while not first.wave.is_done:
            stopping, now, generation = self._stopping, time.monotonic(), first.wave.generation
            if first.wave.step > saved_step and (stopping or now >= due):
                self._save()
                spacing = max(self._checkpoint_seconds, SAVE_SPACING * (time.monotonic() - now))
                saved_step, due = first.wave.step, time.monotonic() + spacing
            if stopping:
                return
            before, now = first.wave.step, time.monotonic()
            self._advance(min(before + length, schedule.stops[generation]))
            pace = (first.wave.step - before) / (time.monotonic() - now)
            length = min(1 + int(pace * _SLICE_SECONDS), 8 * length)
            if first.wave.generation > generation:
                self._copy(self._breed(first.wave.generation))
        self.copies = self._copies
        if self._writer:
            self._writer.record_copies(self._copies)
        self._each(lambda live: self._finish(live.stage, live.job, live.wave))

    def _advance(self, end: int) -> None:
        def advance(live: _Live) -> None:
            with live.population.settings():
                while live.wave.step < end:
                    self._train_chunk(live.stage, live.job, live.wave, end)

        try:
            self._each(advance)
        except SimulatorError as error:
            error.add_note("That stopped the population, which goes on from its last checkpoint.")
            raise

    def _breed(self, generation: int) -> list[Copy]:
        """Decides the copies after an evaluation. There are none before learning or at the end."""
        schedule, plan = self._live[0].population.schedule, self._roster.plan
        if not schedule.warmup < schedule.stops[generation - 1] < schedule.last:
            return []
        scores = np.empty(len(plan))
        for live in self._live:
            history = live.wave.history()
            scores[live.job.members] = score(history["return"], history["diverged"])[
                :, generation - 1
            ]
        copies = list(breeding.copies(plan, generation, scores, self._current))
        for copy in copies:
            self._current[copy.target] = copy.values
        self._copies += copies
        return copies

    def _copy(self, copies: list[Copy]) -> None:
        plan = self._roster.plan
        places = {m: (x.wave, i) for x in self._live for i, m in enumerate(x.job.members)}
        members = plan.as_grid(np.arange(len(plan))).astype(int).reshape(plan.configurations, -1)
        for copy in copies:
            for source, target in zip(members[copy.source], members[copy.target], strict=True):
                places[target][0].copy_in(places[target][1], *places[source])
        self._reassign()

    def _reassign(self) -> None:
        configurations = self._roster.plan.places[0]
        for _, _, job, wave in self._live:
            wave.reassign(
                [self._roster.changed(m, self._current[configurations[m]]) for m in job.members]
            )

    def _save(self) -> None:
        """Older checkpoints stay until every member has a new one."""
        if writer := self._writer:
            for stage, _, job, wave in self._live:
                writer.checkpoints.save(
                    job.members, wave.snapshot(), layout_of(stage.placement), False
                )
            writer.prune(range(len(self._roster.plan)))

    def _each(self, function: Callable[[_Live], Any]) -> None:
        lanes = self._lanes
        tasks = [lanes[i % len(lanes)].submit(function, live) for i, live in enumerate(self._live)]
        while futures.wait(tasks, _SLICE_SECONDS / 8).not_done:  # A signal would not wake a wait.
            pass
        for task in tasks:
            task.result()
