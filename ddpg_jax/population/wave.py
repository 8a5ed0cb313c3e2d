"""Members that train in the same calls, and what they have in common wherever they are stepped."""

import abc
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from ddpg_jax.agent import agent
from ddpg_jax.agent.agent import AgentState, TrainState
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm import learner
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends.jax_internals import PerThread
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.population import rows, snapshot
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.snapshot import Snapshot

# Long enough to hide the host's work between chunks, short enough for Ctrl-C and progress.
CHUNK_SECONDS = 0.4


class Member(NamedTuple):
    """What tells one agent from another: a prepared configuration and a root key."""

    config: Config
    root: Any


class Population(abc.ABC):
    """The programs for members like `example` but for seeds and traced numbers. Slow to make."""

    def __init__(
        self, env: StaticEnv, schedule: Schedule, example: Member, placement: Placement
    ) -> None:
        self.env, self.schedule, self.example, self.placement = env, schedule, example, placement
        self._x64 = jax.enable_x64.value
        self.programs = jax.tree.map(PerThread, self._compile(placement.in_wave(example)))

    @abc.abstractmethod
    def wave(self, members: Sequence[Member], start: Snapshot | None = None) -> "Wave": ...

    def settings(self) -> AbstractContextManager[Any]:
        """JAX's settings belong to the thread that made them. This carries them to a worker."""
        return jax.enable_x64(self._x64)

    def padded(self, members: Sequence[Member]) -> list[Member]:
        """A short wave is filled with copies of its last."""
        return [*members, *[members[-1]] * (self.placement.wave_size - len(members))]

    def stack(self, members: Sequence[Member]) -> Member:
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *self.padded(members))
        with self.settings():
            return jax.device_put(stacked, self.placement.sharding)

    @abc.abstractmethod
    def _compile(self, members: Member) -> Any:
        """The programs, among them `init`. Traces on this thread, under the user's JAX settings."""


class Wave(AbstractContextManager["Wave"]):
    remembers_divergence = True

    def __init__(
        self, population: Population, members: Sequence[Member], start: Snapshot | None
    ) -> None:
        self._schedule, self._programs = population.schedule, population.programs
        self._count, self._members = len(members), population.stack(members)
        self.population, self._config = population, population.example.config
        self.state: AgentState = self._programs.init(self._members)
        self._history: list[dict[str, np.ndarray]] = []
        self.step = self.generation = 0  # The second counts evaluations.
        if start is not None:
            with population.settings():
                self.state = snapshot.restore(self.state, start)
            self.step = start.steps // self._schedule.num_envs
            if start.history:
                self._history, self.generation = [start.history], start.history["step"].shape[1]

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Releases whatever the wave holds on the host."""

    def recover(self) -> None:
        """After a simulator's error: goes on as a resumed wave would."""

    @property
    def owes_evaluation(self) -> bool:
        return not self.is_done and self.step == self._schedule.stops[self.generation]

    @property
    def is_done(self) -> bool:
        return self.generation == len(self._schedule.stops)

    @abc.abstractmethod
    def train_chunk(self, limit: int | None = None) -> dict[str, np.ndarray] | None:
        """Trains for a moment, not past `limit`. Returns any evaluations that this reached."""

    def reassign(self, members: Sequence[Member]) -> None:
        """Gives the members other traced numbers."""
        self._members = self.population.stack(members)

    def copy_in(self, row: int, source: "Wave", source_row: int) -> None:
        """Gives a member the whole state of another, without leaving the devices."""
        with self.population.settings():
            self._set_row(row, source._row(source_row))

    def snapshot(self) -> Snapshot:
        """Valid until the wave trains again."""
        return snapshot.take(self._placed(self.state), self._count, self.history())

    def snapshot_of(self, row: int) -> Snapshot:
        return snapshot.take(self._placed(self._row(row)), 1, {})

    def restore_to(self, row: int, saved: Snapshot) -> None:
        """Gives a member the state of one that is in another process."""
        self._set_row(row, snapshot.restore(self._row(row), saved))

    def _row(self, row: int) -> AgentState:
        return rows.read(self.population.placement, self.state, row)

    def _set_row(self, row: int, state: AgentState) -> None:
        self.state = rows.written(self.population.placement, self.state, row, state)

    def _placed(self, state: AgentState) -> TrainState:
        steps = self.step * self._schedule.num_envs
        return TrainState(state, steps, self._schedule.cursor(self.step))

    def policies(self) -> Policy:
        """The members' policies, stacked on the host."""
        policy = learner.policy(self._config, self.state.learner)
        return jax.tree.map(lambda x: np.array(x)[: self._count], policy)

    def _record(self, evaluations: Evaluation, stops: Sequence[int]) -> dict[str, np.ndarray]:
        """Takes `[members, evaluations]` arrays, of which the first few were made at `stops`."""
        count, used = self._count, len(stops)
        columns = {name: np.array(x)[:count, :used] for name, x in evaluations.columns().items()}
        remembers = self._history and self.remembers_divergence
        before = self._history[-1]["diverged"][:, -1:] if remembers else False
        columns["diverged"] = np.logical_or.accumulate(columns["diverged"], 1) | before
        columns["step"] = np.tile(np.array(stops) * self._schedule.num_envs, (count, 1))
        self._history.append(columns)
        self.generation += used
        return columns

    def history(self) -> dict[str, np.ndarray]:
        names = self._history[-1] if self._history else ()
        return {name: np.concatenate([h[name] for h in self._history], 1) for name in names}


def jit_init(placement: Placement) -> Any:
    def init(env: StaticEnv, capacity: int, members: Member) -> AgentState:
        return placement.spread(lambda own, _: agent.init(env, capacity, *own))(members, None)

    return placement.jit(init, static_argnums=(0, 1))
