"""`train`: one agent, from its seed to its result, as one pure compiled program."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax import agent, envs, kernels, keys, learner
from ddpg_jax.agent import AgentState, TrainState
from ddpg_jax.config import TRACED_FIELDS, Config, or_default
from ddpg_jax.errors import InputError
from ddpg_jax.evaluation import Callback, Evaluation, evaluate
from ddpg_jax.parts import name_of
from ddpg_jax.placement import should_tune
from ddpg_jax.policy import Policy, QFunction
from ddpg_jax.replay import Cursor
from ddpg_jax.result import Origin, Result
from ddpg_jax.schedule import Schedule, Span


def train(
    env: Any,
    config: Config | None = None,
    seed: Any = None,
    *,
    state: TrainState | None = None,
    callback: Callback | None = None,
) -> Result:
    """Trains one agent. Pure, so it works under `jit` and `vmap`.

    Args:
        env: A gymnax name, a gymnax environment or an `Environment`.
        config: By default `Config()`.
        seed: An integer or a PRNG key. By default 0, for a new run only.
        state: An earlier result's state, to go on from there to `config.steps` in all. With the
            same seed, the run ends as an uninterrupted one would.
        callback: Gets each evaluation as a dict, and ends the run there by returning true. It
            runs on the host, so not under `jit` or `vmap`.
    """
    config = or_default(config)
    if state is not None:
        _check_can_continue(config, seed, state)
    root, given, env = keys.root(0 if seed is None else seed), env, envs.resolve(env)
    prepared = agent.prepare(env, config)
    if own := config.own_parts():  # One that hashes by identity may have been changed since.
        env = env.salted(list(map(name_of, own.values())))
    schedule = Schedule.of(config, state.steps if state else 0)
    prefilled = max(state.cursor.filled - state.steps, 0) // config.num_envs if state else 0
    if state is not None:
        # Room to the next power of two, so that a loop of short legs compiles for few sizes.
        roomy = Schedule.capacity_for(config, 1 << (prefilled + schedule.last - 1).bit_length())
        state = _resized(state, roomy)
        schedule = dataclasses.replace(schedule, capacity=roomy, first_cursor=state.cursor)
    bounds = itertools.pairwise([schedule.first, *schedule.stops])
    legs = [(schedule.span(start, stop), schedule.span(stop, stop)) for start, stop in bounds]

    given_to_all = env, schedule.capacity, prepared, root
    program = env, schedule.capacity, kernels.structure(prepared), len(legs)
    run = functools.partial(
        _program(should_tune(config, 1, jax.default_backend()), *program), *given_to_all
    )
    with config.naming_missing_extras():
        if callback is None:
            final, evaluations, (policy, q) = run(state and state.agent, _stacked(legs))
        else:
            start = state.agent if state else agent.init(*given_to_all)
            final, evaluations, (policy, q) = _leg_by_leg(run, start, legs, schedule, callback)
    returns, metrics, diverged = evaluations
    steps, last = schedule.eval_steps[: len(returns)], schedule.stops[len(returns) - 1]
    static = tuple(
        (name, getattr(config, name)) for name in config.settings() if name not in TRACED_FIELDS
    )
    numbers = {name: getattr(prepared, name) for name in TRACED_FIELDS}
    is_whole = state is None and last == schedule.last
    origin = Origin(given if isinstance(given, str) else env, static, steps, not is_whole)
    state = _resized(
        TrainState(final, steps[-1], schedule.cursor(last)),
        Schedule.capacity_for(config, prefilled + last),
    )
    return Result(returns, metrics, diverged, policy, q, state, root, numbers, origin)


def _stacked(legs: Sequence[tuple[Span, Span]]) -> tuple[Span, Span]:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *legs)


def _leg_by_leg(
    run: Any,
    state: AgentState,
    legs: Sequence[tuple[Span, Span]],
    schedule: Schedule,
    callback: Callback,
) -> tuple[AgentState, Evaluation, tuple[Policy, QFunction]]:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, run.args[2:]))):
        raise InputError(
            "A callback runs on the host, so `train` cannot take one under jit or vmap."
        )
    history = []
    for leg, step in zip(legs, schedule.eval_steps, strict=True):
        state, evaluation, trained = run(state, _stacked([leg]))
        history.append(jax.device_get(evaluation))
        if callback({"step": step} | {k: x.item() for k, x in history[-1].columns().items()}):
            break
    joined = jax.tree.map(lambda *leaves: jnp.asarray(np.hstack(leaves)), *history)
    return state, joined._replace(diverged=joined.diverged.any()), trained


def _check_can_continue(config: Config, seed: Any, state: TrainState) -> None:
    if not isinstance(state, TrainState):
        raise InputError(f"state must be an earlier `result.state`, got a {type(state).__name__}.")
    if seed is None:
        raise InputError("Give the run's seed with `state`, or another seed to branch off.")
    replay = state.agent.replay
    if replay.rows.ndim != 2:
        raise InputError("state holds a batch of agents. Continue them under `jax.vmap`.")
    if replay.num_envs != config.num_envs:
        raise InputError(
            f"num_envs cannot change in a run: it was {replay.num_envs}, got {config.num_envs}."
        )


def _resized(state: TrainState, capacity: int) -> TrainState:
    if capacity == state.agent.replay.capacity:
        return state
    replay = state.agent.replay.resized(state.cursor, capacity)
    cursor = Cursor().moved(min(state.cursor.filled, capacity), capacity)
    return state.replace(agent=state.agent.replace(replay=replay), cursor=cursor)


@kernels.few_programs
def _program(tuned: bool, *_program: Hashable) -> Any:
    return kernels.jit(_run, tuned, static_argnums=(0, 1))


def _run(
    env: envs.StaticEnv,
    capacity: int,
    config: Config,
    root: jax.Array,
    state: AgentState | None,
    spans: tuple[Span, Span],
) -> tuple[AgentState, Evaluation, tuple[Policy, QFunction]]:
    init = functools.partial(agent.init, env, capacity, config, root)
    if state is None:
        state = init()
    else:
        _check_fits(state, jax.eval_shape(init))

    def leg(state: AgentState, spans: tuple[Span, Span]) -> tuple[AgentState, Evaluation]:
        state = agent.advance(env, config, root, state, spans[0])
        return state, evaluate(env, config, root, state, spans[1])

    state, evaluations = jax.lax.scan(leg, state, spans)
    evaluations = evaluations._replace(diverged=evaluations.diverged.any())
    trained = learner.policy(config, state.learner), learner.q_function(config, state.learner)
    return state, evaluations, trained


def _check_fits(state: AgentState, expected: AgentState) -> None:
    has, needs = (
        {jax.tree_util.keystr(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (state, expected)
    )
    for path in {**needs, **has}:
        if has.get(path) != needs.get(path):
            raise InputError(
                f"state does not fit this run: state.agent{path} is {has.get(path, 'absent')} "
                f"and should be {needs.get(path, 'absent')}. The environment's shapes, the "
                f"networks, noise and the other parts that hold state cannot change in a run."
            )
    structures: list[Any] = [jax.tree.structure(tree.learner) for tree in (state, expected)]
    if structures[0] != structures[1]:
        raise InputError("The architecture, the optimiser and the specs cannot change in a run.")
