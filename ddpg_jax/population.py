"""Training many members of one structure with one set of compiled programs."""

import functools
import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from ddpg_jax import agent, evaluation, kernels
from ddpg_jax.agent import AgentState
from ddpg_jax.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.evaluation import Evaluation
from ddpg_jax.placement import Placement, available_devices, should_tune
from ddpg_jax.policy import Policy
from ddpg_jax.schedule import Schedule, Span

# Long enough to hide the host's work between chunks, short enough for Ctrl-C and progress.
_CHUNK_SECONDS = 0.4


class Member(NamedTuple):
    """What tells one agent from another: a prepared configuration and a root key."""

    config: Config
    root: Any


class Finished(NamedTuple):
    """A member's evaluations, stacked over time, and its last policy, all in host memory."""

    evaluations: Evaluation
    policy: Policy

    @property
    def score(self) -> float:
        """The final return, or minus infinity if the member diverged or has none."""
        final = float(self.evaluations.mean_return[-1])
        return final if math.isfinite(final) and not self.evaluations.diverged else -math.inf


class Programs(NamedTuple):
    init: Any
    advance: Any
    evaluate: Any


class Wave:
    """Members that train in the same calls. A short wave is padded with copies of its last."""

    def __init__(self, population: "Population", members: Sequence[Member]) -> None:
        self._programs, self._schedule = population.programs, population.schedule
        self._members = population.stack(members)
        self._state = self._programs.init(self._members)
        self.step = 0

    def advance(self, steps: int) -> None:
        span = self._schedule.span(self.step, self.step + steps)
        self._state = self._programs.advance(self._members, self._state, span)
        self._state.noise.block_until_ready()
        self.step += steps

    def evaluate(self) -> tuple[Evaluation, Policy]:
        now = self._schedule.span(self.step, self.step)
        return self._programs.evaluate(self._members, self._state, now)


class Population:
    """Members that differ only in their seeds and traced numbers. Making one compiles for it."""

    def __init__(
        self,
        env: StaticEnv,
        schedule: Schedule,
        members: Sequence[Member],
        placement: Placement | None = None,
    ) -> None:
        self.members, self.schedule = members, schedule
        self._x64 = jax.enable_x64.value
        state = agent.init.eval_shape(env, schedule.capacity, *members[0])
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        self.placement = placement or Placement.choose(
            members[0].config, len(members), size, available_devices()
        )
        self.programs = self._compile(env, state)
        self._chunk_steps = {True: 16, False: 16}  # By whether it is warm-up, which is far faster.

    def stack(self, members: Sequence[Member]) -> Member:
        padded = [*members, *[members[-1]] * (self.placement.wave_size - len(members))]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        with jax.enable_x64(self._x64):  # JAX's settings belong to the thread that made them.
            return jax.device_put(stacked, self.placement.sharding)

    def groups(self) -> list[Sequence[Member]]:
        """The members of each wave."""
        size = self.placement.wave_size
        return [self.members[start : start + size] for start in range(0, len(self.members), size)]

    def train(self, on_steps: Callable[[int], None]) -> Generator[Finished, None, None]:
        """Yields each member in order. Only the waves that are running hold a replay buffer.

        `on_steps` is told of environment steps as they are taken, from any thread.
        """
        cancelled = threading.Event()
        train_wave = functools.partial(self._train_wave, on_steps, cancelled)
        with ThreadPoolExecutor(self.placement.workers) as pool:
            try:
                for finished in pool.map(train_wave, self.groups()):
                    yield from finished
            finally:
                cancelled.set()
                pool.shutdown(cancel_futures=True)

    def _train_wave(
        self, on_steps: Callable[[int], None], cancelled: threading.Event, members: Sequence[Member]
    ) -> list[Finished]:
        wave, evaluations = Wave(self, members), []
        for stop in self.schedule.stops:
            while wave.step < stop:
                if cancelled.is_set():
                    return []
                on_steps(self._advance_chunk(wave, stop) * self.schedule.num_envs * len(members))
            scores, policy = wave.evaluate()
            evaluations.append(scores)
        evaluations, policy = jax.device_get((evaluations, policy))
        history = jax.tree.map(lambda *leaves: np.stack(leaves, 1), *evaluations)
        finished = Finished(history._replace(diverged=history.diverged.any(1)), policy)
        return [jax.tree.map(lambda x, i=i: x[i], finished) for i in range(len(members))]

    def _advance_chunk(self, wave: Wave, stop: int) -> int:
        warming_up = wave.step < self.schedule.warmup
        end = min(stop, self.schedule.warmup) if warming_up else stop
        steps = min(self._chunk_steps[warming_up], end - wave.step)
        start = time.perf_counter()
        wave.advance(steps)
        self._chunk_steps[warming_up] = 1 + int(
            steps * _CHUNK_SECONDS / (time.perf_counter() - start)
        )
        return steps

    def _compile(self, env: StaticEnv, state: AgentState) -> Programs:
        """Traces on this thread, under the user's JAX settings, while others compile."""
        placement = self.placement

        def in_wave(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (placement.wave_size, *leaf.shape)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=placement.sharding)

        members, state = self.stack(self.members[:1]), jax.tree.map(in_wave, state)
        span = self.schedule.span(0, 0)
        tuned = should_tune(
            self.members[0].config, len(self.members), placement.devices[0].platform
        )
        jitted = _jitted(placement, tuned)
        with ThreadPoolExecutor(3) as pool:
            advance = pool.submit(jitted.advance.lower(env, members, state, span).compile)
            evaluate = pool.submit(jitted.evaluate.lower(env, members, state, span).compile)
            init = pool.submit(jitted.init.lower(env, self.schedule.capacity, members).compile)
        return Programs(init.result(), advance.result(), evaluate.result())


@functools.lru_cache(maxsize=64)
def _jitted(placement: Placement, tuned: bool) -> Programs:
    """Cached, because JAX reuses what it has compiled only for the same function object."""
    jit = functools.partial(kernels.jit, tuned=tuned)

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
