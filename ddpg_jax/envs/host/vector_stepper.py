"""Stepping ready-made vector environments, of which each member has one."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent import futures

import numpy as np

from ddpg_jax.envs.host.closing import OpenEnvs, SimulatorThread
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.simulators import ObservationReader, numbers_in
from ddpg_jax.envs.host.stepper import (
    NO_TRANSITION,
    Actions,
    Failures,
    Outcome,
    Records,
    Start,
    Stepper,
)
from ddpg_jax.envs.host.vector import VectorSimulator
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError


def check_vector(task: Task, num_envs: int | None = None) -> None:
    """If the environment is a vector, refuses a task or a `num_envs` that it cannot serve."""
    assert isinstance(task.env, HostEnvironment)
    if not (size := task.env.vector_size):
        return
    if num_envs not in (None, size):
        raise InputError(
            f"This vector has {size} environments, and num_envs is {num_envs}. Set num_envs={size}."
        )
    if task.framing.action_repeat > 1 or task.variation.env_ranges:
        raise InputError(
            "A vector environment takes neither action_repeat nor env_ranges, since its "
            "environments are made and stepped together. Pass a function that makes one of them."
        )


class VectorStepper(Stepper):
    """Gives each run of `width` slots the first environments of a vector.

    A vector steps all of its environments or none, so a slot that is left out of a step loses its
    episode. One that fails is made again at its next reset.
    """

    def __init__(
        self, task: Task, records: Records, thread: SimulatorThread, width: int, rendering: bool
    ) -> None:
        super().__init__(task, records, thread)
        check_vector(task)
        self._width, self._rendering = width, rendering
        self._reader, self._limit = (
            ObservationReader(task.frame_spec),
            task.env.time_limit(task.params),
        )
        self._vectors: dict[int, VectorSimulator] = {}

    def reset(self, starts: Mapping[int, Start], keeps_others: bool) -> Failures:
        failures = {}
        for first, slots in self._by_vector(starts):
            seeds = {slot - first: starts[slot].seed for slot in slots}
            try:
                if first not in self._vectors:
                    self._open(first, starts[slots[0]], seeds)
                elif keeps_others:
                    self._vectors[first].restart(seeds)
                else:
                    self._vectors[first].reset_all(seeds)
                for slot in slots:
                    arrays = self._reader.arrays(self._vectors[first].latest(slot - first))
                    self.records[slot] = *Outcome(), *arrays
            except Exception as error:
                self._vectors.pop(first, None)
                self._outcomes[slots], failures[first] = Outcome(), error
        return failures

    def _open(self, first: int, start: Start, seeds: Mapping[int, int]) -> None:
        opened = self.open_envs.setdefault(first, OpenEnvs(self._thread))
        with opened.tracking_children():
            vector = self._env.simulator(start.params, self._rendering)
            opened.envs.append(vector.env)
            assert isinstance(vector, VectorSimulator)
            if vector.size != self._env.vector_size:
                raise InputError(
                    "A parameter may not change the number of a vector's environments."
                )
            vector.reset_all(seeds)
        self._vectors[first] = vector

    def step(self, slots: Sequence[int], actions: Actions, reads_info: bool) -> Failures:
        failures, self.infos = {}, {}
        for first, own in self._by_vector(slots):
            if self.is_closed:  # Ctrl-C has reached the caller, and not this thread.
                raise futures.CancelledError
            try:
                if first in self._vectors:
                    self._step(first, own, actions)
                    for slot in own if reads_info else ():
                        info = self._vectors[first].info_of(slot - first)
                        self.infos[slot] = dict(numbers_in(info))
                    continue
            except Exception as error:
                failures[first] = error
                del self._vectors[first]
            self._outcomes[own] = NO_TRANSITION
        return failures

    def _step(self, first: int, slots: list[int], actions: Actions) -> None:
        vector = self._vectors[first]
        # An environment that nobody is playing needs some valid action too.
        rows = np.full(vector.size, slots[0])
        rows[np.subtract(slots, first)] = slots
        is_idle, lengths = vector.is_restarting, self.records["length"] + 1
        reward, terminated, truncated = vector.step_all(actions[rows])
        for slot in slots:
            index, length = slot - first, lengths[slot]
            is_cut = truncated[index] or length >= self._limit
            outcome = Outcome(reward[index], 1.0, length, terminated[index], is_cut)
            if is_idle[index]:
                outcome = NO_TRANSITION._replace(is_idle=True)
            self.records[slot] = *outcome, *self._reader.arrays(vector.reached(index))

    def render(self, slot: int) -> np.ndarray | None:
        return self._vectors[slot].render()

    def _by_vector(self, slots: Iterable[int]) -> Iterator[tuple[int, list[int]]]:
        """Yields the first slot of each vector, with those of `slots` that are in it."""
        for first, own in itertools.groupby(sorted(slots), lambda slot: slot - slot % self._width):
            yield first, list(own)
