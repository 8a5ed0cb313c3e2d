"""`train`, which trains one agent from its seed to its result.

A run takes one of three routes. A JAX environment trains in compiled chunks, between which the
host can stop it. Under the user's `jit` or `vmap`, the whole run is one program. A host environment
alternates between a compiled call and a step of its simulators.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax import envs
from ddpg_jax.agent import agent, custom_parts, logged_data, loop
from ddpg_jax.agent import eval_env as eval_envs
from ddpg_jax.agent.agent import AgentState, TrainState
from ddpg_jax.agent.continuation import continued, in_layout, resized, within_bounds
from ddpg_jax.agent.evaluation import Callback, Evaluation, evaluate
from ddpg_jax.agent.prior import Prior, unused_data_error
from ddpg_jax.agent.schedule import Schedule, Span
from ddpg_jax.algorithm import learner
from ddpg_jax.algorithm.policy import Trained
from ddpg_jax.backends import keys, programs
from ddpg_jax.backends.devices import available_devices, free_bytes
from ddpg_jax.backends.kernels import perceptron
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.backends.types import Jitted, PRNGKey, PyTree
from ddpg_jax.config.config import TRACED_FIELDS, Config, or_default
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError, SimulatorError
from ddpg_jax.population import kernel_choice, snapshot, tiled_vmap
from ddpg_jax.population.device_wave import SingleAgent
from ddpg_jax.population.host_wave import HostPopulation
from ddpg_jax.population.machines import Footprint
from ddpg_jax.population.placement import Placement, should_tune, tile_under_vmap, working_bytes
from ddpg_jax.population.wave import Member, history_rows
from ddpg_jax.results.starting_point import pretrained_of
from ddpg_jax.results.train_result import Origin, Result

type _Outcome = tuple[AgentState, Evaluation, Trained]
# An interval's span to train through, and the empty one at which to evaluate.
type _Spans = tuple[Span, Span]
# Asking the system for its free memory would be a noticeable part of a smaller run.
_ROWS_WORTH_CHECKING, _BYTES_WORTH_CHECKING = 10_000, 2**24


def train(
    env: object,
    config: Config | None = None,
    seed: int | PRNGKey | None = None,
    *,
    eval_env: object = None,
    state: TrainState | None = None,
    init: object = None,
    data: object = None,
    callback: Callback | None = None,
) -> Result:
    """Trains one agent. On a JAX environment it is pure, so it works under `jit` and `vmap`.

    Args:
        env: A name, a JAX environment, or a function that makes a host environment.
        config: The hyperparameters. By default `Config()`.
        seed: An integer or a PRNG key. By default 0, but it is required with `state`.
        eval_env: An environment with the same specs in which to evaluate, in place of `env`.
            `env_params` and `env_ranges` do not apply to it.
        state: An earlier result's state, to continue from there to `config.steps` in all. With the
            same seed, the run ends as an uninterrupted one would.
        init: A policy, a learner's state, a result or a run folder, whose networks a new run
            starts from, with an empty replay buffer.
        data: Logged transitions, for `config.data_share` of each batch: a `Transition`, a Minari
            data set, "minari:ID" or an .npz file. A continued run needs them again.
        callback: Receives each evaluation as a dict, and stops the run by returning true. It runs
            on the host, so it cannot be used under `jit` or `vmap`.

    Returns:
        The learning curve, the trained policy and critic, and the state to continue from.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the run so far in its attributes `state`, `policy` and
            `evaluations`. They are None, None and empty if training had not begun.
    """
    try:
        return _train(env, eval_env, or_default(config), seed, state, init, data, callback)
    except KeyboardInterrupt as interrupt:
        vars(interrupt).update({"state": None, "policy": None, "evaluations": []} | vars(interrupt))
        raise


def _train(
    env: object,
    eval_env: object,
    config: Config,
    seed: object,
    state: TrainState | None,
    init: object,
    data: object,
    callback: Callback | None,
) -> Result:
    if state is not None:
        _check_can_continue(config, seed, state, init)
    root, name = keys.root(0 if seed is None else seed), env if isinstance(env, str) else None
    env = eval_envs.resolve(env, eval_env)
    prepared = agent.prepare(env, config)
    eval_envs.check_specs(env, Variation.of(prepared))
    env = custom_parts.keyed(env, prepared)
    prior = _prior(task := Task.of(env, prepared), config, state, init, data)
    schedule, prefilled = Schedule.of(config, state.steps if state else 0, allow_finished=True), 0
    if state is not None:
        prefilled = max(state.cursor.filled - state.steps, 0) // config.vector_size
        # Rounded up to a power of two, so that many short continuations compile for few sizes.
        capacity = Schedule.capacity_for(config, 1 << (prefilled + schedule.last - 1).bit_length())
        state = resized(in_layout(state, agent.layout_of(task, prepared)), capacity)
        state = within_bounds(state, task.bounds)
        schedule = dataclasses.replace(schedule, capacity=capacity, first_cursor=state.cursor)
    member = Member(prepared, root)
    _check_memory(env, schedule, member, prior)
    run = _Run(env, schedule, member, prior, _tiling(env, member, state, prior), state, callback)
    final, evaluations, trained = run.train()

    returns, metrics, diverged = evaluations
    steps, last = schedule.eval_steps[: len(returns)], schedule.stops[len(returns) - 1]
    static = tuple(item for item in config.settings().items() if item[0] not in TRACED_FIELDS)
    numbers = {field: getattr(prepared, field) for field in TRACED_FIELDS}
    is_partial = any(x is not None for x in (state, init, data)) or last != schedule.last
    eval_source = eval_env if isinstance(eval_env, str) else env.evaluation
    origin = Origin(name or env, eval_source, static, steps, is_partial, run.tiling)
    state = TrainState(final.without_records(), steps[-1], schedule.cursor(last))
    state = resized(state, Schedule.capacity_for(config, max(prefilled + last, 1)))
    policy, best_policy, _, q = trained
    assert q is not None
    return Result(returns, metrics, diverged, policy, best_policy, q, state, root, numbers, origin)


def _prior(
    task: Task, config: Config, state: TrainState | None, init: object, data: object
) -> Prior:
    if data is not None and not config.uses_data:
        raise unused_data_error()
    replay = None
    if data is not None:
        replay = logged_data.as_replay(logged_data.read(data), task)
        logged_data.check_actions(replay.unpacked(), task.bounds)
    if state is not None:
        return Prior(None, replay, state.agent.warms_up_with_policy).for_config(config)
    return Prior.of(pretrained_of(init), replay).for_config(config)


@dataclasses.dataclass(frozen=True)
class _Run:
    """A run whose inputs are checked, with a method for each route that it can take."""

    env: envs.StaticEnv
    schedule: Schedule
    member: Member
    prior: Prior
    tiling: Tiling | None
    state: TrainState | None
    callback: Callback | None

    def train(self) -> _Outcome:
        """Trains it by the route that suits it."""
        env, schedule, member, state = self.env, self.schedule, self.member, self.state
        is_traced = programs.is_traced(member, state, self.prior) or env.has_tracers
        if is_traced or programs.is_under_jit():
            _check_can_trace(env, self.callback)
            return self._as_one_program()
        if schedule.first == schedule.last and not envs.is_hosted(env):  # It only evaluates.
            return self._as_one_program()
        device = available_devices()[0]
        placement = Placement((device,), 1, self._is_tuned(device.platform), self.tiling)
        start = None
        if state is not None:
            shapes = agent.init.eval_shape(env, schedule.capacity, *member, self.prior)
            start = continued(state.agent, shapes)
        if envs.is_hosted(env):
            return self._on_host(placement)
        return self._on_device(placement, start)

    def _is_tuned(self, platform: str) -> bool:
        config = self.member.config
        return should_tune(
            config, 1, platform, config.encodes(Task.of(self.env, config).observations)
        )

    def _as_one_program(self) -> _Outcome:
        env, schedule, member, state = self.env, self.schedule, self.member, self.state
        bounds = itertools.pairwise([schedule.first, *schedule.stops])
        spans = [(schedule.span(start, stop), schedule.span(stop, stop)) for start, stop in bounds]
        intervals = jax.tree.map(lambda *leaves: np.stack(leaves), *spans)
        tuned = self._is_tuned(programs.platform())
        # Tiles of a given state would be written beside it, at twice the memory.
        inputs = member, self.prior
        can_tile = state is None and programs.is_traced(inputs) and not env.has_tracers
        vmaps = len(tiled_vmap.vmaps_over(inputs)) if can_tile else 0
        tile = tile_under_vmap(programs.platform()) if vmaps else None
        cache_key = env, schedule.capacity, programs.structure(member.config), len(spans)
        for_gpu = programs.platform() == "gpu" and not programs.is_under_jit()
        program = _program(tuned, for_gpu, self.tiling, tile, vmaps, *cache_key)
        return program(env, schedule.capacity, *inputs, state and state.agent, intervals)

    def _on_device(self, placement: Placement, start: AgentState | None) -> _Outcome:
        run = SingleAgent(self.env, self.schedule, self.member, placement, self.prior, start)
        try:
            for stop in self.schedule.stops if self.callback else [self.schedule.last]:
                while run.step < stop:
                    run.train_chunk(stop)
                if self.callback and self.callback(history_rows(run.history(-1))[-1]):
                    break
            return run.state, _evaluations(run.history()), run.trained
        except KeyboardInterrupt as interrupt:
            self._attach(interrupt, run.step, run.state, run.history())
            raise

    def _on_host(self, placement: Placement) -> _Outcome:
        """Trains the agent as a wave with one member."""
        member = self.member
        start = None if self.state is None else snapshot.take_one(self.state, {})
        population = HostPopulation(self.env, self.schedule, member, placement, self.prior)
        wave = population.wave([member], start)
        try:
            with wave:  # Closing it stops the simulators' thread, at a whole step.
                while not wave.is_done:
                    columns = wave.train_chunk()
                    if columns and self.callback and self.callback(history_rows(columns)[-1]):
                        break
        except (SimulatorError, KeyboardInterrupt) as error:
            self._attach(error, wave.step, _unbatched(wave.state), wave.history())
            raise
        final = _unbatched(wave.state)
        return final, _evaluations(wave.history()), agent.trained(member.config, final)

    def _attach(self, error: Any, step: int, state: AgentState, history: snapshot.History) -> None:
        """Puts the run so far on the exception that ends it."""
        steps = step * self.schedule.num_envs
        error.state = TrainState(state.without_records(), steps, self.schedule.cursor(step))
        error.policy = learner.policy(self.member.config, state.learner)
        error.evaluations = history_rows(history)
        error.add_note(f"This error's `state` and `policy` are those at step {steps:,}.")


@programs.few_programs
def _program(
    tuned: bool, for_gpu: bool, tiling: Tiling | None, tile: int | None, vmaps: int, *_key: Hashable
) -> Jitted:
    """Returns `_run`, jitted. `_key` only tells the cache's entries apart."""

    @functools.wraps(_run)
    def run(env: envs.StaticEnv, capacity: int, *inputs: PyTree) -> _Outcome:
        with perceptron.using(tiling):
            if tile:
                return tiled_vmap.in_tiles(lambda x: _run(env, capacity, *x), inputs, tile, vmaps)
            return _run(env, capacity, *inputs)

    return programs.jit(run, tuned, for_gpu, static_argnums=(0, 1))


def _run(
    env: envs.StaticEnv,
    capacity: int,
    member: Member,
    prior: Prior,
    state: AgentState | None,
    spans: _Spans,
) -> _Outcome:
    """A whole run as a pure function: it trains through each interval, and evaluates after it."""
    init = functools.partial(agent.init, env, capacity, *member, prior)
    state = init() if state is None else continued(state, jax.eval_shape(init))

    def interval(state: AgentState, pair: _Spans) -> tuple[AgentState, Evaluation]:
        state = loop.advance(env, *member, state, pair[0], prior.data)
        evaluation = evaluate(env, *member, state, pair[1], prior.data)
        averages, best = state.evaluated(evaluation.mean_return)
        return state.replace(averages=averages, best=best), evaluation

    state, evaluations = jax.lax.scan(interval, state, spans)
    evaluations = evaluations.with_gaps()._replace(diverged=evaluations.diverged.any())
    return state, evaluations, agent.trained(member.config, state)


def _tiling(
    env: envs.StaticEnv, member: Member, state: TrainState | None, prior: Prior
) -> Tiling | None:
    """Chooses the fused kernels' tiling, or None for XLA, for the agents of the user's `vmap`s."""
    device = available_devices()[0]
    if choice := kernel_choice.without_trial(env, member.config, device):
        return choice.tiling
    sizes = tiled_vmap.vmaps_over((member, state, prior))
    # XLA cannot split a kernel of ours between devices, as it can its own. `shard_map` does that.
    is_wrapped = bool(sizes) or programs.is_under_jit()
    may_be_split = is_wrapped and jax.device_count() > 1 and not programs.is_under_shard_map()
    if may_be_split and member.config.kernels == "auto":
        return None
    members = math.prod(1 if jax.export.is_symbolic_dim(size) else size for size in sizes)
    return kernel_choice.choose(env, member.config, members, device).tiling


def _check_can_trace(env: envs.StaticEnv, callback: Callback | None) -> None:
    if envs.is_hosted(env):
        raise InputError(
            f"{envs.class_name(env)} is a host environment, so `train` cannot run it under jit or "
            f"vmap. Use `sweep` for several seeds or settings."
        )
    if callback is not None:
        raise InputError(
            "A callback runs on the host, so `train` cannot take one under jit or vmap."
        )


def _evaluations(history: snapshot.History) -> Evaluation:
    columns = {name: column[0] for name, column in history.items()}
    returns, diverged, _ = (columns.pop(name) for name in ("return", "diverged", "step"))
    return jax.device_put(Evaluation(returns, columns, diverged.any()))


def _unbatched(batch: AgentState) -> AgentState:
    return jax.tree.map(lambda x: jnp.asarray(x[0]), batch)


def _check_can_continue(config: Config, seed: object, state: TrainState, init: object) -> None:
    if init is not None:
        raise InputError("Give `state` to continue a run or `init` to start a new one, not both.")
    if not isinstance(state, TrainState):
        raise InputError(f"state must be an earlier `result.state`, got a {type(state).__name__}.")
    if seed is None:
        raise InputError("Give the run's seed with `state`, or another seed to branch off.")
    replay = state.agent.replay
    if replay.rows.ndim != 2:
        raise InputError("state holds a batch of agents. Continue them under `jax.vmap`.")
    if (before := 0 if state.agent.is_offline else replay.num_envs) != config.num_envs:
        raise InputError(
            f"num_envs cannot change in a run: it was {before}, got {config.num_envs}. "
            f"To start a new run from this one, pass it as `init`."
        )


def _check_memory(env: envs.StaticEnv, schedule: Schedule, member: Member, prior: Prior) -> None:
    config = member.config
    rows = max(schedule.capacity, config.eval_episodes, config.batch_size * config.n_step)
    rows = max(rows, config.batch_size * math.ceil(config.updates_per_step))
    is_large = rows >= _ROWS_WORTH_CHECKING or working_bytes(config) >= _BYTES_WORTH_CHECKING
    if is_large or config.actor or config.critic or Task.of(env, config).observations.images:
        shapes = agent.init.eval_shape(env, schedule.capacity, *member, prior)
        footprint = Footprint.of(config, schedule, shapes)
        footprint.check_fits(free_bytes(available_devices()[:1]))
