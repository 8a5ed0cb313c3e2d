"""One agent on a JAX environment, trained in chunks so that the host can stop it between them.

It runs a wave's program with no axis for members, since taking that axis off would copy replay.
"""

import functools
import time
from collections.abc import Hashable, Sequence
from concurrent import futures
from typing import Any

import jax
import numpy as np

from ddpg_jax.agent import agent, loop
from ddpg_jax.agent.agent import AgentState
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm import learner
from ddpg_jax.algorithm.policy import Policy, QFunction
from ddpg_jax.backends import programs, signals
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.population.device_wave import ChunkPlanner, leg_table, run_legs
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.wave import Member


class SingleAgent:
    """`state` and `step` agree whenever Ctrl-C can arrive, though a chunk may still be running."""

    def __init__(
        self,
        env: StaticEnv,
        schedule: Schedule,
        member: Member,
        placement: Placement,
        start: AgentState | None,
    ) -> None:
        self._env, self._schedule, self._member = env, schedule, member
        shape = env, schedule.capacity, programs.structure(member.config)
        block = loop.steps_at_no_waste(env, member.config)
        init, self._program, self._pace = _jitted(placement, block, *shape)
        self._evaluated: list[tuple[Sequence[int], Evaluation]] = []
        self._waiter, self.step = futures.ThreadPoolExecutor(1), schedule.first
        if start is None:
            self.state: AgentState = init(env, schedule.capacity, member)
        else:  # Each chunk uses up the state before it, and this one is the user's.
            self.state = jax.device_put(start, may_alias=False)
        self._run([], self.step)  # It compiles here, where Ctrl-C is not put off.

    def train_chunk(self, limit: int | None) -> None:
        first, start = self.step, time.perf_counter()
        stops, end = self._pace.next_chunk(self._schedule, first, limit)
        with signals.uninterrupted():
            evaluations = self._run(stops, end)
        # Ctrl-C would not end `block_until_ready`, and one evaluation can take many seconds.
        ready = self._waiter.submit(self.state.dropped.low.block_until_ready)
        while not futures.wait([ready], signals.WAKE_SECONDS).done:
            pass
        ready.result()
        if first == 0:
            agent.check_dropped(self._env, self._member.config, int(self.state.dropped.low), end)
        if stops:
            self._evaluated.append((stops, evaluations))
        seconds = time.perf_counter() - start
        self._pace.learn(first < self._schedule.warmup, end - first, len(stops), seconds)

    def history(self, first_chunk: int = 0) -> dict[str, np.ndarray]:
        """The evaluations as a wave of one has them, of the chunks that made any."""
        chunks = [
            {name: np.asarray(x)[None, : len(stops)] for name, x in evaluations.columns().items()}
            | {"step": np.array([stops]) * self._schedule.num_envs}
            for stops, evaluations in self._evaluated[first_chunk:]
        ]
        return jax.tree.map(lambda *columns: np.hstack(columns), *chunks) if chunks else {}

    def _run(self, stops: Sequence[int], end: int) -> Evaluation:
        legs = leg_table(self._schedule, self.step, stops, end)
        outputs = self._program(self._env, self._member, self.state, legs)
        self.state, evaluations, self.trained = outputs
        self.step = end
        return evaluations


def trained(config: Config, state: AgentState) -> tuple[Policy, QFunction]:
    return learner.policy(config, state.learner), learner.q_function(config, state.learner)


@programs.few_programs
def _jitted(placement: Placement, block: int, *_program: Hashable) -> tuple[Any, Any, ChunkPlanner]:
    def init(env: StaticEnv, capacity: int, member: Member) -> AgentState:
        return agent.init(env, capacity, *member)

    def _run(env: StaticEnv, member: Member, state: AgentState, legs: jax.Array) -> Any:
        state, evaluations = run_legs(env, (member, state), legs)
        return state, evaluations, trained(member.config, state)

    jit = functools.partial(placement.jit, static_argnums=0)
    return jit(init, static_argnums=(0, 1)), jit(_run, donate_argnums=2), ChunkPlanner(block)
