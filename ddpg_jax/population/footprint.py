"""How much memory one member takes."""

import dataclasses
import math
from typing import Self

import jax
from rich.filesize import decimal

from ddpg_jax.agent.agent import AgentState
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.backends.types import PyTree
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.population.placement import working_bytes


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The memory that one member takes.

    Attributes:
        replay: The bytes of its replay buffer.
        learner: The bytes of the rest of its state: networks, optimisers and environments.
        working: An estimate of the temporary bytes of its updates and evaluations.
        results: The bytes of its policy and its rows of results.
        transitions: The capacity of its replay buffer.
    """

    replay: int
    learner: int
    working: int
    results: int
    transitions: int

    @classmethod
    def of(cls, config: Config, schedule: Schedule, shapes: AgentState) -> Self:
        """Estimates it from the shapes of a member's state, as `eval_shape` gives them."""
        replay, row = _bytes(shapes.replay), 4 * shapes.replay.rows.shape[1]
        sampling = config.batch_size * (
            row * (config.n_step + 4) + 4 * math.ceil(config.updates_per_step)
        )
        episode = 4 * _bytes(shapes.episodes) // config.num_envs + 8 * max(config.hidden)
        acting = episode * max(config.num_envs, config.eval_episodes)
        policy = _bytes((shapes.learner.actor.weights, shapes.learner.units))
        results = policy + 64 * len(schedule.stops)
        working = working_bytes(config) + _bytes(shapes.learner) // 4 + sampling + acting
        return cls(replay, _bytes(shapes) - replay, working, results, schedule.capacity)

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
