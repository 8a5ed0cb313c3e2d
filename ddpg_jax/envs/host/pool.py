"""A batch of host environments, which are seeded, stepped and read as one."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddpg_jax.backends import keys
from ddpg_jax.buffers.transitions import is_valid
from ddpg_jax.envs.host import closing
from ddpg_jax.envs.host.closing import OpenEnvs, SimulatorThread
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.local import LocalStepper
from ddpg_jax.envs.host.simulators import describe_error, is_bytes
from ddpg_jax.envs.host.stepper import Failures, Start, Stepper, record_dtype
from ddpg_jax.envs.host.vector_stepper import VectorStepper
from ddpg_jax.envs.host.workers import WorkerStepper
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import SimulatorError


class Owner(NamedTuple):
    """The member that a slot of a pool plays for: its root key and its environment's parameters."""

    root: keys.KeyData
    variation: Variation

    def start(self, purpose: keys.Purpose, step: int, index: int) -> Start:
        """Returns the seed and the parameters of one of its episodes."""
        seed, ranges_seed = keys.episode_seeds(self.root, purpose, step, index)
        if not self.variation.env_ranges:
            return Start(seed, self.variation.env_params)
        generator = np.random.default_rng(ranges_seed)
        drawn = self.variation.sample(lambda size: generator.random(size, np.float32).astype(float))
        return Start(seed, self.variation.env_params | drawn)


class Pool:
    """A batch of simulators, each in a numbered slot.

    Each episode has a seed of its own, so it depends neither on what its simulator did before nor
    on the process that steps it.

    Args:
        task: The task of a host environment.
        owners: The member that each slot plays for.
        rows: The length of every array. Rows beyond the slots are padding, and stay blank.
        rendering: Whether to make simulators that can render.
        workers: The number of worker processes, or 0 to step in this one.
        members: The number of members, each of which has an equal run of the slots.

    Attributes:
        thread: Makes calls on the simulators' thread, if they share one.
        tolerates_errors: Whether an exception counts as an invalid step, after which the simulator
            is made again. Otherwise it raises a `SimulatorError`.
        records: Each row's latest step, or the start of its episode. `reward`, `terminated`,
            `truncated`, `discount` and `length` are views of its fields.
    """

    def __init__(
        self,
        task: Task,
        owners: Sequence[Owner],
        rows: int,
        rendering: bool = False,
        workers: int = 0,
        members: int = 1,
    ) -> None:
        assert isinstance(task.env, HostEnvironment)
        self.task, self._owners, self.slots = task, owners, range(len(owners))
        self.thread = SimulatorThread(in_place=bool(task.variation.env_ranges) and not workers)
        self.records = records = np.zeros(rows, record_dtype(task.frames))
        self.reward, self.discount = records["reward"], records["discount"]
        self.terminated, self.truncated = records["terminated"], records["truncated"]
        self.length, self.tolerates_errors = records["length"], False
        self._frames = [records[part.path] for part in task.frames.parts]
        depth = task.framing.frame_stack
        self._stacks = [np.repeat(x[:, None], depth, 1) for x in self._frames] if depth > 1 else []
        shared = task, records[: len(owners)], self.thread
        self._stepper: Stepper
        if task.env.vector_size:
            self._stepper = VectorStepper(*shared, len(owners) // members, rendering)
        elif workers:
            self._stepper = WorkerStepper(*shared, workers)
        else:
            self._stepper = LocalStepper(*shared, rendering)

    @property
    def open_envs(self) -> Mapping[int, OpenEnvs]:
        """All that has to be closed."""
        return self._stepper.open_envs

    def obs(self) -> Float[np.ndarray, "rows obs"]:
        """Returns a flat copy of each row's latest observation."""
        packing, arrays = self.task.observations, self._stacks or self._frames
        pairs = zip(arrays, packing.parts, strict=True)
        return packing.join([np.asarray(x, part.read_as) for x, part in pairs], self.reward.shape)

    def is_valid(self) -> Bool[np.ndarray, " rows"]:
        """Whether each row's latest reward and frame can be learned from."""
        valid = is_valid(self.reward)
        for part, frame in zip(self.task.frames.parts, self._frames, strict=True):
            if not is_bytes(part):
                valid &= is_valid(part.flat(frame, valid.shape)).all(1)
        return valid

    def info(self) -> dict[str, Float[np.ndarray, " rows"]]:
        """Returns the numbers in the info of each row's latest step, with NaN where it has none."""
        columns = collections.defaultdict[str, np.ndarray](
            lambda: np.full_like(self.reward, np.nan)
        )
        for slot, numbers in self._stepper.infos.items():
            for name, value in numbers.items():
                columns[name][slot] = value
        return dict(columns)

    def reset(self, slot: int, purpose: keys.Purpose, step: int, index: int) -> None:
        """Starts an episode in a slot, seeded by the owner's root key and the other arguments."""
        self.reset_all(purpose, {slot: (step, index)})

    def reset_all(self, purpose: keys.Purpose, episodes: Mapping[int, tuple[int, int]]) -> None:
        """Like `reset`, given the `(step, index)` for each of several slots."""
        starts = {slot: self._owners[slot].start(purpose, *x) for slot, x in episodes.items()}
        self._report(self.thread.call(self._stepper.reset, starts, purpose == keys.Purpose.TRAIN))
        for stack, frame in zip(self._stacks, self._frames, strict=False):
            stack[list(starts)] = frame[list(starts), None]

    def step(
        self,
        slots: Sequence[int],
        flat_actions: Float[np.ndarray, "rows action"],
        reads_info: bool = False,
    ) -> None:
        """Steps these slots, each with its row of the actions. `info` needs `reads_info`."""
        actions = self.task.actions.unpack(flat_actions)
        self._report(self.thread.call(self._stepper.step, slots, actions, reads_info))
        for stack, frame in zip(self._stacks, self._frames, strict=False):
            for slot in slots:
                stack[slot, :-1], stack[slot, -1] = stack[slot, 1:], frame[slot]

    def render(self, slot: int) -> np.ndarray | None:
        """Returns an image of a slot's current state, or None if it cannot render."""
        return self.thread.call(self._stepper.render, slot)

    def close(*pools: "Pool") -> None:
        """Closes any number of pools, which then share one timeout for simulators that hang."""
        for pool in pools:
            pool._stepper.is_closed = True
        closing.close(*(entry for pool in pools for entry in list(pool.open_envs.values())))

    def _report(self, failures: Failures) -> None:
        for slot, error in sorted(failures.items()):
            message = describe_error(error)
            if not self.tolerates_errors:
                raise SimulatorError(message, slot) from error
            warnings.warn(f"{message} That episode is dropped.", RuntimeWarning, stacklevel=1)
