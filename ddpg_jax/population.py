"""Training many members of one structure with one set of compiled programs."""

import bisect
import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from ddpg_jax import agent, evaluation, kernels, snapshot
from ddpg_jax.agent import AgentState, TrainState
from ddpg_jax.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.evaluation import Evaluation, Finished
from ddpg_jax.placement import Placement
from ddpg_jax.policy import Policy
from ddpg_jax.schedule import Schedule, Span
from ddpg_jax.snapshot import Snapshot

# Long enough to hide the host's work between chunks, short enough for Ctrl-C and progress.
_CHUNK_SECONDS = 0.4


class Member(NamedTuple):
    """What tells one agent from another: a prepared configuration and a root key."""

    config: Config
    root: Any


class Programs(NamedTuple):
    init: Any
    advance: Any
    evaluate: Any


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

    def train_chunk(self) -> np.ndarray | None:
        """Trains for a moment. If that reaches an evaluation, returns the members' scores."""
        schedule, lengths = self._schedule, self._population.chunk_steps
        stop = schedule.stops[bisect.bisect_right(schedule.stops, self.step)]
        warming_up = self.step < schedule.warmup
        end = min(stop, schedule.warmup) if warming_up else stop
        steps, start = min(lengths[warming_up], end - self.step), time.perf_counter()
        self.advance(steps)
        lengths[warming_up] = 1 + int(steps * _CHUNK_SECONDS / (time.perf_counter() - start))
        if self.step < stop:
            return None
        columns = self._evaluate()
        if self._history:
            columns["diverged"] = columns["diverged"] | self._history[-1]["diverged"][:, -1:]
        self._history.append(columns)
        return evaluation.score(columns["return"], columns["diverged"])[:, 0]

    def advance(self, steps: int) -> None:
        span = self._schedule.span(self.step, self.step + steps)
        self._state = self._population.programs.advance(self._members, self._state, span)
        self._state.noise.block_until_ready()
        self.step += steps

    def snapshot(self) -> Snapshot:
        """Valid until the wave trains again."""
        steps, cursor = self.step * self._schedule.num_envs, self._schedule.cursor(self.step)
        return snapshot.take(TrainState(self._state, steps, cursor), self._count, self._columns())

    def finished(self) -> Finished:
        if self._policy is None:  # It was restored at its very end.
            self._evaluate()
        policy = jax.tree.map(lambda x: np.array(x)[: self._count], self._policy)
        return Finished(self._columns(), policy)

    def _evaluate(self) -> dict[str, np.ndarray]:
        now = self._schedule.span(self.step, self.step)
        scores, self._policy = self._population.programs.evaluate(self._members, self._state, now)
        columns = {name: np.array(x)[: self._count, None] for name, x in scores.columns().items()}
        return columns | {"step": np.full((self._count, 1), self.step * self._schedule.num_envs)}

    def _columns(self) -> dict[str, np.ndarray]:
        names = self._history[-1] if self._history else ()
        return {name: np.concatenate([h[name] for h in self._history], 1) for name in names}


class Population:
    """The programs for members like `example` but for seeds and traced numbers. Slow to make."""

    def __init__(
        self, env: StaticEnv, schedule: Schedule, example: Member, placement: Placement
    ) -> None:
        self.schedule, self.placement = schedule, placement
        self._x64 = jax.enable_x64.value
        self.programs = self._compile(env, example)
        self.chunk_steps = {True: 16, False: 16}  # By whether it is warm-up, which is far faster.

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
        span, jitted = self.schedule.span(0, 0), _jitted(placement)
        with ThreadPoolExecutor(3) as pool:
            advance = pool.submit(jitted.advance.lower(env, members, state, span).compile)
            evaluate = pool.submit(jitted.evaluate.lower(env, members, state, span).compile)
            init = pool.submit(jitted.init.lower(env, self.schedule.capacity, members).compile)
        return Programs(init.result(), advance.result(), evaluate.result())


@functools.lru_cache(maxsize=64)
def _jitted(placement: Placement) -> Programs:
    """Cached, because JAX reuses what it has compiled only for the same function object."""
    jit = functools.partial(kernels.jit, tuned=placement.tuned)

    def init(env: StaticEnv, capacity: int, members: Member) -> AgentState:
        return placement.spread(lambda own, _: agent.init(env, capacity, *own))(members, None)

    def advance(env: StaticEnv, members: Member, state: AgentState, span: Span) -> AgentState:
        def one(own: Any, span: Span) -> AgentState:
            (config, root), state = own
            return agent.advance(env, config, root, state, span)

        return placement.spread(one)((members, state), span)

    def evaluate(env: StaticEnv, members: Member, state: AgentState, now: Span) -> Any:
        def one(own: Any, now: Span) -> tuple[Evaluation, Policy]:
            (config, root), state = own
            policy, _ = agent.trained(env, config, state.learner)
            return evaluation.evaluate(env, config, root, state, now), policy

        return placement.spread(one)((members, state), now)

    return Programs(
        jit(init, static_argnums=(0, 1)),
        jit(advance, static_argnums=0, donate_argnums=2),
        jit(evaluate, static_argnums=0),
    )
