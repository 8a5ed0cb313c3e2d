"""What steps a pool's simulators, and the records in which it reports their steps.

A record is an entry of a NumPy structured array. So a batch of steps is one block of memory, which
goes from a worker process to the trainer, and on to the device, in one piece.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from ddpg_jax.envs.host.closing import OpenEnvs, SimulatorThread
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.simulators import is_bytes
from ddpg_jax.envs.params import Overrides
from ddpg_jax.envs.task import Task
from ddpg_jax.spaces.packing import Packing

type Records = np.ndarray
# The exception of each slot that has failed.
type Failures = dict[int, Exception]
# The actions of all slots, in the environment's own shape and dtype.
type Actions = Shaped[np.ndarray, "slots ..."]


class Outcome(NamedTuple):
    """The first fields of a record. The parts of its frame follow, each under its path.

    Attributes:
        length: The number of the environment's steps in the episode so far.
        is_idle: Whether the step only let a vector environment restart, and is no transition.
    """

    reward: float = 0.0
    discount: float = 1.0
    length: int = 0
    terminated: bool = False
    truncated: bool = False
    is_idle: bool = False


# The NaN makes training drop the step, and begin a new episode.
NO_TRANSITION = Outcome(np.nan, terminated=True)


def record_dtype(frames: Packing) -> np.dtype:
    """Returns the dtype of a record, in which an image stays bytes."""
    outcome = zip(Outcome._fields, ("f4", "f4", "i4", "?", "?", "?"), strict=True)
    parts = [(x.path, np.uint8 if is_bytes(x) else x.read_as, x.shape) for x in frames.parts]
    return np.dtype([*outcome, *parts], align=True)


class Start(NamedTuple):
    """How to start an episode: its seed, and the parameters of its simulator."""

    seed: int
    params: Overrides


class Stepper(abc.ABC):
    """Makes, resets and steps the simulators of numbered slots, and returns any exceptions.

    Args:
        task: The task of a host environment.
        records: Where to write each slot's latest step.
        thread: The thread on which its methods are called.

    Attributes:
        open_envs: All that has to be closed.
        infos: The numbers in the info of each slot of the latest step, if it `reads_info`.
    """

    def __init__(self, task: Task, records: Records, thread: SimulatorThread) -> None:
        assert isinstance(task.env, HostEnvironment)
        self._task, self._env, self._thread = task, task.env, thread
        self.records, self._outcomes = records, records[list(Outcome._fields)]
        self.open_envs: dict[int, OpenEnvs] = {}
        self.infos: dict[int, dict[str, float]] = {}
        self.is_closed = False

    @abc.abstractmethod
    def reset(self, starts: Mapping[int, Start], keeps_others: bool) -> Failures:
        """Starts episodes in these slots. Unless it `keeps_others`, it may end those of others."""

    @abc.abstractmethod
    def step(self, slots: Sequence[int], actions: Actions, reads_info: bool) -> Failures:
        """Takes one of the agent's steps in each of these slots."""

    def render(self, slot: int) -> np.ndarray | None:
        """Returns an image of a slot's current state, or None if it cannot render."""
        return None
