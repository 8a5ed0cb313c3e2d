"""Training a wave whose environments are compiled into the loop."""

import bisect
import functools
import itertools
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.agent import agent, evaluation, loop
from ddpg_jax.agent.agent import AgentState
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.agent.schedule import LONGEST_SPAN, Schedule, Span
from ddpg_jax.backends import programs
from ddpg_jax.envs import StaticEnv
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.population.wave import CHUNK_SECONDS, Member, Population, Wave, jit_init

_MOST_LEGS = 16


class Programs(NamedTuple):
    init: Any
    run: Any


class ChunkPlanner:
    """How much fits in a chunk, going by the last one.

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
        """The evaluations of a chunk that begins at step `first`, and the step at which it ends."""
        warming_up = first < schedule.warmup
        most_steps, most_evals = self.steps[warming_up], self.evals  # Other waves change these.
        blocks = max((first + most_steps) // self.block, first // self.block + 1)
        end = min(blocks * self.block, schedule.last, limit or schedule.last)
        end = min(end, schedule.warmup) if warming_up else end
        following = bisect.bisect_right(schedule.stops, first)
        stops = [stop for stop in schedule.stops[following : following + most_evals] if stop <= end]
        return stops, stops[-1] if len(stops) == most_evals else end

    def learn(self, warming_up: bool, steps: int, evals: int, seconds: float) -> None:
        self.steps[warming_up] = min(1 + int(steps * CHUNK_SECONDS / seconds), LONGEST_SPAN)
        if evals:
            self.evals = min(1 + int(evals * CHUNK_SECONDS / seconds), _MOST_LEGS - 1)


class DevicePopulation(Population):
    def __init__(
        self, env: StaticEnv, schedule: Schedule, example: Member, placement: Placement
    ) -> None:
        super().__init__(env, schedule, example, placement)
        with programs.shaped_for(placement.devices[0].platform):
            self.pace = ChunkPlanner(loop.steps_at_no_waste(env, example.config))

    def wave(self, members: Sequence[Member], start: Snapshot | None = None) -> "DeviceWave":
        return DeviceWave(self, members, start)

    def _compile(self, members: Member) -> Programs:
        env, capacity = self.env, self.schedule.capacity
        jitted = _jitted(self.placement, env, capacity, programs.structure(self.example))
        with ThreadPoolExecutor(1) as pool:  # Tracing the other leaves a core idle.
            init = pool.submit(jitted.init.lower(env, capacity, members).compile)
            run = traced_run(env, self.schedule, self.example, self.placement).lower().compile()
        return Programs(init.result(), run)


class DeviceWave(Wave):
    def __init__(
        self, population: DevicePopulation, members: Sequence[Member], start: Snapshot | None
    ) -> None:
        super().__init__(population, members, start)
        self._pace, self._configs = population.pace, [member.config for member in members]

    def train_chunk(self, limit: int | None = None) -> dict[str, np.ndarray] | None:
        schedule, pace = self._schedule, self._pace
        warming_up, first = self.step < schedule.warmup, self.step
        stops, end = pace.next_chunk(schedule, first, limit)
        start = time.perf_counter()
        evaluations = self._run(stops, end)
        pace.learn(warming_up, self.step - first, len(stops), time.perf_counter() - start)
        if first == 0:
            counts = np.asarray(self.state.dropped.low).tolist()
            for config, dropped in zip(self._configs, counts, strict=False):
                agent.check_dropped(self.population.env, config, dropped, end)
        return self._record(evaluations, stops) if stops else None

    def advance(self, steps: int) -> None:
        """Trains without evaluating."""
        self._run([], self.step + steps)

    def _run(self, stops: Sequence[int], end: int) -> Evaluation:
        legs = leg_table(self._schedule, self.step, stops, end)
        self.state, evaluations = self._programs.run(self._members, self.state, legs)
        self.state.dropped.low.block_until_ready()
        self.step = end
        return evaluations


def traced_run(env: StaticEnv, schedule: Schedule, example: Member, placement: Placement) -> Any:
    """The training program, from shapes alone, so that it can be lowered for absent devices."""
    state = agent.init.eval_shape(env, schedule.capacity, *example)
    jitted = _jitted(placement, env, schedule.capacity, programs.structure(example))
    return jitted.run.trace(
        env, *placement.in_wave((example, state)), leg_table(schedule, 0, [], 0)
    )


def leg_table(schedule: Schedule, first: int, stops: Sequence[int], end: int) -> np.ndarray:
    """A row for each leg, and one for where the last ends. One array is quickest to send."""
    points = [first, *stops, *([end] if end > max(stops, default=first) else [])]
    table = np.zeros((_MOST_LEGS + 1, 7), np.uint32)
    for i, (start, stop) in enumerate(itertools.pairwise([*points, end])):
        table[i] = *schedule.row(start, stop), i < len(stops)
    return table


@programs.few_programs
def _jitted(placement: Placement, *_program: Hashable) -> Programs:
    """Cached, because JAX reuses what it has compiled only for the same function object."""

    def run(env: StaticEnv, members: Member, state: AgentState, legs: jax.Array) -> Any:
        return placement.spread(functools.partial(run_legs, env))((members, state), legs)

    return Programs(jit_init(placement), placement.jit(run, static_argnums=0, donate_argnums=2))


def run_legs(
    env: StaticEnv, own: tuple[Member, AgentState], legs: jax.Array
) -> tuple[AgentState, Evaluation]:
    """Several evaluations share a call, since the call would cost as much as one of them."""
    (config, root), state = own
    evaluate = jax.jit(functools.partial(evaluation.evaluate, env, config, root))
    shapes = evaluate.eval_shape(state, Span.of(legs[0]))

    def leg(i: jax.Array, carry: tuple[AgentState, Evaluation]) -> tuple[AgentState, Evaluation]:
        state, so_far = loop.advance(env, config, root, carry[0], Span.of(legs[i])), carry[1]

        def with_another() -> Evaluation:
            new = evaluate(state, Span.of(legs[i + 1]))
            return jax.tree.map(lambda column, x: column.at[i].set(x), so_far, new)

        return state, jax.lax.cond(legs[i, 6] > 0, with_another, lambda: so_far)

    blank = jax.tree.map(lambda x: jnp.zeros(_MOST_LEGS, x.dtype), shapes)
    count = (legs[:, 4] > 0).sum(dtype=jnp.int32)
    return jax.lax.fori_loop(0, count, leg, (state, blank))
