"""Training a wave on host environments, alternating compiled calls with simulator steps."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Lowered
from jaxtyping import Array, Float, Shaped, UInt32

from ddpg_jax.agent import agent, evaluation, goals, host_rollout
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
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.host import worker_choice
from ddpg_jax.envs.host.pool import Owner, Pool
from ddpg_jax.envs.host.vector_stepper import check_vector
from ddpg_jax.envs.host.worker_choice import Demand
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import retrace_if_changed
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import SimulatorError
from ddpg_jax.population.bundling import Bundled, Bundler
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.snapshot import History, Snapshot
from ddpg_jax.population.wave import CHUNK_SECONDS, Member, Population, Wave, jit_init

# Held by the wave that has a simulator open of which there can be only one.
_only_simulator = threading.Lock()
# These share the cores among their worker processes.
_open_waves = weakref.WeakSet["HostWave"]()
# Resuming reads the replay buffer in blocks of vector steps, since episodes of images are large.
_BLOCK_BYTES, _LONGEST_BLOCK = 2**25, 64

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
        join: Joins the state's small arrays, as `turn` takes them.
        split: Inverts `join`.
    """

    init: Jitted
    turn: Jitted
    greedy: Jitted
    evaluate: Jitted
    join: Jitted
    split: Jitted


class HostPopulation(Population):
    """A population whose environments are simulators that run outside JAX."""

    def wave(self, members: Sequence[Member], start: Snapshot | None = None) -> "HostWave":
        return HostWave(self, members, start)

    @staticmethod
    def lowered(
        env: StaticEnv, schedule: Schedule, example: Member, placement: Placement, prior: Prior
    ) -> Iterator[tuple[str, Lowered]]:
        config = example.config
        training, evaluating = _demands(env, config, schedule, placement.wave_size)
        task = training.task
        if not config.is_offline:
            check_vector(task, config.num_envs)
            worker_choice.prepare(training)
        worker_choice.prepare(evaluating)
        obs = np.zeros((config.eval_episodes, task.observations.size), np.float32)
        rows = Collected.blank(task, config.vector_size)
        state = agent.init.eval_shape(env, schedule.capacity, *example, prior)
        bundler = Bundler.of(changing := state.replace(best=None))
        jitted = _jitted(placement, bundler, example.program_key(env, schedule, prior))
        bundled = jax.eval_shape(bundler.bundle, changing)
        shapes = state, bundled, rows, obs[: evaluating.width], Tally.start(obs).scores
        members, (state, bundled, rows, obs, scores) = placement.wave_shapes((example, shapes))
        prior = placement.shared_shapes(prior)
        shared = np.zeros(6, np.uint32), prior.data
        yield "turn", jitted.turn.lower(env, shared, members, bundled, rows)
        yield "init", jitted.init.lower(env, schedule.capacity, members, prior)
        yield "greedy", jitted.greedy.lower(env, None, members, state.learner, obs)
        yield "evaluate", jitted.evaluate.lower(env, shared, members, state, scores)
        yield "join", jitted.join.lower(env, None, state.replace(best=None))
        yield "split", jitted.split.lower(env, None, bundled.joined)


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
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.state)
        self._bundler = Bundler.of(one.replace(best=None))
        self._task = Task.of(population.env, self._config)
        self._gamma = np.array([member.config.gamma for member in population.padded(members)])
        self._first_members, self._has_turn = members, False
        self._first_step = self.step
        if self._config.hindsight is not None:
            with _only_simulator if self._is_sole_instance() else contextlib.nullcontext():
                for config, _ in members:  # Each member's parameters have a reward of their own.
                    goals.of(Task.of(population.env, config), config)
        self._open()

    def _is_sole_instance(self) -> bool:
        return _demands(self.population.env, self._config, self._schedule, 1)[0].is_sole_instance

    @property
    def state(self) -> AgentState:
        """The members' states. Between one turn and the next, they stay bundled."""
        if isinstance(held := self._held, Bundled):
            with self.population.settings():
                small = self._programs["split"](None, held.joined)
            return self._bundler.assemble(small, held.others).replace(best=self._best)
        return held

    @state.setter
    def state(self, state: AgentState) -> None:
        self._held: AgentState | Bundled = state
        self._best = state.best

    def close(self) -> None:
        Pool.close(self._collecting, self._playing)
        _open_waves.discard(self)
        if self._has_turn:
            self._has_turn = False
            _only_simulator.release()

    def recover(self) -> None:
        self._first_step = self.step
        self.close()
        self._open()

    def _open(self) -> None:
        env, config = self.population.env, self._config
        _open_waves.add(self)
        training, evaluating = _demands(env, config, self._schedule, self._count)
        self._collecting = self._pool(training, lambda config: config)
        self._playing = self._pool(evaluating, env.evaluation_config)
        self._takes_turns = training.is_sole_instance or evaluating.is_sole_instance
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
        if not isinstance(held := self._held, Bundled):
            state = held.replace(best=None)
            held = Bundled(self._programs["join"](None, state), self._bundler.others_of(state))
        held, actions = self._programs["turn"](self._shared(steps), self._members, held, by_member)
        self._held, self.step = held, self.step + steps
        return np.asarray(actions).reshape(len(rows), -1)

    def _evaluate(self) -> History:
        state = self.state
        act = functools.partial(self._programs["greedy"], None, self._members, state.learner)
        when = Purpose.EVALUATE, self.step
        if self._takes_turns:
            self._collecting.close()
        with self._using(self._playing) as pool:
            scores = host_rollout.play(pool, act, self._config.eval_episodes, *when, self._gamma)
        inputs = self._members, state, scores._replace(info={})
        evaluation, averages, best = self._programs["evaluate"](self._shared(0), *inputs)
        self.state = state.replace(averages=averages, best=best)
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
        pool, num_envs, state = self._collecting, self._schedule.num_envs, self.state
        episodes, replay, cursor = state.episodes, state.replay, self._schedule.cursor(self.step)
        lengths = np.array(episodes.length).ravel() // self._config.action_repeat
        stored, newest = cursor.filled // num_envs, _reader(replay, cursor, episodes.obs.nbytes)
        with self._using(pool, may_forgive=False):
            lost = host_rollout.restore_episodes(pool, self.step, num_envs, lengths, stored, newest)
        if (lost := lost & (lengths > 0)).any():
            replay = _cut(replay, cursor, lost.reshape(-1, num_envs))
        obs, length = pool.obs().reshape(episodes.obs.shape), pool.length.reshape(-1, num_envs)
        episodes = episodes.replace(obs=obs, length=length.copy())
        state = state.replace(replay=replay, episodes=episodes)
        self.state = jax.device_put(state, self.population.placement.sharding)
        return self._turn(Collected.blank(self._task, len(lengths)), 0)

    @contextlib.contextmanager
    def _using(self, pool: Pool, may_forgive: bool = True) -> Iterator[Pool]:
        """Yields the pool, and converts the index in a simulator's error to a member's.

        The first step of a resumed run forgives errors, or a repeatable one could never be passed.
        So does the evaluation at step 0, before which there is nothing to resume from.
        """
        if self.step == 0:
            pool.tolerates_errors = pool is self._playing
        else:
            pool.tolerates_errors = may_forgive and self.step == self._first_step
        try:
            yield pool
        except SimulatorError as error:
            error.index //= len(pool.slots) // self._count
            raise

    def _pool(self, demand: Demand, adapt: Callable[[Config], Config]) -> Pool:
        owners = [Owner(root, Variation.of(adapt(config))) for config, root in self._first_members]
        slots = [owner for owner in owners for _ in range(demand.width)]
        rows, workers = len(self._gamma) * demand.width, worker_choice.count(demand, _open_waves)
        return Pool(demand.task, slots, rows, workers=workers, members=self._count)


def _demands(
    env: StaticEnv, config: Config, schedule: Schedule, members: int
) -> tuple[Demand, Demand]:
    """Returns what a wave asks of the environments for training and for evaluation."""
    played = Task.of(env.for_evaluation, env.evaluation_config(config))
    steps = (schedule.last - schedule.first) * config.num_envs
    shared = members, steps, config.workers
    training = Demand(Task.of(env, config), config.vector_size, *shared)
    width = playing_at_once(played, config.eval_episodes)
    return training, Demand(played, width, *shared, training.needs_isolation and not env.evaluation)


def _reader(replay: Replay, cursor: Cursor, obs_bytes: int) -> Callable[[int], Transition]:
    """Returns a function that gives the vector step so many steps back, for all members."""
    size = min(max(_BLOCK_BYTES // obs_bytes, 1), _LONGEST_BLOCK)

    @functools.lru_cache(maxsize=1)
    def block(index: int) -> Transition:
        by_member = _newest(replay, cursor, size, index * size)
        return jax.tree.map(lambda x: np.concatenate(np.asarray(x), 1), by_member)

    def read(back: int) -> Transition:
        index, offset = divmod(back - 1, size)
        return Transition._make(x[-1 - offset] for x in block(index))

    return read


_newest = jax.jit(jax.vmap(Replay.newest, (0, None, None, None)), static_argnums=2)
_cut = jax.jit(jax.vmap(Replay.truncate, (0, None, 0)), donate_argnums=0)


@programs.few_programs
def _jitted(placement: Placement, bundler: Bundler, _key: Hashable) -> Programs:
    """Cached, because JAX reuses what it has compiled only for the same function object."""

    def jit(function: Callable[..., PyTree], **settings: Any) -> Jitted:
        """Jits a function of one member's arrays for a whole wave."""

        @functools.wraps(function)
        def over_members(env: StaticEnv, shared: _Shared | None, *arrays: PyTree) -> PyTree:
            mapped = placement.map_members(lambda own, shared: function(env, shared, *own))
            return mapped(arrays, shared)

        return placement.jit(over_members, static_argnums=0, **settings)

    def join(env: StaticEnv, _shared: None, state: AgentState) -> list[Array]:
        return bundler.join(state)

    def split(env: StaticEnv, _shared: None, joined: list[Array]) -> dict[int, Array]:
        return bundler.split(joined)

    def turn(env: StaticEnv, *inputs: PyTree) -> PyTree:
        return take_turn(env, bundler, *inputs)

    others = jit(greedy), jit(evaluate), jit(join), jit(split)
    return Programs(jit_init(placement), jit(turn, donate_argnums=3), *others)


@retrace_if_changed
def take_turn(
    env: StaticEnv, bundler: Bundler, shared: _Shared, member: Member, held: Bundled, rows: Array
) -> tuple[Bundled, Float[Array, "envs action"]]:
    """Finishes the step that `rows` come from, if the clock spans one, and begins the next."""
    (config, root), span, data = member, Span.of(shared[0]), shared[1]
    task, capacity = Task.of(env, config), bundler.unbundle(held).replay.capacity
    run_goals = goals.of(task, config)

    def context_at(index: Array) -> tuple[StepContext, agent.Draws]:
        step = span.start.plus(index)
        draws = agent.draws_at(task, config, capacity, root, step)
        return StepContext(step, span.cursor, index < span.warmup), draws

    def finish(state: AgentState) -> AgentState:
        context, draws = context_at(jnp.int32(0))
        if config.is_offline:
            return agent.update(config, state, context, draws, data, run_goals)
        step, dropped = Collected.of(task, state.episodes.obs, rows), state.dropped
        episodes = state.episodes.replace(obs=step.obs, length=step.length)
        state = agent.act(task, config, state, context, draws)[0].replace(episodes=episodes)
        state, cursor = agent.store(config, state, context, step.transition, run_goals)
        is_faulty = (step.transition.outcome == int(Outcome.DROPPED)) & ~step.is_idle
        state = state.replace(dropped=dropped.plus(is_faulty.sum()))
        return agent.update(config, state, context._replace(cursor=cursor), draws, data, run_goals)

    held = loops.only_if(
        span.length > 0, lambda x: bundler.bundle(finish(bundler.unbundle(x))), held
    )
    return held, agent.act(task, config, bundler.unbundle(held), *context_at(span.length))[1]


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
