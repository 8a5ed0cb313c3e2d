"""Training a wave on host environments: one compiled call, then one batch of steps, in turn."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.agent import agent, evaluation, host_rollout
from ddpg_jax.agent.agent import AgentState, StepContext
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.agent.host_rollout import Collected, playing_at_once
from ddpg_jax.agent.rollout import Scores, Tally
from ddpg_jax.agent.schedule import Span
from ddpg_jax.algorithm import learner
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import loops, programs, signals
from ddpg_jax.backends.keys import Purpose
from ddpg_jax.buffers.replay import Replay
from ddpg_jax.buffers.transitions import Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv, only_one_because
from ddpg_jax.envs.host.pool import Owner, Pool
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import up_to_date
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError, SimulatorError
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.population.wave import CHUNK_SECONDS, Member, Population, Wave, jit_init

# Held by the wave that has a simulator open of which there can be only one.
_only_simulator = threading.Lock()


class Programs(NamedTuple):
    init: Any
    turn: Any
    greedy: Any
    evaluate: Any


class HostPopulation(Population):
    def wave(self, members: Sequence[Member], start: Snapshot | None = None) -> "HostWave":
        return HostWave(self, members, start)

    def _compile(self, members: Member) -> Programs:
        env, capacity, config = self.env, self.schedule.capacity, self.example.config
        jitted = _jitted(self.placement, env, capacity, programs.structure(self.example))
        task, clock = Task.of(env, config), np.zeros(6, np.uint32)
        _check_instances(env, config.num_envs, self.placement.wave_size)
        obs = np.zeros((config.eval_episodes, task.observations.size), np.float32)
        rows = Collected.blank(task, config.num_envs)
        state = agent.init.eval_shape(env, capacity, *self.example)
        shapes = state, rows, obs[: playing_at_once(task, len(obs))], Tally.start(obs).scores
        state, rows, playing, scores = self.placement.in_wave(shapes)
        with ThreadPoolExecutor(2) as pool:

            def compiling(function: Any, *args: Any) -> Any:
                return pool.submit(function.lower(env, *args).compile)

            turn = compiling(jitted.turn, members, state, rows, clock)
            init = compiling(jitted.init, capacity, members)
            greedy = compiling(jitted.greedy, members, state.learner, playing)
            evaluate = compiling(jitted.evaluate, members, state, scores, clock)
        return Programs(init.result(), turn.result(), greedy.result(), evaluate.result())


class HostWave(Wave):
    """If a simulator raises, the wave is left whole at the last step that all of them took.

    Where only one simulator can be open, training and evaluation take turns, and so do waves. The
    episode that an evaluation interrupts is picked up afterwards, as that of a resumed run is.
    """

    def __init__(
        self, population: HostPopulation, members: Sequence[Member], start: Snapshot | None
    ) -> None:
        super().__init__(population, members, start)
        self._task = Task.of(population.env, self._config)
        self._gamma = np.array([member.config.gamma for member in population.padded(members)])
        self._owners = [Owner(root, Variation.of(config)) for config, root in members]
        self._takes_turns, self._has_turn = bool(only_one_because(population.env)), False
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
        self._collecting = self._pool(self._config.num_envs)
        self._playing = self._pool(playing_at_once(self._task, self._config.eval_episodes))
        self._actions: np.ndarray | None = None

    def reassign(self, members: Sequence[Member]) -> None:
        super().reassign(members)
        self._gamma = np.array([each.config.gamma for each in self.population.padded(members)])
        self._actions = None  # They were chosen under the old numbers, or for another's episodes.

    def train_chunk(self, limit: int | None = None) -> dict[str, np.ndarray] | None:
        if self._takes_turns and not self._has_turn:
            self._has_turn = _only_simulator.acquire(timeout=CHUNK_SECONDS)
            if not self._has_turn:
                return None
        schedule, stop = self._schedule, self._schedule.stops[self.generation]
        end = min(stop, schedule.warmup) if self.step < schedule.warmup else stop
        if self.step < (end := min(end, limit or end)):
            if self._actions is None:
                self._actions = self._pick_up()
            # Going to the simulators' thread for every step would cost as much as a small update.
            self._actions = self._collecting.home.call(self._train_until, end, self._actions)
        evaluations = self._evaluate() if self.step == stop else None
        if self._takes_turns and self.step in (stop, limit):  # Here it may wait for other waves.
            self.close()
            self._open()
        return evaluations

    def _train_until(self, end: int, actions: np.ndarray) -> np.ndarray:
        deadline, num_envs = time.perf_counter() + CHUNK_SECONDS, self._schedule.num_envs
        with self.population.settings():
            while self.step < end:
                with self._using(self._collecting) as pool:
                    rows = host_rollout.collect(pool, actions, self.step, num_envs)
                actions = self._turn(rows, 1)
                if time.perf_counter() > deadline:
                    break
        return actions

    @signals.uninterrupted()  # Between using up the state and keeping the next.
    def _turn(self, rows: np.ndarray, steps: int) -> np.ndarray:
        """Learns from `rows` if they are a step, and returns the next actions."""
        clock = np.array(self._schedule.row(self.step, self.step + steps), np.uint32)
        by_member = rows.reshape(len(self._gamma), self._schedule.num_envs, -1)
        self.state, actions = self._programs.turn(self._members, self.state, by_member, clock)
        self.step += steps
        return np.asarray(actions).reshape(len(rows), -1)

    def _evaluate(self) -> dict[str, np.ndarray]:
        act = functools.partial(self._programs.greedy, self._members, self.state.learner)
        when = Purpose.EVALUATE, self.step
        if self._takes_turns:
            self._collecting.close()
        with self._using(self._playing) as pool:
            scores = host_rollout.play(pool, act, self._config.eval_episodes, *when, self._gamma)
        clock = np.array(self._schedule.row(self.step, self.step), np.uint32)
        evaluation = self._programs.evaluate(self._members, self.state, scores, clock)
        return self._record(jax.tree.map(lambda x: np.asarray(x)[:, None], evaluation), [self.step])

    def _pick_up(self) -> np.ndarray:
        """Begins or resumes every episode, and returns the first actions."""
        pool, num_envs, episodes = self._collecting, self._schedule.num_envs, self.state.episodes
        replay, cursor = self.state.replay, self._schedule.cursor(self.step)
        lengths = np.array(episodes.length).ravel()
        depth = min(int(lengths.max()), cursor.filled // num_envs)
        newest = jax.tree.map(
            lambda x: np.concatenate(np.asarray(x), 1), _newest(replay, cursor, depth)
        )
        with self._using(pool, may_forgive=False):
            lost = host_rollout.pick_up(pool, self.step, num_envs, lengths, newest)
        if lost.any():
            replay = _cut(replay, cursor, lost.reshape(-1, num_envs))
        obs, length = pool.obs().reshape(episodes.obs.shape), pool.length.reshape(-1, num_envs)
        state = self.state.replace(
            replay=replay, episodes=episodes.replace(obs=obs, length=length.copy())
        )
        self.state = jax.device_put(state, self.population.placement.sharding)
        return self._turn(Collected.blank(self._task, len(lengths)), 0)

    @contextlib.contextmanager
    def _using(self, pool: Pool, may_forgive: bool = True) -> Iterator[Pool]:
        """A resumed run meets a repeatable error again at once, and could never get past it."""
        pool.is_forgiving = may_forgive and 0 < self.step == self._first_step
        try:
            yield pool
        except SimulatorError as error:
            error.index //= len(pool.slots) // self._count
            raise

    def _pool(self, width: int) -> Pool:
        slots = [owner for owner in self._owners for _ in range(width)]
        return Pool(self._task, slots, len(self._gamma) * width)


def _check_instances(env: StaticEnv, num_envs: int, members: int) -> None:
    if (reason := only_one_because(env)) and num_envs * members > 1:
        advice = "Set num_envs=1" if num_envs > 1 else "Train one member at a time"
        raise InputError(
            f"This run needs {num_envs * members} instances of the environment at once, but "
            f"{reason}. {advice}, or give each instance a simulator of its own."
        )


_newest = jax.jit(jax.vmap(Replay.newest, (0, None, None)), static_argnums=2)
_cut = jax.jit(jax.vmap(Replay.cut, (0, None, 0)), donate_argnums=0)


@programs.few_programs
def _jitted(placement: Placement, *_program: Hashable) -> Programs:
    """Cached, because JAX reuses what it has compiled only for the same function object."""
    jit = functools.partial(placement.jit, static_argnums=0)

    def spread(function: Callable[..., Any], env: StaticEnv, *own: Any, clock: Any = None) -> Any:
        def of_one(own: Any, clock: Any) -> Any:
            (config, root), *arrays = own
            return function(env, config, root, *arrays, clock if clock is None else Span.of(clock))

        return placement.spread(of_one)(own, clock)

    def turn(env: StaticEnv, members: Member, state: Any, rows: Any, clock: Any) -> Any:
        return spread(_turn, env, members, state, rows, clock=clock)

    def greedy(env: StaticEnv, members: Member, learned: Any, obs: Any) -> Any:
        return spread(_greedy, env, members, learned, obs)

    def evaluate(env: StaticEnv, members: Member, state: Any, scores: Any, clock: Any) -> Any:
        return spread(_evaluate, env, members, state, scores, clock=clock)

    return Programs(jit_init(placement), jit(turn, donate_argnums=2), jit(greedy), jit(evaluate))


@up_to_date
def _turn(
    env: StaticEnv, config: Config, root: jax.Array, state: AgentState, rows: jax.Array, span: Span
) -> tuple[AgentState, jax.Array]:
    """Finishes the step that `rows` come from, if `span` has one, and begins the next."""
    task, capacity = Task.of(env, config), state.replay.capacity

    def moment(index: Any) -> tuple[StepContext, agent.Draws]:
        step = span.start.plus(index)
        draws = agent.draws_at(task, config, capacity, root, step)
        return StepContext(step, span.cursor, index < span.warmup), draws

    def finish(state: AgentState) -> AgentState:
        now, got = moment(jnp.int32(0)), Collected.split(rows, task.observations.size)
        outcome = got.reward, got.next_obs, got.terminated, got.truncated, got.discount
        seen = Transition.of(state.episodes.obs, got.action, *outcome)
        episodes = state.episodes.replace(obs=got.obs, length=got.length)
        noise, _ = agent.act(task, config, state, *now)
        return agent.learn(config, state.replace(episodes=episodes, noise=noise), *now, seen)[0]

    state = loops.only_if(span.length > 0, finish, state)
    return state, agent.act(task, config, state, *moment(span.length))[1]


@jax.named_scope("evaluation")
@up_to_date
def _greedy(
    env: StaticEnv, config: Config, _root: Any, learned: LearnerState, obs: jax.Array, _span: None
) -> jax.Array:
    return Task.of(env, config).executable(learner.choose(config, learned, obs))


def _evaluate(
    env: StaticEnv, config: Config, root: jax.Array, state: AgentState, scores: Scores, now: Span
) -> Evaluation:
    return evaluation.evaluate(env, config, root, state, now, scores)
