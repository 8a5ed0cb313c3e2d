"""The hardware that a run can count on, and the memory that each member takes of it."""

import collections
import dataclasses
import math
import platform
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
from rich.filesize import decimal

from ddpg_jax.agent.agent import AgentState
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.backends.devices import available_devices, free_bytes
from ddpg_jax.backends.types import JaxDevice, PyTree
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.population.placement import working_bytes


class Resources(NamedTuple):
    """One process's host name, kind and number of devices, and free bytes on each device."""

    host: str
    kind: str
    devices: int
    free: float

    @classmethod
    def measure(cls) -> "Resources":
        """Returns this process's resources at this moment."""
        devices = available_devices()
        free = float(free_bytes(devices))
        return cls(platform.node(), devices[0].device_kind, len(devices), free)


class Machines(NamedTuple):
    """The hardware that every process of a sweep can count on.

    Attributes:
        devices: This process's devices. Each of the other processes has as many.
        free: The free bytes of each accelerator, or of each process's share of its host.
        processes: The number of processes.
    """

    devices: Sequence[JaxDevice]
    free: float
    processes: int = 1

    @classmethod
    def of(cls, resources: Sequence[Resources], max_bytes: float) -> "Machines":
        """Takes the minimum over every process's resources, which are listed by rank."""
        for rank, process in enumerate(resources):
            if process.kind != resources[0].kind:
                raise InputError(
                    f"Every process needs the same kind of device, but process 0 has "
                    f"{resources[0].kind} and process {rank} has {process.kind}."
                )
        devices = available_devices()[: min(process.devices for process in resources)]
        on_host = collections.Counter(process.host for process in resources)
        shares_memory = devices[0].platform == "cpu"
        free = min(x.free / (on_host[x.host] if shares_memory else 1) for x in resources)
        return cls(devices, min(free, max_bytes), len(resources))

    @property
    def name(self) -> str:
        """The description that a run folder records."""
        name = f"{len(self.devices)} x {self.devices[0].device_kind} ({platform.machine()})"
        return f"{name} in each of {self.processes} processes" if self.processes > 1 else name


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The memory that one member takes.

    Attributes:
        replay: The bytes of its replay buffer.
        learner: The bytes of the rest of its state: networks, optimisers and environments.
        working: An estimate of the temporary bytes of its updates and evaluations.
        results: The bytes of its last and best policies, and of its rows of results.
        critics: The bytes of its critics' weights.
        transitions: The capacity of its replay buffer.
    """

    replay: int
    learner: int
    working: int
    results: int
    critics: int
    transitions: int

    @classmethod
    def of(cls, config: Config, schedule: Schedule, shapes: AgentState) -> Self:
        """Estimates it from the shapes of a member's state, as `eval_shape` gives them."""
        replay, layout = _bytes(shapes.replay), shapes.replay.layout
        row = 4 * (2 * layout.observations.size + layout.action_size + 2)
        sampling = config.batch_size * (
            row * (config.n_step + 4) + 4 * math.ceil(config.updates_per_step)
        )
        episode = 4 * _bytes(shapes.episodes) // config.vector_size + 8 * max(config.hidden)
        acting = episode * max(config.num_envs, config.eval_episodes)
        policy = _bytes((shapes.learner.actor.weights, shapes.learner.units))
        results = 2 * policy + 96 * len(schedule.stops)
        working = working_bytes(config) + _bytes(shapes.learner) // 4 + sampling + acting
        working += shapes.learner.actor_inputs.activation_bytes * config.batch_size
        critics = _bytes(shapes.learner.critic.weights)
        return cls(replay, _bytes(shapes) - replay, working, results, critics, schedule.capacity)

    @property
    def state(self) -> int:
        """The bytes of its state, which is what a checkpoint holds."""
        return self.replay + self.learner

    @property
    def total(self) -> int:
        return self.state + self.working

    def check_fits(self, free: float) -> None:
        """Raises if one member needs more than `free` bytes.

        Linux would grant the buffer, and then kill the process hours later as it fills.
        """
        if self.total > free:
            raise InputError(
                f"One member needs {decimal(self.total)} and only {decimal(int(free))} is free: "
                f"{decimal(self.replay)} for {self.transitions:,} transitions "
                f"(buffer_size), {decimal(self.learner)} for its networks and environments "
                f"(hidden, num_envs) and {decimal(self.working)} to work in (batch_size, "
                f"eval_episodes). Make one of those smaller."
            )


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
