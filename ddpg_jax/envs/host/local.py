"""Stepping simulators one by one, in this process."""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent import futures

import numpy as np

from ddpg_jax.envs.host import closing
from ddpg_jax.envs.host.closing import OpenEnvs, SimulatorThread
from ddpg_jax.envs.host.simulators import ObservationReader, Simulator, numbers_in, scalar
from ddpg_jax.envs.host.stepper import (
    NO_TRANSITION,
    Actions,
    Failures,
    Outcome,
    Records,
    Start,
    Stepper,
)
from ddpg_jax.envs.task import Task


class LocalStepper(Stepper):
    """Has a simulator for each slot. One that fails is made again for the slot's next episode."""

    def __init__(
        self, task: Task, records: Records, thread: SimulatorThread, rendering: bool = False
    ) -> None:
        super().__init__(task, records, thread)
        self._rendering, self._reader = rendering, ObservationReader(task.frame_spec)
        self._simulators: dict[int, Simulator] = {}
        self._has_ranges = bool(task.variation.env_ranges)
        self._lengths = [0] * len(records)
        self._limits = [task.env.time_limit(task.params)] * len(records)

    def reset(self, starts: Mapping[int, Start], keeps_others: bool) -> Failures:
        failures = {}
        for slot, start in starts.items():
            self._lengths[slot], self._outcomes[slot] = 0, Outcome()
            try:
                self._reset(slot, start)
            except Exception as error:
                failures[slot] = error
                self._simulators.pop(slot, None)  # It is closed with its successor.
        return failures

    def _reset(self, slot: int, start: Start) -> None:
        # Parameters are arguments of the constructor, so new ones need a new simulator.
        if self._has_ranges and slot in self._simulators:
            del self._simulators[slot]
            closing.close(self.open_envs.pop(slot))
        if slot in self._simulators:
            return self._begin(slot, start.seed)
        # Each then needs a thread of its own, so that a `close` that hangs holds up no other.
        opened = self.open_envs.setdefault(
            slot, OpenEnvs() if self._has_ranges else OpenEnvs(self._thread)
        )
        if self._env.single_instance_reason:  # One that has failed is still open.
            closing.close(opened)
        with opened.tracking_children() if self._env.starts_processes else contextlib.nullcontext():
            simulator = opened.thread.call(self._env.simulator, start.params, self._rendering)
            opened.envs.append(simulator.env)
            self._simulators[slot] = simulator
            self._limits[slot] = max(self._limits[slot], simulator.time_limit())
            opened.thread.call(self._begin, slot, start.seed)

    def _begin(self, slot: int, seed: int) -> None:
        self.records[slot] = *Outcome(), *self._reader.arrays(self._simulators[slot].reset(seed))

    def step(self, slots: Sequence[int], actions: Actions, reads_info: bool) -> Failures:
        failures, self.infos = {}, {}
        for slot in slots:
            if self.is_closed:  # Ctrl-C has reached the caller, and not this thread.
                raise futures.CancelledError
            try:
                if slot in self._simulators:
                    if self._has_ranges:
                        self.open_envs[slot].thread.call(self._step, slot, actions[slot])
                    else:
                        self._step(slot, actions[slot])
                    if reads_info:
                        self.infos[slot] = dict(numbers_in(self._simulators[slot].info))
                    continue
            except Exception as error:
                failures[slot] = error
                del self._simulators[slot]
            self._outcomes[slot] = NO_TRANSITION
        return failures

    def _step(self, slot: int, action: np.ndarray) -> None:
        """Holds the action for `action_repeat` steps, or to the episode's end."""
        simulator, length, total, discount = self._simulators[slot], self._lengths[slot], 0.0, 1.0
        for _ in range(self._task.framing.action_repeat):
            # A simulator may write to its action. A NumPy scalar's `copy` is slow, and needless.
            obs, reward, terminated, truncated = simulator.step(
                action.copy() if action.ndim else action
            )
            length, discount = length + 1, discount * simulator.discount
            total += float(scalar("reward", reward))
            terminated = bool(scalar("terminated", terminated))
            truncated = bool(scalar("truncated", truncated)) or length >= self._limits[slot]
            if terminated or truncated:
                break
        arrays, self._lengths[slot] = self._reader.arrays(obs), length
        self.records[slot] = total, discount, length, terminated, truncated, False, *arrays

    def render(self, slot: int) -> np.ndarray | None:
        return self.open_envs[slot].thread.call(self._simulators[slot].render)
