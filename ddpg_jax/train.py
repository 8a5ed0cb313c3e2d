"""`train`: one agent, from its seed to its result, as one pure compiled program."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np
from flax import struct

from ddpg_jax import agent, envs, kernels, keys
from ddpg_jax.agent import AgentState
from ddpg_jax.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.evaluation import Evaluation, evaluate
from ddpg_jax.placement import should_tune
from ddpg_jax.policy import Policy, QFunction
from ddpg_jax.replay import Cursor
from ddpg_jax.schedule import Schedule, Span


class TrainState(struct.PyTreeNode):
    """All that a run needs to go on. Its position is static, so `vmap` cannot batch it."""

    agent: AgentState
    steps: int = struct.field(pytree_node=False)
    cursor: Cursor = struct.field(pytree_node=False)


class Result(struct.PyTreeNode):
    """What `train` returns. A pytree.

    Attributes:
        returns: The mean return of each evaluation.
        metrics: Diagnostics by name, each with one entry per evaluation.
        diverged: Whether the networks blew up, or a traced setting was out of range.
        policy: Maps raw observations to actions.
        q: Maps raw observations and actions to the critic's values, in reward units.
        state: Pass it to `train` to go on.
    """

    returns: jax.Array
    metrics: dict[str, jax.Array]
    diverged: jax.Array
    policy: Policy
    q: QFunction
    state: TrainState
    _steps: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def steps(self) -> np.ndarray:
        """Environment steps taken by each evaluation. The same for every agent of a `vmap`."""
        return np.array(self._steps, np.int64)


def train(
    env: Any, config: Config | None = None, seed: Any = 0, *, state: TrainState | None = None
) -> Result:
    """Trains one agent. Pure, so it works under `jit` and `vmap`.

    Args:
        env: A gymnax name, a gymnax environment or an `Environment`.
        config: By default `Config()`.
        seed: An integer or a PRNG key.
        state: An earlier result's state, to go on from there to `config.steps` in all. With the
            same seed, the run ends as an uninterrupted one would.
    """
    config = Config() if config is None else config
    root, env = keys.root(seed), envs.resolve(env)
    prepared = agent.prepare(env, config)
    schedule, old_cursor = _continued(config, state) if state else (Schedule.of(config), None)
    bounds = itertools.pairwise([schedule.first, *schedule.stops])
    spans = [(schedule.span(start, stop), schedule.span(stop, stop)) for start, stop in bounds]

    run = _program(should_tune(config, 1, jax.default_backend()))
    final, (returns, metrics, diverged), (policy, q) = run(
        env,
        schedule.capacity,
        old_cursor,
        prepared,
        root,
        state and state.agent,
        jax.tree.map(lambda *leaves: np.stack(leaves), *spans),
    )
    steps = schedule.eval_steps
    state = TrainState(final, steps[-1], schedule.cursor(schedule.last))
    return Result(returns, metrics, diverged, policy, q, state, steps)


def _continued(config: Config, state: TrainState) -> tuple[Schedule, Cursor | None]:
    """The next leg's schedule and, if replay must be resized for it, the cursor before that."""
    if not isinstance(state, TrainState):
        raise InputError(f"state must be an earlier `result.state`, got a {type(state).__name__}.")
    replay = state.agent.replay
    if replay.num_envs != config.num_envs:
        raise InputError(
            f"num_envs cannot change in a run: it was {replay.num_envs}, got {config.num_envs}."
        )
    schedule = Schedule.of(config, state.steps)
    if schedule.capacity == replay.capacity:
        return dataclasses.replace(schedule, first_cursor=state.cursor), None
    cursor = Cursor().moved(min(state.cursor.filled, schedule.capacity), schedule.capacity)
    return dataclasses.replace(schedule, first_cursor=cursor), state.cursor


@functools.cache
def _program(tuned: bool) -> Any:
    return kernels.jit(_run, tuned, static_argnums=(0, 1, 2))


def _run(
    env: envs.StaticEnv,
    capacity: int,
    old_cursor: Cursor | None,
    config: Config,
    root: jax.Array,
    state: AgentState | None,
    spans: tuple[Span, Span],
) -> tuple[AgentState, Evaluation, tuple[Policy, QFunction]]:
    init = functools.partial(agent.init, env, capacity, config, root)
    if state is None:
        state = init()
    else:
        if old_cursor is not None:
            state = state.replace(replay=state.replay.resized(old_cursor, capacity))
        _check_fits(state, jax.eval_shape(init))

    def leg(state: AgentState, spans: tuple[Span, Span]) -> tuple[AgentState, Evaluation]:
        state = agent.advance(env, config, root, state, spans[0])
        return state, evaluate(env, config, root, state, spans[1])

    state, evaluations = jax.lax.scan(leg, state, spans)
    evaluations = evaluations._replace(diverged=evaluations.diverged.any())
    return state, evaluations, agent.trained(env, config, state.learner)


def _check_fits(state: AgentState, expected: AgentState) -> None:
    has, needs = (
        {jax.tree_util.keystr(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (state, expected)
    )
    for path in {**needs, **has}:
        if has.get(path) != needs.get(path):
            raise InputError(
                f"state does not fit this run: state.agent{path} is {has.get(path, 'absent')} "
                f"and should be {needs.get(path, 'absent')}. The environment's shapes, hidden, "
                f"architecture and the normalisers in use cannot change in a run."
            )
