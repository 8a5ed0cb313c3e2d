"""Host environments side by side, as one batch of NumPy arrays."""

import collections
import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from ddpg_jax.backends import keys
from ddpg_jax.envs.host import closing
from ddpg_jax.envs.host.closing import Opened
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.simulators import ObservationReader, Simulator, described, scalar
from ddpg_jax.envs.host.thread import SimulatorThread
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import SimulatorError

# The reward and ends of a step that counts as unsound.
_BROKEN: tuple[Any, ...] = (np.nan, True, False)


class Owner(NamedTuple):
    """The member that a slot plays for."""

    root: Any
    variation: Variation


class Pool:
    """Has a slot for each of `owners`, and `rows` rows, of which the spare ones stay blank.

    Each episode is seeded on its own, so it depends on nothing that its simulator did before.

    Attributes:
        home: Makes calls on the simulators' thread, if they share one.
        is_forgiving: Take an error for an unsound step, and make that simulator anew.
    """

    def __init__(
        self, task: Task, owners: Sequence[Owner], rows: int, rendering: bool = False
    ) -> None:
        assert isinstance(task.env, HostEnvironment)
        self._task, self._env, self._owners, self._rendering = task, task.env, owners, rendering
        self._simulators: dict[int, Simulator] = {}
        # Those that are closed after each episode need a thread each, which a hang can then keep.
        is_shared = not any(owner.variation.env_ranges for owner in owners)
        self.home = SimulatorThread(in_place=not is_shared)
        opening = functools.partial(Opened, self.home) if is_shared else Opened
        self.opened = collections.defaultdict[int, Opened](opening)
        self._reader, parts = ObservationReader(task.observation_spec), task.observations.parts
        self._columns = [np.zeros((rows, *part.shape), part.read_as) for part in parts]
        self._limits = [task.env.time_limit(task.params)] * rows
        self.slots, self.is_forgiving, self._is_closed = range(len(owners)), False, False
        self.reward, self.length = np.zeros(rows, np.float32), np.zeros(rows, np.int32)
        self.terminated, self.truncated = np.zeros((2, rows), bool)
        self.discount = np.ones(rows, np.float32)

    def obs(self) -> np.ndarray:
        """A flat copy of each row's latest."""
        return self._task.observations.join(self._columns, self.reward.shape)

    def reset(self, slot: int, purpose: keys.Purpose, step: int, index: int) -> None:
        """Begins the episode that these numbers name for the slot's owner."""
        root, variation = self._owners[slot]
        seed, for_ranges = keys.episode_seeds(root, purpose, step, index)
        self.length[slot] = 0
        if variation.env_ranges:  # Parameters are arguments to a constructor.
            self._discard(slot)
        home = self.opened[slot].home
        try:
            if slot in self._simulators:
                return self._observe(slot, home.call(self._simulators[slot].reset, seed))
            drawn = variation.drawn(functools.partial(_uniform, np.random.default_rng(for_ranges)))
            if self._env.only_one_because:  # One that has failed is still open.
                closing.close(self.opened[slot])
            watch = self.opened[slot].noting_children
            with watch() if self._env.starts_processes else contextlib.nullcontext():
                made = home.call(self._env.simulator, variation.env_params | drawn, self._rendering)
                self.opened[slot].envs.append(made.env)
                self._simulators[slot] = made
                self._limits[slot] = max(self._limits[slot], made.time_limit())
                self._observe(slot, home.call(made.reset, seed))
        except Exception as error:
            self._fail(slot, error)

    def step(self, slots: Iterable[int], flat_actions: np.ndarray) -> None:
        """Steps these slots, each with its row of the actions."""
        actions = self._task.actions.unpack(flat_actions)
        for home, own in itertools.groupby(slots, lambda slot: self.opened[slot].home):
            home.call(self._step, list(own), actions)

    def _step(self, slots: Iterable[int], actions: np.ndarray) -> None:
        for slot in slots:
            if self._is_closed:  # Ctrl-C has reached the caller, and not this thread.
                raise futures.CancelledError
            self.length[slot] += 1
            outcome = _BROKEN
            if slot in self._simulators:
                try:
                    obs, *given = self._simulators[slot].step(actions[slot])
                    self._observe(slot, obs)
                    self.discount[slot] = self._simulators[slot].discount
                    outcome = tuple(map(scalar, ("reward", "terminated", "truncated"), given))
                except Exception as error:
                    self._fail(slot, error)
            self.reward[slot], self.terminated[slot], truncated = outcome
            self.truncated[slot] = truncated or self.length[slot] >= self._limits[slot]

    def render(self, slot: int) -> Any:
        return self.opened[slot].home.call(self._simulators[slot].render)

    def close(*pools: "Pool") -> None:
        """Of any number of pools, which then share one wait for simulators that hang."""
        for pool in pools:
            pool._is_closed = True
        closing.close(*(each for pool in pools for each in pool.opened.values()))

    def _fail(self, slot: int, error: Exception) -> None:
        message = described(error)
        if not self.is_forgiving:
            raise SimulatorError(message, slot) from error
        warnings.warn(f"{message} That episode is dropped.", RuntimeWarning, stacklevel=1)
        self._simulators.pop(slot, None)  # It is closed with its successor.

    def _discard(self, slot: int) -> None:
        if self._simulators.pop(slot, None):
            closing.close(self.opened.pop(slot))

    def _observe(self, slot: int, obs: Any) -> None:
        """Copies it at once, since a simulator may write its next into the same array."""
        for column, array in zip(self._columns, self._reader.arrays(obs), strict=True):
            column[slot] = array


def _uniform(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return generator.random(shape, np.float32).astype(np.float64)
