"""Training a wave or a single agent in chunks, on environments that are compiled into the loop."""

import bisect
import functools
import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Lowered, Traced
from jaxtyping import Array, UInt32

from ddpg_jax.agent import agent, evaluation, loop
from ddpg_jax.agent.agent import AgentState
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.agent.prior import Prior
from ddpg_jax.agent.schedule import LONGEST_SPAN, Schedule, Span
from ddpg_jax.backends import programs, signals
from ddpg_jax.backends.types import Jitted, PyTree
from ddpg_jax.buffers.replay import Replay
from ddpg_jax.envs import StaticEnv
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.snapshot import History, Snapshot
from ddpg_jax.population.wave import CHUNK_SECONDS, Member, Population, Wave, jit_init

# The most intervals, the stretches between evaluations, in one compiled call.
_MAX_INTERVALS = 16

# A row holds the six numbers of `Schedule.row`, then whether an evaluation follows.
type _Intervals = UInt32[Array, "rows 7"]
# What all members of a call share: those, and any logged data.
type _Shared = tuple[_Intervals, Replay | None]


class Programs(NamedTuple):
    """The programs of a `DevicePopulation`."""

    init: Jitted
    run: Jitted


class ChunkPlanner:
    """Sizes each chunk to take about `CHUNK_SECONDS`, from the speed of the previous one.

    A chunk ends at a multiple of `block` where it can. A GPU runs whole blocks, so a slow wave
    whose chunks were shorter would spend most of its time on masked steps.
    """

    def __init__(self, block: int) -> None:
        self.block = block
        self.steps = {True: 16, False: 16}  # By whether it is warm-up, which is far faster.
        self.evals = 1

    def next_chunk(
        self, schedule: Schedule, first: int, limit: int | None = None
    ) -> tuple[list[int], int]:
        """Returns the evaluation steps and the last step of a chunk from step `first`."""
        warming_up = first < schedule.warmup
        max_steps, max_evals = self.steps[warming_up], self.evals  # Other waves change these.
        blocks = max((first + max_steps) // self.block, first // self.block + 1)
        end = min(blocks * self.block, schedule.last, limit or schedule.last)
        end = min(end, schedule.warmup) if warming_up else end
        following = bisect.bisect_right(schedule.stops, first)
        stops = [stop for stop in schedule.stops[following : following + max_evals] if stop <= end]
        return stops, stops[-1] if len(stops) == max_evals else end

    def learn(self, warming_up: bool, steps: int, evals: int, seconds: float) -> None:
        """Updates the chunk size from how long a chunk took."""
        self.steps[warming_up] = min(1 + int(steps * CHUNK_SECONDS / seconds), LONGEST_SPAN)
        if evals:
            self.evals = min(1 + int(evals * CHUNK_SECONDS / seconds), _MAX_INTERVALS - 1)


class DevicePopulation(Population):
    """A population whose environment is a JAX function, inside the training program."""

    def wave(self, members: Sequence[Member], start: Snapshot | None = None) -> "DeviceWave":
        return DeviceWave(self, members, start)

    @staticmethod
    def lowered(
        env: StaticEnv, schedule: Schedule, example: Member, placement: Placement, prior: Prior
    ) -> Iterator[tuple[str, Lowered]]:
        init = _jitted(placement, example.program_key(env, schedule, prior)).init
        inputs = placement.wave_shapes(example), placement.shared_shapes(prior)
        yield "init", init.lower(env, schedule.capacity, *inputs)
        yield "run", traced_run(env, schedule, example, placement, prior).lower()

    @functools.cached_property
    def planner(self) -> ChunkPlanner:
        with programs.shaped_for(self.placement.devices[0].platform):
            return ChunkPlanner(loop.gpu_block_length(self.env, self.example.config))


class DeviceWave(Wave):
    """A wave that trains and evaluates a whole chunk in one compiled call."""

    def __init__(
        self, population: DevicePopulation, members: Sequence[Member], start: Snapshot | None
    ) -> None:
        super().__init__(population, members, start)
        self._planner, self._configs = population.planner, [member.config for member in members]

    def train_chunk(self, limit: int | None = None) -> History | None:
        if self.step == 0 and self.needs_evaluation:
            return self._record(self._run([0], 0), [0])
        schedule, planner = self._schedule, self._planner
        warming_up, first = self.step < schedule.warmup, self.step
        stops, end = planner.next_chunk(schedule, first, limit)
        start = time.perf_counter()
        evaluations = self._run(stops, end)
        planner.learn(warming_up, self.step - first, len(stops), time.perf_counter() - start)
        if first == 0:
            counts = np.asarray(self.state.dropped.low).tolist()
            for config, dropped in zip(self._configs, counts, strict=False):
                agent.check_dropped(self.population.env, config, dropped, end)
        return self._record(evaluations, stops) if stops else None

    def advance(self, steps: int) -> None:
        """Trains without evaluating."""
        self._run([], self.step + steps)

    def _run(self, stops: Sequence[int], end: int) -> Evaluation:
        intervals = interval_table(self._schedule, self.step, stops, end)
        shared = intervals, self.population.prior.data
        self.state, evaluations = self._programs["run"](self._members, self.state, shared)
        self.state.dropped.low.block_until_ready()
        self.step = end
        return evaluations


def traced_run(
    env: StaticEnv,
    schedule: Schedule,
    example: Member,
    placement: Placement,
    prior: Prior | None = None,
) -> Traced:
    """Traces the training program from shapes alone, so it can be lowered for absent devices."""
    prior = prior or Prior()
    state = agent.init.eval_shape(env, schedule.capacity, *example, prior)
    run = _jitted(placement, example.program_key(env, schedule, prior)).run
    members, state = placement.wave_shapes((example, state))
    shared = interval_table(schedule, 0, [], 0), placement.shared_shapes(prior.data)
    return run.trace(env, members, state, shared)


def interval_table(
    schedule: Schedule, first: int, stops: Sequence[int], end: int
) -> UInt32[np.ndarray, "rows 7"]:
    """Encodes a chunk as one array, which is quickest to send to a device.

    It has a row for each interval, one for where the last interval ends, and then rows of zeros.
    """
    points = [first, *stops, *([end] if end > max(stops, default=first) else [])]
    table = np.zeros((_MAX_INTERVALS + 1, 7), np.uint32)
    for i, (start, stop) in enumerate(itertools.pairwise([*points, end])):
        table[i] = *schedule.row(start, stop), i < len(stops)
    return table


@programs.few_programs
def _jitted(placement: Placement, _key: Hashable) -> Programs:
    """Cached, because JAX reuses what it has compiled only for the same function object."""

    def run(env: StaticEnv, members: Member, state: AgentState, shared: _Shared) -> PyTree:
        run_all = placement.map_members(functools.partial(run_intervals, env))
        return run_all((members, state), shared)

    return Programs(jit_init(placement), placement.jit(run, static_argnums=0, donate_argnums=2))


def run_intervals(
    env: StaticEnv, inputs: tuple[Member, AgentState], shared: _Shared
) -> tuple[AgentState, Evaluation]:
    """Trains one member through a chunk, evaluating after the intervals that ask for it.

    Several evaluations share a call, since a call costs as much as one of them.

    Returns:
        The new state, and the evaluations along an axis of `_MAX_INTERVALS`, padded with zeros.
    """
    ((config, root), state), (intervals, data) = inputs, shared
    evaluate = jax.jit(functools.partial(evaluation.evaluate, env, config, root))
    shapes = evaluate.eval_shape(state, Span.of(intervals[0]), data)

    def interval(i: Array, carry: tuple[AgentState, Evaluation]) -> tuple[AgentState, Evaluation]:
        state, evaluations = carry
        state = loop.advance(env, config, root, state, Span.of(intervals[i]), data)

        def with_evaluation() -> PyTree:
            new = evaluate(state, Span.of(intervals[i + 1]), data)
            columns = jax.tree.map(lambda column, x: column.at[i].set(x), evaluations, new)
            return columns, *state.evaluated(new.mean_return)

        evaluations, averages, best = jax.lax.cond(
            intervals[i, 6] > 0, with_evaluation, lambda: (evaluations, state.averages, state.best)
        )
        return state.replace(averages=averages, best=best), evaluations

    blank = jax.tree.map(lambda x: jnp.zeros(_MAX_INTERVALS, x.dtype), shapes)
    count = ((intervals[:, 4] > 0) | (intervals[:, 6] > 0)).sum(dtype=jnp.int32)
    return jax.lax.fori_loop(0, count, interval, (state, blank))


class SingleAgent:
    """The training state of one agent, which advances a chunk at a time.

    It runs a wave's program with no axis for members, since taking that axis off would copy replay.
    `state` and `step` agree whenever Ctrl-C can arrive, though a chunk may still be running.
    """

    def __init__(
        self,
        env: StaticEnv,
        schedule: Schedule,
        member: Member,
        placement: Placement,
        prior: Prior,
        start: AgentState | None,
    ) -> None:
        self._env, self._schedule, self._member, self._data = env, schedule, member, prior.data
        key = member.program_key(env, schedule, prior)
        block = loop.gpu_block_length(env, member.config)
        init, self._program, self._planner = _jitted_alone(placement, block, key)
        self._evaluated: list[tuple[Sequence[int], Evaluation]] = []
        self._waiter, self.step = ThreadPoolExecutor(1), schedule.first
        if start is None:
            self.state: AgentState = init(env, schedule.capacity, member, prior)
        else:  # Each chunk donates its state, and this one is the user's.
            self.state = jax.device_put(start, may_alias=False)
        # This compiles, here where Ctrl-C is not deferred, and evaluates a new run at step 0.
        stops = [0] if schedule.first == 0 else []
        evaluations = self._run(stops, self.step)
        if stops:
            self._wait()
            self._evaluated.append((stops, evaluations))

    def train_chunk(self, limit: int | None) -> None:
        """Trains one chunk, up to step `limit` at most."""
        first, start = self.step, time.perf_counter()
        stops, end = self._planner.next_chunk(self._schedule, first, limit)
        with signals.uninterrupted():
            evaluations = self._run(stops, end)
        self._wait()
        if first == 0:
            agent.check_dropped(self._env, self._member.config, int(self.state.dropped.low), end)
        if stops:
            self._evaluated.append((stops, evaluations))
        seconds = time.perf_counter() - start
        self._planner.learn(first < self._schedule.warmup, end - first, len(stops), seconds)

    def history(self, first_chunk: int = 0) -> History:
        """Returns the evaluations as `[1, evals]` columns, like a wave of one.

        Args:
            first_chunk: Where to start, among the chunks that made any evaluation.
        """
        chunks = [
            {name: x[None, : len(stops)] for name, x in evaluations.columns().items()}
            | {"step": np.array([stops]) * self._schedule.num_envs}
            for stops, evaluations in self._evaluated[first_chunk:]
        ]
        return jax.tree.map(lambda *columns: np.hstack(columns), *chunks) if chunks else {}

    def _wait(self) -> None:
        """Ctrl-C would not end `block_until_ready`, and one evaluation can take many seconds."""
        ready = self._waiter.submit(self.state.dropped.low.block_until_ready)
        while not wait([ready], signals.WAKE_SECONDS).done:
            pass
        ready.result()

    def _run(self, stops: Sequence[int], end: int) -> Evaluation:
        intervals = interval_table(self._schedule, self.step, stops, end)
        outputs = self._program(self._env, self._member, self.state, (intervals, self._data))
        self.state, evaluations, self.trained = outputs
        self.step = end
        return evaluations


@programs.few_programs
def _jitted_alone(
    placement: Placement, block: int, _key: Hashable
) -> tuple[Jitted, Jitted, ChunkPlanner]:
    def init(env: StaticEnv, capacity: int, member: Member, prior: Prior) -> AgentState:
        return agent.init(env, capacity, *member, prior)

    def _run(env: StaticEnv, member: Member, state: AgentState, shared: _Shared) -> PyTree:
        state, evaluations = run_intervals(env, (member, state), shared)
        return state, evaluations, agent.trained(member.config, state)

    jit = functools.partial(placement.jit, static_argnums=0)
    return jit(init, static_argnums=(0, 1)), jit(_run, donate_argnums=2), ChunkPlanner(block)
