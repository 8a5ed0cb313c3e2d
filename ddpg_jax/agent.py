"""One agent's whole life in pure functions: `init`, then `advance` any number of times."""

import fractions
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax import kernels, keys, learner, noise, rollout, sampling
from ddpg_jax.config import Config
from ddpg_jax.counter import Counter
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.params import checked_overrides
from ddpg_jax.envs.task import Episode, Task
from ddpg_jax.fields import LARGEST_DENOMINATOR
from ddpg_jax.models import LearnerState
from ddpg_jax.replay import Cursor, Replay
from ddpg_jax.schedule import Span
from ddpg_jax.transitions import Outcome

# Random numbers are drawn for a block of steps at once: about this many, so that they stay cached.
_BLOCK_NUMBERS = 2**14
_LONGEST_BLOCK = 64


class AgentState(struct.PyTreeNode):
    learner: LearnerState
    replay: Replay
    episodes: Episode
    noise: Any
    dropped: Counter


class TrainState(struct.PyTreeNode):
    """All that a run needs to go on. Its position is static, so `vmap` cannot batch it."""

    agent: AgentState
    steps: int = struct.field(pytree_node=False)
    cursor: Cursor = struct.field(pytree_node=False)


class _Draws(NamedTuple):
    """Everything random about one vector step."""

    noise: jax.Array
    noise_key: jax.Array | None
    env_keys: jax.Array
    spares: Episode
    updates: sampling.Draws


def prepare(env: StaticEnv, config: Config) -> Config:
    """Checks `config` against `env`, and returns it in the form that the functions here take.

    That form leaves out what only the schedule reads, so that is no part of a program.
    """
    return with_overrides(config, checked_params(env, config.env_params))


def checked_params(env: StaticEnv, env_params: dict[str, Any]) -> dict[str, Any]:
    """The slow half of `prepare`, which configurations with the same `env_params` can share."""
    with jax.ensure_compile_time_eval():
        defaults = env.env.default_params
    overrides = checked_overrides(defaults, env_params)
    Task(env.env, overrides)
    return overrides


def with_overrides(config: Config, overrides: dict[str, Any]) -> Config:
    unscheduled = {"steps": 1, "warmup_steps": None, "evals": 1, "buffer_size": 1}
    hidden = {} if config.own_parts() else unscheduled  # The user's code may read them.
    return config.replace(env_params=overrides, **hidden).as_arrays()


@functools.partial(jax.jit, static_argnums=(0, 1))
def init(env: StaticEnv, capacity: int, config: Config, root: jax.Array) -> AgentState:
    task = Task(env.env, config.env_params)
    key = keys.derive(root, keys.Purpose.INIT, Counter.at(0))
    learner_key, draw_key = jax.random.split(key)
    draws = _draw(task, config, capacity, draw_key)
    sizes = config.num_envs, task.observations.size, task.actions.size
    return AgentState(
        learner.init(config, learner_key, task.observation_spec, task.action_spec),
        Replay.empty(capacity, *sizes, config.priority_exponent is not None),
        episodes=draws.spares,
        noise=noise.start(config, draws.noise, draws.noise_key),
        dropped=Counter.at(0),
    )


def advance(
    env: StaticEnv, config: Config, root: jax.Array, state: AgentState, span: Span
) -> AgentState:
    """Trains through `span`. Its bounds are traced, and cutting it in two changes nothing."""
    task, capacity = Task(env.env, config.env_params), state.replay.capacity

    def draw(index: jax.Array) -> _Draws:
        key = keys.derive(root, keys.Purpose.TRAIN, span.start.plus(index))
        return _draw(task, config, capacity, key)

    numbers = sum(leaf.size for leaf in jax.tree.leaves((state.episodes, state.noise)))
    per_update = sum(map(math.prod, sampling.shapes(config, task.actions.size)))
    numbers += math.ceil(config.updates_per_step) * per_update
    block_size = min(max(_BLOCK_NUMBERS // numbers, 1), _LONGEST_BLOCK)

    def run_block(block: jax.Array, carry: Any) -> Any:
        first = block * block_size
        draws = jax.vmap(draw)(first + jnp.arange(block_size, dtype=jnp.int32))

        def run_step(index: jax.Array, carry: Any) -> Any:
            step, warming_up = span.start.plus(first + index), first + index < span.warmup
            state, cursor = carry
            return _step(task, config, state, cursor, _entry(index, draws), step, warming_up)

        steps, state = jnp.minimum(block_size, span.length - first), carry[0]
        in_place = (
            state.learner.actor,
            state.learner.critic,
            state.learner.temperature,
            state.replay,
        )
        return kernels.packed_loop(steps, run_step, carry, leave_alone=in_place)

    # The bounds may follow a parameter that has changed since the last leg.
    units = state.learner.units.replace(bounds=task.bounds)
    state = state.replace(learner=state.learner.replace(units=units))
    blocks = -(-span.length // block_size)
    return jax.lax.fori_loop(0, blocks, run_block, (state, span.cursor))[0]


def updates_between(config: Config, start: int, stop: int) -> int:
    """In these vector steps, if none of them is warm-up."""
    return math.floor(stop * _ratio(config)) - math.floor(start * _ratio(config))


def _draw(task: Task, config: Config, capacity: int, key: jax.Array) -> _Draws:
    envs, size, most = config.num_envs, task.actions.size, math.ceil(config.updates_per_step)
    has_own_noise = not isinstance(config.noise, str)
    acting = noise.fresh_shape(config, size), (envs, 2), (envs, 2)
    learning = [(most, *shape) for shape in sampling.shapes(config, size)]
    words = keys.words(key, *acting, (2 * has_own_noise,), *learning)
    fresh, env_keys, reset_keys, noise_key, *for_updates = words
    return _Draws(
        noise.standard_normal(fresh),
        keys.wrap(noise_key) if has_own_noise else None,
        keys.wrap(env_keys),
        jax.vmap(task.reset)(keys.wrap(reset_keys)),
        jax.vmap(functools.partial(sampling.draws, config, capacity))(*for_updates),
    )


def _step(
    task: Task,
    config: Config,
    state: AgentState,
    cursor: Cursor,
    draws: _Draws,
    step: Counter,
    warming_up: jax.Array,
) -> tuple[AgentState, Cursor]:
    """One vector step: act, store, then learn."""
    config = config.at(steps := step.as_float() * config.num_envs)
    noise_state, wander = noise.advance(config, state.noise, draws.noise, draws.noise_key)
    choice = learner.choose(config, state.learner, state.episodes.obs, noise.scale(config) * wander)
    choice = jnp.where(warming_up, noise.warm_up(config, wander, draws.noise), choice)
    episodes, seen = rollout.collect(task, draws.env_keys, state.episodes, choice, draws.spares)

    replay = state.replay.add(cursor, seen)
    cursor = cursor.moved(config.num_envs, replay.capacity)
    first, count = _updates_at(config, step)

    def learn(index: jax.Array, carry: tuple[LearnerState, Any]) -> tuple[LearnerState, Any]:
        current = replay.replace(priorities=carry[1])
        batch = sampling.sample(config, current, cursor, _entry(index, draws.updates))
        learned, info = learner.update(config, carry[0], batch._replace(steps=steps), first + index)
        return learned, sampling.reprioritized(config, current, batch, info).priorities

    carry = learner.observe(config, state.learner, seen), replay.priorities
    learned, priorities = jax.lax.fori_loop(0, jnp.where(warming_up, 0, count), learn, carry)
    dropped = state.dropped.plus((seen.outcome == int(Outcome.DROPPED)).sum())
    replay = replay.replace(priorities=priorities)
    return AgentState(learned, replay, episodes, noise_state, dropped), cursor


def _updates_at(config: Config, step: Counter) -> tuple[Any, Any]:
    """The number of a vector step's first update, modulo `policy_delay`, and how many it has."""
    delay, denominator = config.policy_delay, _ratio(config).denominator
    whole, rest = divmod(_ratio(config).numerator, denominator)
    if delay == denominator == 1:
        return 0, whole
    phase = step.modulo(delay * denominator)
    before, after = phase * rest // denominator, (phase + 1) * rest // denominator
    return phase * (whole % delay) + before, whole + after - before


def _ratio(config: Config) -> fractions.Fraction:
    return fractions.Fraction(config.updates_per_step).limit_denominator(LARGEST_DENOMINATOR)


def _entry(index: jax.Array, tree: Any) -> Any:
    def of(array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(
            array, index, keepdims=False, allow_negative_indices=False
        )

    return jax.tree.map(of, tree)
