"""A vector of host environments, which are stepped one by one and read as one batch of arrays."""

import collections
import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddpg_jax.backends import keys
from ddpg_jax.envs.host import closing
from ddpg_jax.envs.host.closing import OpenEnvs, SimulatorThread
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.simulators import (
    ObservationReader,
    Simulator,
    describe_error,
    numbers_in,
    scalar,
)
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.protocol import Observation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import SimulatorError

# The `(reward, terminated, truncated, discount)` of a failed step. The NaN makes training drop it.
_FAILED_STEP: tuple[float, ...] = (np.nan, True, False, 1.0)


class Owner(NamedTuple):
    """The member that a slot of a pool plays for: its root key and its environment's parameters."""

    root: keys.KeyData
    variation: Variation


class Pool:
    """A batch of simulators, each in a numbered slot.

    Each episode has a seed of its own, so it depends on nothing that its simulator did before.

    Args:
        task: The task of a host environment.
        owners: The member that each slot plays for.
        rows: The length of every array. Rows beyond the slots are padding, and stay blank.
        rendering: Whether to make simulators that can render.

    Attributes:
        thread: Makes calls on the simulators' thread, if they share one.
        open_envs: For each slot, what has to be closed.
        tolerates_errors: Whether an exception counts as an invalid step, after which the simulator
            is made again. Otherwise it raises a `SimulatorError`.
        reward: The reward of each row's latest step. `terminated`, `truncated` and `discount` are
            of that step too.
        length: The number of the environment's steps in each row's episode so far.
    """

    def __init__(
        self, task: Task, owners: Sequence[Owner], rows: int, rendering: bool = False
    ) -> None:
        assert isinstance(task.env, HostEnvironment)
        self._task, self._env, self._owners, self._rendering = task, task.env, owners, rendering
        self._simulators: dict[int, Simulator] = {}
        # With `env_ranges`, simulators are closed after each episode. Each then needs a thread of
        # its own, so that a `close` that hangs holds up no other.
        is_shared = not any(owner.variation.env_ranges for owner in owners)
        self.thread = SimulatorThread(in_place=not is_shared)
        new_entry = functools.partial(OpenEnvs, self.thread) if is_shared else OpenEnvs
        self.open_envs = collections.defaultdict[int, OpenEnvs](new_entry)
        self._reader, parts = ObservationReader(task.frame_spec), task.frames.parts
        depth = task.framing.frame_stack
        self._columns = [np.zeros((rows, depth, *part.shape), part.read_as) for part in parts]
        self._limits = [task.env.time_limit(task.params)] * rows
        self.slots, self.tolerates_errors, self._is_closed = range(len(owners)), False, False
        self.reward, self.length = np.zeros(rows, np.float32), np.zeros(rows, np.int32)
        self.terminated, self.truncated = np.zeros((2, rows), bool)
        self.discount = np.ones(rows, np.float32)

    def obs(self) -> Float[np.ndarray, "rows obs"]:
        """Returns a flat copy of each row's latest observation."""
        packing, rows = self._task.observations, len(self.reward)
        pairs = zip(self._columns, packing.parts, strict=True)
        return packing.join([x.reshape(rows, *part.shape) for x, part in pairs], (rows,))

    def info(self) -> dict[str, Float[np.ndarray, " rows"]]:
        """Returns the numbers in the info of each row's latest step, with NaN where it has none."""
        columns = collections.defaultdict[str, np.ndarray](
            lambda: np.full_like(self.reward, np.nan)
        )
        for slot, simulator in self._simulators.items():
            for name, value in numbers_in(simulator.info):
                columns[name][slot] = value
        return dict(columns)

    def reset(self, slot: int, purpose: keys.Purpose, step: int, index: int) -> None:
        """Starts an episode in a slot, seeded by the owner's root key and the other arguments."""
        root, variation = self._owners[slot]
        seed, ranges_seed = keys.episode_seeds(root, purpose, step, index)
        self.length[slot] = 0
        # Parameters are arguments of the constructor, so new ones need a new simulator.
        if variation.env_ranges and slot in self._simulators:
            del self._simulators[slot]
            closing.close(self.open_envs.pop(slot))
        thread = self.open_envs[slot].thread
        try:
            if slot in self._simulators:
                return self._observe(slot, thread.call(self._simulators[slot].reset, seed))
            generator = np.random.default_rng(ranges_seed)
            drawn = variation.sample(lambda size: generator.random(size, np.float32).astype(float))
            params = variation.env_params | drawn
            if self._env.single_instance_reason:  # One that has failed is still open.
                closing.close(self.open_envs[slot])
            track = self.open_envs[slot].tracking_children
            with track() if self._env.starts_processes else contextlib.nullcontext():
                simulator = thread.call(self._env.simulator, params, self._rendering)
                self.open_envs[slot].envs.append(simulator.env)
                self._simulators[slot] = simulator
                self._limits[slot] = max(self._limits[slot], simulator.time_limit())
                self._observe(slot, thread.call(simulator.reset, seed))
        except Exception as error:
            self._fail(slot, error)

    def step(self, slots: Iterable[int], flat_actions: Float[np.ndarray, "rows action"]) -> None:
        """Steps these slots, each with its row of the actions."""
        actions = self._task.actions.unpack(flat_actions)
        for thread, group in itertools.groupby(slots, lambda slot: self.open_envs[slot].thread):
            thread.call(self._step, list(group), actions)

    def _step(self, slots: Iterable[int], actions: np.ndarray) -> None:
        for slot in slots:
            if self._is_closed:  # Ctrl-C has reached the caller, and not this thread.
                raise futures.CancelledError
            outcome = _FAILED_STEP
            if slot in self._simulators:
                try:
                    outcome = self._repeat(slot, actions)
                except Exception as error:
                    self._fail(slot, error)
            self.reward[slot], self.terminated[slot] = outcome[:2]
            self.truncated[slot], self.discount[slot] = outcome[2:]

    def _repeat(self, slot: int, actions: np.ndarray) -> tuple[float, ...]:
        simulator, total, discount = self._simulators[slot], 0.0, 1.0
        for _ in range(self._task.framing.action_repeat):
            self.length[slot] += 1
            obs, *results = simulator.step(actions[slot].copy())
            reward, terminated, truncated = map(
                scalar, ("reward", "terminated", "truncated"), results
            )
            total, discount = total + reward, discount * simulator.discount
            truncated = truncated or self.length[slot] >= self._limits[slot]
            if terminated or truncated:
                break
        self._observe(slot, obs)
        return total, terminated, truncated, discount

    def render(self, slot: int) -> np.ndarray | None:
        """Returns an image of a slot's current state, or None if it cannot render."""
        return self.open_envs[slot].thread.call(self._simulators[slot].render)

    def close(*pools: "Pool") -> None:
        """Closes any number of pools, which then share one timeout for simulators that hang."""
        for pool in pools:
            pool._is_closed = True
        closing.close(*(entry for pool in pools for entry in pool.open_envs.values()))

    def _fail(self, slot: int, error: Exception) -> None:
        message = describe_error(error)
        if not self.tolerates_errors:
            raise SimulatorError(message, slot) from error
        warnings.warn(f"{message} That episode is dropped.", RuntimeWarning, stacklevel=1)
        self._simulators.pop(slot, None)  # It is closed with its successor.

    def _observe(self, slot: int, obs: Observation) -> None:
        """Copies an observation at once, since the simulator may reuse its arrays."""
        for column, array in zip(self._columns, self._reader.arrays(obs), strict=True):
            kept = column.shape[1] - 1 if self.length[slot] else 0
            column[slot, :kept] = column[slot, 1 : 1 + kept]
            column[slot, kept:] = array
