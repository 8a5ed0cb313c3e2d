"""A wave is a batch of agents that train in the same compiled calls."""

import abc
import bisect
import functools
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Lowered
from jaxtyping import Array, Int, UInt32

from ddpg_jax.agent import agent
from ddpg_jax.agent.agent import AgentState, TrainState
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.agent.prior import Prior
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm.policy import Trained
from ddpg_jax.backends import programs
from ddpg_jax.backends.jax_internals import PerThread
from ddpg_jax.backends.types import Jitted, PyTree
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.population import snapshot
from ddpg_jax.population.placement import AXIS, Placement
from ddpg_jax.population.snapshot import History, Snapshot

# Long enough to hide the host's work between chunks, short enough for Ctrl-C and progress.
CHUNK_SECONDS = 0.4


class Member(NamedTuple):
    """What distinguishes one agent from another: its prepared configuration and its root key."""

    config: Config
    root: UInt32[Any, " 2"]

    def program_key(self, env: StaticEnv, schedule: Schedule, prior: Prior) -> Hashable:
        """Returns a key that is equal for members that can share a compiled program."""
        return env, schedule.capacity, programs.structure((self.config, prior))


class Population(abc.ABC):
    """The compiled programs for members that differ from `example` only in seeds and numbers.

    Creating a population compiles, so one is shared by all the waves that it can train.

    Attributes:
        prior: What all members start from, of which each device holds one copy.
    """

    def __init__(
        self,
        env: StaticEnv,
        schedule: Schedule,
        example: Member,
        placement: Placement,
        prior: Prior | None = None,
    ) -> None:
        self.env, self.schedule, self.example, self.placement = env, schedule, example, placement
        self.prior: Prior = jax.device_put(prior or Prior(), placement.replicated)
        self._x64 = jax.enable_x64.value
        lowered = self.lowered(env, schedule, example, placement, self.prior)
        with ThreadPoolExecutor(2) as pool:  # Each compiles while this thread traces the next.
            compiling = {name: pool.submit(program.compile) for name, program in lowered}
        self.programs = {name: PerThread(task.result()) for name, task in compiling.items()}

    @staticmethod
    @abc.abstractmethod
    def lowered(
        env: StaticEnv, schedule: Schedule, example: Member, placement: Placement, prior: Prior
    ) -> Iterator[tuple[str, Lowered]]:
        """Traces the programs, "init" among them. Once compiled, they are in JAX's cache.

        It traces on this thread, so that the user's JAX settings apply.
        """

    @abc.abstractmethod
    def wave(self, members: Sequence[Member], start: Snapshot | None = None) -> "Wave":
        """Starts a wave of these members, from a snapshot if one is given."""

    def settings(self) -> AbstractContextManager[Any]:
        """Applies the creating thread's JAX settings, which a worker does not inherit."""
        return jax.enable_x64(self._x64)

    def padded(self, members: Sequence[Member]) -> list[Member]:
        """Fills a short wave with copies of its last member."""
        return [*members, *[members[-1]] * (self.placement.wave_size - len(members))]

    def stack(self, members: Sequence[Member]) -> Member:
        """Stacks the members along a new first axis, padded and on their devices."""
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *self.padded(members))
        with self.settings():
            return jax.device_put(stacked, self.placement.sharding)


class Wave(AbstractContextManager["Wave"]):
    """The training state of a batch of members, which advances a chunk at a time.

    A chunk is a fraction of a second of training. Between chunks the host can save or stop.

    Attributes:
        state: The members' states, stacked and padded to the placement's `wave_size`.
        step: The vector steps that each member has taken.
        evals_done: How many of the schedule's stops it has passed.
        remembers_divergence: Whether a member that once diverged stays marked as diverged.
    """

    remembers_divergence = True

    def __init__(
        self, population: Population, members: Sequence[Member], start: Snapshot | None
    ) -> None:
        self._schedule, self._programs = population.schedule, population.programs
        self._count, self._members = len(members), population.stack(members)
        self.population, self._config = population, population.example.config
        self.state: AgentState = self._programs["init"](self._members, population.prior)
        self._history: list[History] = []
        self.step = self.evals_done = 0
        if start is not None:
            with population.settings():
                self.state = snapshot.restore(self.state, start)
            self.step = start.steps // self._schedule.num_envs
            # Not the history's length: one in an earlier format has no evaluation at step 0.
            self.evals_done = bisect.bisect_left(self._schedule.stops, self.step)
            if start.history:
                self._history = [start.history]
                self.evals_done += int(start.history["step"][0, -1] == start.steps)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Releases whatever the wave holds on the host."""

    def recover(self) -> None:
        """Prepares to continue after a simulator's error, as a resumed wave would."""

    @property
    def needs_evaluation(self) -> bool:
        return not self.is_done and self.step == self._schedule.stops[self.evals_done]

    @property
    def generation(self) -> int:
        """The number of evaluations so far, not counting the one at step 0."""
        return sum(map(bool, self._schedule.stops[: self.evals_done]))

    @property
    def is_done(self) -> bool:
        return self.evals_done == len(self._schedule.stops)

    @abc.abstractmethod
    def train_chunk(self, limit: int | None = None) -> History | None:
        """Trains one chunk, up to step `limit` at most. Returns any evaluations in it."""

    def reassign(self, members: Sequence[Member]) -> None:
        """Changes the members' traced hyperparameters, and keeps their states."""
        self._members = self.population.stack(members)

    def copy_member(self, row: int, source: "Wave", source_row: int) -> None:
        """Overwrites a member's state with another's, without leaving the devices."""
        with self.population.settings():
            self._set_row(row, source._row(source_row))

    def snapshot(self) -> Snapshot:
        """Returns the members' states, which are valid until the wave trains again."""
        return snapshot.take(self._train_state(self.state), self._count, self.history())

    def snapshot_member(self, row: int) -> Snapshot:
        """Returns one member's state, without its history."""
        return snapshot.take(self._train_state(self._row(row)), 1, {})

    def restore_member(self, row: int, saved: Snapshot) -> None:
        """Overwrites a member's state with a snapshot from another process."""
        self._set_row(row, snapshot.restore(self._row(row), saved))

    def _row(self, row: int) -> AgentState:
        """Returns one member's state, with a first axis of length one, on its own device.

        Plain indexing would first gather the whole wave, replay included, onto every device.
        """
        placement = self.population.placement
        device = placement.devices[row // placement.tile]

        def local(x: Array) -> Array:
            return next(shard.data for shard in x.addressable_shards if shard.device == device)

        per_device = row_reader(placement)(self.state, np.int32(row % placement.tile))
        return jax.tree.map(local, per_device)

    def _set_row(self, row: int, state: AgentState) -> None:
        """The member keeps its own best policy, as it keeps its own curve."""
        placement, best = self.population.placement, self.state.best
        everywhere = jax.device_put(state.replace(best=None), placement.replicated)
        written = row_writer(placement)(self.state.replace(best=None), np.int32(row), everywhere)
        self.state = written.replace(best=best)

    def _train_state(self, state: AgentState) -> TrainState:
        steps = self.step * self._schedule.num_envs
        return TrainState(state, steps, self._schedule.cursor(self.step))

    def trained(self, with_critics: bool = False) -> Trained:
        """Returns the members' policies, and their critics if asked, stacked on the host."""
        if with_critics:  # Their unit of value is computed from one member's statistics.
            with self.population.settings():
                of_one = functools.partial(agent.trained, with_critic=True)
                stacked = jax.vmap(of_one)(self._members.config, self.state)
        else:
            stacked = agent.trained(self._config, self.state, with_critic=False)
        return jax.tree.map(lambda x: np.array(x)[: self._count], stacked)

    def _record(self, evaluations: Evaluation, stops: Sequence[int]) -> History:
        """Appends evaluations to the history. Only the first `len(stops)` columns are used."""
        count, used = self._count, len(stops)
        columns = {name: np.array(x)[:count, :used] for name, x in evaluations.columns().items()}
        remembers = self._history and self.remembers_divergence
        before = self._history[-1]["diverged"][:, -1:] if remembers else False
        columns["diverged"] = np.logical_or.accumulate(columns["diverged"], 1) | before
        columns["step"] = np.tile(np.array(stops) * self._schedule.num_envs, (count, 1))
        self._history.append(columns)
        self.evals_done += used
        return columns

    def history(self) -> History:
        """Returns all evaluations so far."""

        def column(chunk: History, name: str) -> np.ndarray:
            """An earlier format may lack a metric, and a simulator's info may come and go."""
            return chunk[name] if name in chunk else np.full(chunk["step"].shape, np.nan, "f")

        chunks = self._history
        names = dict.fromkeys(name for chunk in reversed(chunks) for name in chunk)
        return {name: np.concatenate([column(x, name) for x in chunks], 1) for name in names}


def history_rows(history: History, row: int = 0) -> list[dict[str, Any]]:
    """Returns one member's evaluations, each as the dict that a callback gets."""
    evaluations = zip(*(column[row].tolist() for column in history.values()), strict=True)
    return [dict(zip(history, values, strict=True)) for values in evaluations]


def jit_init(placement: Placement) -> Jitted:
    """Returns the jitted function that initialises every member of a wave."""

    def init(env: StaticEnv, capacity: int, members: Member, prior: Prior) -> AgentState:
        init_all = placement.map_members(lambda one, prior: agent.init(env, capacity, *one, prior))
        return init_all(members, prior)

    return placement.jit(init, static_argnums=(0, 1))


@functools.cache
def row_reader(placement: Placement) -> Jitted:
    """Returns the jitted function that takes the same row from every device's tile."""

    def read_row(tile: PyTree, row: Int[Array, ""]) -> PyTree:
        return jax.tree.map(lambda x: x[row][None], tile)

    return jax.jit(placement.on_each_device(read_row))


@functools.cache
def row_writer(placement: Placement) -> Jitted:
    """Returns the jitted function that sets one row, on whichever device holds it."""

    def write_row(tile: PyTree, update: tuple[Int[Array, ""], PyTree]) -> PyTree:
        device, row = jnp.divmod(update[0], placement.tile)
        # The other devices get an index that is out of range, and drop the write.
        row = jnp.where(device == jax.lax.axis_index(AXIS), row, placement.tile)
        return jax.tree.map(lambda x, new: x.at[row].set(new[0], mode="drop"), tile, update[1])

    mapped = placement.on_each_device(write_row)
    return jax.jit(lambda wave, row, member: mapped(wave, (row, member)), donate_argnums=0)
