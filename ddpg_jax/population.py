"""Training many members of one structure with one set of compiled programs."""

import bisect
import functools
import itertools
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax import agent, evaluation, kernels, learner, snapshot
from ddpg_jax.agent import AgentState, TrainState
from ddpg_jax.config import Config
from ddpg_jax.counter import Counter
from ddpg_jax.envs import StaticEnv
from ddpg_jax.evaluation import Evaluation, Finished
from ddpg_jax.placement import Placement
from ddpg_jax.policy import Policy
from ddpg_jax.replay import Cursor
from ddpg_jax.schedule import LONGEST_SPAN, Schedule, Span
from ddpg_jax.snapshot import Snapshot

# Long enough to hide the host's work between chunks, short enough for Ctrl-C and progress.
_CHUNK_SECONDS = 0.4
_MOST_LEGS = 16


class Member(NamedTuple):
    """What tells one agent from another: a prepared configuration and a root key."""

    config: Config
    root: Any


class Programs(NamedTuple):
    init: Any
    run: Any


class Wave:
    """Members that train in the same calls. A short wave is padded with copies of its last."""

    def __init__(
        self, population: "Population", members: Sequence[Member], start: Snapshot | None = None
    ) -> None:
        self._population, self._schedule = population, population.schedule
        self._count, self._members = len(members), population.stack(members)
        self._state = population.programs.init(self._members)
        self._policy: Policy | None = None
        self._history: list[dict[str, np.ndarray]] = []
        self.step = 0
        if start is not None:
            with population.settings():
                self._state = snapshot.restore(self._state, start)
            self.step = start.steps // self._schedule.num_envs
            self._history = [start.history] if start.history else []

    @property
    def is_done(self) -> bool:
        return self.step == self._schedule.last

    def train_chunk(self) -> dict[str, np.ndarray] | None:
        """Trains for a moment. Returns the evaluations that this reached, if there were any."""
        schedule, pace = self._schedule, self._population.pace
        warming_up, first = self.step < schedule.warmup, self.step
        most_steps, most_evals = pace.steps[warming_up], pace.evals  # Other waves change these.
        end = min(first + most_steps, schedule.warmup if warming_up else schedule.last)
        following = bisect.bisect_right(schedule.stops, first)
        stops = [stop for stop in schedule.stops[following : following + most_evals] if stop <= end]
        start = time.perf_counter()
        self._run(stops, stops[-1] if len(stops) == most_evals else end)
        pace.learn(warming_up, self.step - first, len(stops), time.perf_counter() - start)
        return self._history[-1] if stops else None

    def advance(self, steps: int) -> None:
        """Trains without evaluating."""
        self._run([], self.step + steps)

    def snapshot(self) -> Snapshot:
        """Valid until the wave trains again."""
        steps, cursor = self.step * self._schedule.num_envs, self._schedule.cursor(self.step)
        return snapshot.take(TrainState(self._state, steps, cursor), self._count, self._columns())

    def finished(self) -> Finished:
        if self._policy is None:  # It was restored at its very end.
            self.advance(0)
        policy = jax.tree.map(lambda x: np.array(x)[: self._count], self._policy)
        return Finished(self._columns(), policy)

    def _run(self, stops: Sequence[int], end: int) -> None:
        legs = _legs(self._schedule, self.step, stops, end)
        run = self._population.programs.run
        self._state, evaluations, self._policy = run(self._members, self._state, legs)
        self._state.dropped.low.block_until_ready()
        self.step = end
        if stops:
            count, used = self._count, len(stops)
            columns = {
                name: np.array(x)[:count, :used] for name, x in evaluations.columns().items()
            }
            before = self._history[-1]["diverged"][:, -1:] if self._history else False
            columns["diverged"] = np.logical_or.accumulate(columns["diverged"], 1) | before
            steps = np.tile(np.array(stops) * self._schedule.num_envs, (count, 1))
            self._history.append(columns | {"step": steps})

    def _columns(self) -> dict[str, np.ndarray]:
        names = self._history[-1] if self._history else ()
        return {name: np.concatenate([h[name] for h in self._history], 1) for name in names}


class Pace:
    """How much fits in a chunk, going by the last one."""

    def __init__(self) -> None:
        self.steps = {True: 16, False: 16}  # By whether it is warm-up, which is far faster.
        self.evals = 1

    def learn(self, warming_up: bool, steps: int, evals: int, seconds: float) -> None:
        self.steps[warming_up] = min(1 + int(steps * _CHUNK_SECONDS / seconds), LONGEST_SPAN)
        if evals:
            self.evals = min(1 + int(evals * _CHUNK_SECONDS / seconds), _MOST_LEGS - 1)


class Population:
    """The programs for members like `example` but for seeds and traced numbers. Slow to make."""

    def __init__(
        self, env: StaticEnv, schedule: Schedule, example: Member, placement: Placement
    ) -> None:
        self.schedule, self.placement = schedule, placement
        self._x64 = jax.enable_x64.value
        self.programs = self._compile(env, example)
        self.pace = Pace()

    def settings(self) -> AbstractContextManager[Any]:
        """JAX's settings belong to the thread that made them. This carries them to a worker."""
        return jax.enable_x64(self._x64)

    def stack(self, members: Sequence[Member]) -> Member:
        padded = [*members, *[members[-1]] * (self.placement.wave_size - len(members))]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        with self.settings():
            return jax.device_put(stacked, self.placement.sharding)

    def _compile(self, env: StaticEnv, example: Member) -> Programs:
        """Traces on this thread, under the user's JAX settings, while others compile."""
        placement = self.placement

        def in_wave(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (placement.wave_size, *leaf.shape)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=placement.sharding)

        state = agent.init.eval_shape(env, self.schedule.capacity, *example)
        members, state = self.stack([example]), jax.tree.map(in_wave, state)
        legs, jitted = (
            _legs(self.schedule, 0, [], 0),
            _jitted(placement, env, self.schedule.capacity, kernels.structure(example)),
        )
        with ThreadPoolExecutor(2) as pool:
            init = pool.submit(jitted.init.lower(env, self.schedule.capacity, members).compile)
            run = pool.submit(jitted.run.lower(env, members, state, legs).compile)
        return Programs(init.result(), run.result())


def _legs(schedule: Schedule, first: int, stops: Sequence[int], end: int) -> np.ndarray:
    """A row for each leg, and one for where the last ends. One array is quickest to send."""
    points = [first, *stops, *([end] if end > max(stops, default=first) else [])]
    table = np.zeros((_MOST_LEGS + 1, 7), np.uint32)
    for i, (start, stop) in enumerate(itertools.pairwise([*points, end])):
        table[i] = *jax.tree.leaves(schedule.span(start, stop)), i < len(stops)
    return table


def _span(row: jax.Array) -> Span:
    row_number, filled, length, warmup = row[2:6].astype(jnp.int32)
    return Span(Counter(row[0], row[1]), Cursor(row_number, filled), length, warmup)


@kernels.few_programs
def _jitted(placement: Placement, *_program: Hashable) -> Programs:
    """Cached, because JAX reuses what it has compiled only for the same function object."""
    jit = functools.partial(kernels.jit, tuned=placement.tuned)

    def init(env: StaticEnv, capacity: int, members: Member) -> AgentState:
        return placement.spread(lambda own, _: agent.init(env, capacity, *own))(members, None)

    def run(env: StaticEnv, members: Member, state: AgentState, legs: jax.Array) -> Any:
        return placement.spread(functools.partial(_run_legs, env))((members, state), legs)

    return Programs(jit(init, static_argnums=(0, 1)), jit(run, static_argnums=0, donate_argnums=2))


def _run_legs(
    env: StaticEnv, own: tuple[Member, AgentState], legs: jax.Array
) -> tuple[AgentState, Evaluation, Policy]:
    """Several evaluations share a call, since the call would cost as much as one of them."""
    (config, root), state = own
    evaluate = jax.jit(functools.partial(evaluation.evaluate, env, config, root))
    shapes = evaluate.eval_shape(state, _span(legs[0]))

    def leg(i: jax.Array, carry: tuple[AgentState, Evaluation]) -> tuple[AgentState, Evaluation]:
        state, so_far = agent.advance(env, config, root, carry[0], _span(legs[i])), carry[1]

        def with_another() -> Evaluation:
            new = evaluate(state, _span(legs[i + 1]))
            return jax.tree.map(lambda column, x: column.at[i].set(x), so_far, new)

        return state, jax.lax.cond(legs[i, 6] > 0, with_another, lambda: so_far)

    blank = jax.tree.map(lambda x: jnp.zeros(_MOST_LEGS, x.dtype), shapes)
    count = (legs[:, 4] > 0).sum(dtype=jnp.int32)
    state, evaluations = jax.lax.fori_loop(0, count, leg, (state, blank))
    return state, evaluations, learner.policy(config, state.learner)
