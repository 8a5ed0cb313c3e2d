"""Training a wave on host environments, alternating compiled calls with simulator steps."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Lowered
from jaxtyping import Array, Float, Shaped, UInt32

from ddpg_jax.agent import agent, evaluation, host_rollout
from ddpg_jax.agent.agent import AgentState, StepContext
from ddpg_jax.agent.best import Best
from ddpg_jax.agent.host_rollout import Collected, playing_at_once
from ddpg_jax.agent.prior import Prior
from ddpg_jax.agent.schedule import Schedule, Span
from ddpg_jax.agent.scores import Scores, Tally
from ddpg_jax.algorithm import learner
from ddpg_jax.algorithm.averages import Averages
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import loops, programs, signals
from ddpg_jax.backends.keys import Purpose
from ddpg_jax.backends.types import Jitted, PyTree
from ddpg_jax.buffers.replay import Replay
from ddpg_jax.buffers.transitions import Transition
from ddpg_jax.envs import StaticEnv, single_instance_reason
from ddpg_jax.envs.host.pool import Owner, Pool
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import retrace_if_changed
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError, SimulatorError
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.snapshot import History, Snapshot
from ddpg_jax.population.wave import CHUNK_SECONDS, Member, Population, Wave, jit_init

# Held by the wave that has a simulator open of which there can be only one.
_only_simulator = threading.Lock()

# These have a row for each environment of each member.
type _Actions = Float[np.ndarray, "envs action"]
# What all members of a call share: the numbers of `Schedule.row`, and any logged data.
type _Shared = tuple[UInt32[Any, " words"], Replay | None]


class Programs(NamedTuple):
    """The programs of a `HostPopulation`.

    Attributes:
        init: Initialises the members.
        turn: Stores and learns from one step, and chooses the next actions.
        greedy: Chooses the actions of evaluation episodes.
        evaluate: Turns those episodes' scores into an `Evaluation`.
    """

    init: Jitted
    turn: Jitted
    greedy: Jitted
    evaluate: Jitted


class HostPopulation(Population):
    """A population whose environments are simulators that run outside JAX."""

    def wave(self, members: Sequence[Member], start: Snapshot | None = None) -> "HostWave":
        return HostWave(self, members, start)

    @staticmethod
    def lowered(
        env: StaticEnv, schedule: Schedule, example: Member, placement: Placement, prior: Prior
    ) -> Iterator[tuple[str, Lowered]]:
        config, task = example.config, Task.of(env, example.config)
        _check_instances(env, config.vector_size, placement.wave_size)
        jitted = _jitted(placement, example.program_key(env, schedule, prior))
        obs = np.zeros((config.eval_episodes, task.observations.size), np.float32)
        rows = Collected.blank(task, config.vector_size)
        state = agent.init.eval_shape(env, schedule.capacity, *example, prior)
        width = playing_at_once(Task.of(env.for_evaluation, config), len(obs))
        shapes = state, rows, obs[:width], Tally.start(obs).scores
        members, (state, rows, obs, scores) = placement.wave_shapes((example, shapes))
        prior = placement.shared_shapes(prior)
        shared = np.zeros(6, np.uint32), prior.data
        yield "turn", jitted.turn.lower(env, shared, members, state.replace(best=None), rows)
        yield "init", jitted.init.lower(env, schedule.capacity, members, prior)
        yield "greedy", jitted.greedy.lower(env, None, members, state.learner, obs)
        yield "evaluate", jitted.evaluate.lower(env, shared, members, state, scores)


class HostWave(Wave):
    """A wave that steps its simulators on the host, with one compiled call for each step.

    If a simulator raises, the wave stays consistent at the last step that all simulators took.

    Where only one simulator can be open, training and evaluation take turns, and so do waves. The
    episode that an evaluation interrupts is resumed afterwards, as that of a resumed run is.
    """

    def __init__(
        self, population: HostPopulation, members: Sequence[Member], start: Snapshot | None
    ) -> None:
        super().__init__(population, members, start)
        self._task = Task.of(population.env, self._config)
        self._gamma = np.array([member.config.gamma for member in population.padded(members)])
        self._owners = [Owner(root, Variation.of(config)) for config, root in members]
        self._takes_turns, self._has_turn = bool(single_instance_reason(population.env)), False
        self._first_step = self.step
        self._open()

    def close(self) -> None:
        Pool.close(self._collecting, self._playing)
        if self._has_turn:
            self._has_turn = False
            _only_simulator.release()

    def recover(self) -> None:
        self._first_step = self.step
        self.close()
        self._open()

    def _open(self) -> None:
        self._collecting = self._pool(self._task, self._config.vector_size)
        task = Task.of(self.population.env.for_evaluation, self._config)
        self._playing = self._pool(task, playing_at_once(task, self._config.eval_episodes))
        self._actions: _Actions | None = None

    def reassign(self, members: Sequence[Member]) -> None:
        super().reassign(members)
        self._gamma = np.array([config.gamma for config, _ in self.population.padded(members)])
        self._actions = None  # They belong to the old hyperparameters, or to another member.

    def train_chunk(self, limit: int | None = None) -> History | None:
        if self._takes_turns and not self._has_turn:
            self._has_turn = _only_simulator.acquire(timeout=CHUNK_SECONDS)
            if not self._has_turn:
                return None
        schedule, stop = self._schedule, self._schedule.stops[self.evals_done]
        end = min(stop, schedule.warmup) if self.step < schedule.warmup else stop
        if self.step < (end := min(end, limit or end)):
            if self._actions is None:
                self._actions = self._resume_episodes()
            # Going to the simulators' thread for every step would cost as much as a small update.
            self._actions = self._collecting.thread.call(self._train_until, end, self._actions)
        evaluations = self._evaluate() if self.step == stop else None
        if self._takes_turns and self.step in (stop, limit):  # Here it may wait for other waves.
            self.close()
            self._open()
        return evaluations

    def _train_until(self, end: int, actions: _Actions) -> _Actions:
        deadline, num_envs = time.perf_counter() + CHUNK_SECONDS, self._schedule.num_envs
        with self.population.settings():
            while self.step < end:
                if self._config.is_offline:
                    rows = Collected.blank(self._task, len(actions))
                else:
                    with self._using(self._collecting) as pool:
                        rows = host_rollout.collect(pool, actions, self.step, num_envs)
                actions = self._turn(rows, 1)
                if time.perf_counter() > deadline:
                    break
        return actions

    @signals.uninterrupted()  # The old state is donated before the new one is kept.
    def _turn(self, rows: Shaped[np.ndarray, "envs width"], steps: int) -> _Actions:
        """Learns from the collected `rows` if `steps` is 1, and returns the next actions."""
        by_member = rows.reshape(len(self._gamma), self._schedule.num_envs, -1)
        best = self.state.best  # Each array costs time in a call, and this one would not change it.
        inputs = self._members, self.state.replace(best=None), by_member
        state, actions = self._programs["turn"](self._shared(steps), *inputs)
        self.state, self.step = state.replace(best=best), self.step + steps
        return np.asarray(actions).reshape(len(rows), -1)

    def _evaluate(self) -> History:
        act = functools.partial(self._programs["greedy"], None, self._members, self.state.learner)
        when = Purpose.EVALUATE, self.step
        if self._takes_turns:
            self._collecting.close()
        with self._using(self._playing) as pool:
            scores = host_rollout.play(pool, act, self._config.eval_episodes, *when, self._gamma)
        inputs = self._members, self.state, scores._replace(info={})
        evaluation, averages, best = self._programs["evaluate"](self._shared(0), *inputs)
        self.state = self.state.replace(averages=averages, best=best)
        # The names in a simulator's info are not known when the program is compiled.
        evaluation = evaluation.with_info(scores)
        return self._record(jax.tree.map(lambda x: np.asarray(x)[:, None], evaluation), [self.step])

    def _shared(self, steps: int) -> _Shared:
        clock = np.array(self._schedule.row(self.step, self.step + steps), np.uint32)
        return clock, self.population.prior.data

    def _resume_episodes(self) -> _Actions:
        """Begins or resumes every episode, and returns the first actions."""
        if self._config.is_offline:
            return self._turn(Collected.blank(self._task, len(self._gamma)), 0)
        pool, num_envs, episodes = self._collecting, self._schedule.num_envs, self.state.episodes
        replay, cursor = self.state.replay, self._schedule.cursor(self.step)
        lengths = np.array(episodes.length).ravel() // self._config.action_repeat
        depth = min(int(lengths.max()), cursor.filled // num_envs)
        by_member = _newest(replay, cursor, depth)
        newest = jax.tree.map(lambda x: np.concatenate(np.asarray(x), 1), by_member)
        with self._using(pool, may_forgive=False):
            lost = host_rollout.restore_episodes(pool, self.step, num_envs, lengths, newest)
        if lost.any():
            replay = _cut(replay, cursor, lost.reshape(-1, num_envs))
        obs, length = pool.obs().reshape(episodes.obs.shape), pool.length.reshape(-1, num_envs)
        episodes = episodes.replace(obs=obs, length=length.copy())
        state = self.state.replace(replay=replay, episodes=episodes)
        self.state = jax.device_put(state, self.population.placement.sharding)
        return self._turn(Collected.blank(self._task, len(lengths)), 0)

    @contextlib.contextmanager
    def _using(self, pool: Pool, may_forgive: bool = True) -> Iterator[Pool]:
        """Yields the pool, and converts the index in a simulator's error to a member's.

        The first step of a resumed run forgives errors, or a repeatable one could never be passed.
        """
        pool.tolerates_errors = may_forgive and 0 < self.step == self._first_step
        try:
            yield pool
        except SimulatorError as error:
            error.index //= len(pool.slots) // self._count
            raise

    def _pool(self, task: Task, width: int) -> Pool:
        slots = [owner for owner in self._owners for _ in range(width)]
        return Pool(task, slots, len(self._gamma) * width)


def _check_instances(env: StaticEnv, num_envs: int, members: int) -> None:
    if not single_instance_reason(dataclasses.replace(env, evaluation=None)):
        num_envs = 1  # Evaluation plays one episode at a time if it has to.
    if (reason := single_instance_reason(env)) and num_envs * members > 1:
        advice = "Set num_envs=1" if num_envs > 1 else "Train one member at a time"
        raise InputError(
            f"This run needs {num_envs * members} instances of the environment at once, but "
            f"{reason}. {advice}, or give each instance a simulator of its own."
        )


_newest = jax.jit(jax.vmap(Replay.newest, (0, None, None)), static_argnums=2)
_cut = jax.jit(jax.vmap(Replay.truncate, (0, None, 0)), donate_argnums=0)


@programs.few_programs
def _jitted(placement: Placement, _key: Hashable) -> Programs:
    """Cached, because JAX reuses what it has compiled only for the same function object."""

    def jit(function: Callable[..., PyTree], **settings: Any) -> Jitted:
        """Jits a function of one member's arrays for a whole wave."""

        @functools.wraps(function)
        def over_members(env: StaticEnv, shared: _Shared | None, *arrays: PyTree) -> PyTree:
            mapped = placement.map_members(lambda own, shared: function(env, shared, *own))
            return mapped(arrays, shared)

        return placement.jit(over_members, static_argnums=0, **settings)

    return Programs(jit_init(placement), jit(turn, donate_argnums=3), jit(greedy), jit(evaluate))


@retrace_if_changed
def turn(
    env: StaticEnv, shared: _Shared, member: Member, state: AgentState, rows: Array
) -> tuple[AgentState, Float[Array, "envs action"]]:
    """Finishes the step that `rows` come from, if the clock spans one, and begins the next."""
    (config, root), span, data = member, Span.of(shared[0]), shared[1]
    task, capacity = Task.of(env, config), state.replay.capacity

    def context_at(index: Array) -> tuple[StepContext, agent.Draws]:
        step = span.start.plus(index)
        draws = agent.draws_at(task, config, capacity, root, step)
        return StepContext(step, span.cursor, index < span.warmup), draws

    def finish(state: AgentState) -> AgentState:
        context, draws = context_at(jnp.int32(0))
        if config.is_offline:
            return agent.update(config, state, context, draws, data)
        step = Collected.split(rows, task.observations.size)
        outcome = step.reward, step.next_obs, step.terminated, step.truncated, step.discount
        transition = Transition.of(state.episodes.obs, step.action, *outcome)
        episodes = state.episodes.replace(obs=step.obs, length=step.length)
        state = agent.act(task, config, state, context, draws)[0].replace(episodes=episodes)
        state, cursor = agent.store(config, state, context, transition)
        return agent.update(config, state, context._replace(cursor=cursor), draws, data)

    state = loops.only_if(span.length > 0, finish, state)
    return state, agent.act(task, config, state, *context_at(span.length))[1]


@jax.named_scope("evaluation")
@retrace_if_changed
def greedy(
    env: StaticEnv, _shared: None, member: Member, learned: LearnerState, obs: Array
) -> Float[Array, "episodes action"]:
    """Chooses actions without noise, within the environment's bounds."""
    return Task.of(env, member.config).to_env_action(
        learner.behaviour_action(member.config, learned, obs)
    )


def evaluate(
    env: StaticEnv, shared: _Shared, member: Member, state: AgentState, scores: Scores
) -> tuple[evaluation.Evaluation, Averages | None, Best]:
    """Evaluates a member whose episodes the host has played, and updates its records."""
    new = evaluation.evaluate(env, *member, state, Span.of(shared[0]), shared[1], scores)
    return new, *state.evaluated(new.mean_return)
