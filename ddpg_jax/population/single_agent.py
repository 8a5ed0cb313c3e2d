"""One agent on a JAX environment, trained in chunks so that the host can stop it between them.

It runs a wave's program with no axis for members, since taking that axis off would copy replay.
"""

import functools
import time
from collections.abc import Hashable, Sequence
from concurrent import futures

import jax
import numpy as np

from ddpg_jax.agent import agent, loop
from ddpg_jax.agent.agent import AgentState
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm import learner
from ddpg_jax.algorithm.policy import Policy, QFunction
from ddpg_jax.backends import programs, signals
from ddpg_jax.backends.types import Jitted, PyTree
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.population.device_wave import ChunkPlanner, interval_table, run_intervals
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.snapshot import History
from ddpg_jax.population.wave import Member


class SingleAgent:
    """The training state of one agent, which advances a chunk at a time.

    `state` and `step` agree whenever Ctrl-C can arrive, though a chunk may still be running.
    """

    def __init__(
        self,
        env: StaticEnv,
        schedule: Schedule,
        member: Member,
        placement: Placement,
        start: AgentState | None,
    ) -> None:
        self._env, self._schedule, self._member = env, schedule, member
        key = member.program_key(env, schedule)
        block = loop.steps_at_no_waste(env, member.config)
        init, self._program, self._planner = _jitted(placement, block, key)
        self._evaluated: list[tuple[Sequence[int], Evaluation]] = []
        self._waiter, self.step = futures.ThreadPoolExecutor(1), schedule.first
        if start is None:
            self.state: AgentState = init(env, schedule.capacity, member)
        else:  # Each chunk donates its state, and this one is the user's.
            self.state = jax.device_put(start, may_alias=False)
        self._run([], self.step)  # Compile here, where Ctrl-C is not deferred.

    def train_chunk(self, limit: int | None) -> None:
        """Trains one chunk, up to step `limit` at most."""
        first, start = self.step, time.perf_counter()
        stops, end = self._planner.next_chunk(self._schedule, first, limit)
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
        self._planner.learn(first < self._schedule.warmup, end - first, len(stops), seconds)

    def history(self, first_chunk: int = 0) -> History:
        """Returns the evaluations as `[1, evals]` columns, like a wave of one.

        Args:
            first_chunk: Where to start, among the chunks that made any evaluation.
        """
        chunks = [
            {name: np.asarray(x)[None, : len(stops)] for name, x in evaluations.columns().items()}
            | {"step": np.array([stops]) * self._schedule.num_envs}
            for stops, evaluations in self._evaluated[first_chunk:]
        ]
        return jax.tree.map(lambda *columns: np.hstack(columns), *chunks) if chunks else {}

    def _run(self, stops: Sequence[int], end: int) -> Evaluation:
        intervals = interval_table(self._schedule, self.step, stops, end)
        outputs = self._program(self._env, self._member, self.state, intervals)
        self.state, evaluations, self.trained = outputs
        self.step = end
        return evaluations


def trained(config: Config, state: AgentState) -> tuple[Policy, QFunction]:
    """Returns the policy and the Q-function of a state."""
    return learner.policy(config, state.learner), learner.q_function(config, state.learner)


@programs.few_programs
def _jitted(
    placement: Placement, block: int, _key: Hashable
) -> tuple[Jitted, Jitted, ChunkPlanner]:
    def init(env: StaticEnv, capacity: int, member: Member) -> AgentState:
        return agent.init(env, capacity, *member)

    def _run(env: StaticEnv, member: Member, state: AgentState, intervals: jax.Array) -> PyTree:
        state, evaluations = run_intervals(env, (member, state), intervals)
        return state, evaluations, trained(member.config, state)

    jit = functools.partial(placement.jit, static_argnums=0)
    return jit(init, static_argnums=(0, 1)), jit(_run, donate_argnums=2), ChunkPlanner(block)
