"""One agent's whole life in pure functions: `init`, then `advance` any number of times."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax import kernels, keys, learner, noise, rollout
from ddpg_jax.config import Config
from ddpg_jax.counter import Counter
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.params import checked_overrides
from ddpg_jax.envs.task import Episode, Task
from ddpg_jax.learner import LearnerState
from ddpg_jax.policy import Policy, QFunction
from ddpg_jax.replay import Cursor, Outcome, Replay
from ddpg_jax.schedule import Span

# Random numbers are drawn for a block of steps at once: about this many, so that they stay cached.
_BLOCK_NUMBERS = 2**14
_LONGEST_BLOCK = 64


class AgentState(struct.PyTreeNode):
    learner: LearnerState
    replay: Replay
    episodes: Episode
    noise: jax.Array
    dropped: Counter


class TrainState(struct.PyTreeNode):
    """All that a run needs to go on. Its position is static, so `vmap` cannot batch it."""

    agent: AgentState
    steps: int = struct.field(pytree_node=False)
    cursor: Cursor = struct.field(pytree_node=False)


class _Draws(NamedTuple):
    """Everything random about one vector step."""

    noise: jax.Array
    env_keys: jax.Array
    spares: Episode
    replay_bits: jax.Array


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
    return config.replace(env_params=overrides, **unscheduled).as_arrays()


@functools.partial(jax.jit, static_argnums=(0, 1))
def init(env: StaticEnv, capacity: int, config: Config, root: jax.Array) -> AgentState:
    task = Task(env.env, config.env_params)
    key = keys.derive(root, keys.Purpose.INIT, Counter.at(0))
    learner_key, draw_key = jax.random.split(key)
    draws = _draw(task, config, draw_key)
    return AgentState(
        learner.init(config, learner_key, task.observations.size, task.bounds),
        Replay.empty(capacity, config.num_envs, task.observations.size, task.actions.size),
        episodes=draws.spares,
        noise=draws.noise,
        dropped=Counter.at(0),
    )


def advance(
    env: StaticEnv, config: Config, root: jax.Array, state: AgentState, span: Span
) -> AgentState:
    """Trains through `span`. Its bounds are traced, and cutting it in two changes nothing."""
    task = Task(env.env, config.env_params)

    def draw(index: jax.Array) -> _Draws:
        return _draw(task, config, keys.derive(root, keys.Purpose.TRAIN, span.start.plus(index)))

    numbers = sum(leaf.size for leaf in jax.tree.leaves((state.episodes, state.noise)))
    numbers += config.updates_per_step * config.batch_size
    block_size = min(max(_BLOCK_NUMBERS // numbers, 1), _LONGEST_BLOCK)

    def run_block(block: jax.Array, carry: Any) -> Any:
        first = block * block_size
        draws = jax.vmap(draw)(first + jnp.arange(block_size, dtype=jnp.int32))

        def run_step(index: jax.Array, carry: Any) -> Any:
            drawn = jax.tree.map(functools.partial(_entry, index), draws)
            state, cursor = carry
            return _step(task, config, state, cursor, drawn, first + index < span.warmup)

        steps, state = jnp.minimum(block_size, span.length - first), carry[0]
        in_place = state.learner.actor, state.learner.critic, state.replay
        return kernels.packed_loop(steps, run_step, carry, leave_alone=in_place)

    # The bounds may follow a parameter that has changed since the last leg.
    units = state.learner.units.replace(bounds=task.bounds)
    state = state.replace(learner=state.learner.replace(units=units))
    blocks = -(-span.length // block_size)
    return jax.lax.fori_loop(0, blocks, run_block, (state, span.cursor))[0]


def trained(env: StaticEnv, config: Config, state: LearnerState) -> tuple[Policy, QFunction]:
    """The learner's networks, as functions for the user."""
    task, units = Task(env.env, config.env_params), state.units
    actor, critic = learner.networks(config, units)
    packings = task.observations, task.actions
    return (
        Policy(actor, *packings, state.actor.weights, units),
        QFunction(
            critic, *packings, state.critic.weights, units, units.value_unit(config.reward_scale)
        ),
    )


def _draw(task: Task, config: Config, key: jax.Array) -> _Draws:
    envs, updates = config.num_envs, (config.updates_per_step, config.batch_size)
    words = keys.words(key, (envs, task.actions.size), (envs, 2), (envs, 2), updates)
    fresh, env_keys, reset_keys, replay_bits = words
    spares = jax.vmap(task.reset)(keys.wrap(reset_keys))
    return _Draws(noise.standard_normal(fresh), keys.wrap(env_keys), spares, replay_bits)


def _step(
    task: Task,
    config: Config,
    state: AgentState,
    cursor: Cursor,
    draws: _Draws,
    warming_up: jax.Array,
) -> tuple[AgentState, Cursor]:
    """One vector step: act, store, then learn."""
    wander = noise.advance(state.noise, draws.noise, config.noise_correlation)
    choice = learner.act(config, state.learner, state.episodes.obs) + config.noise_scale * wander
    choice = jnp.where(warming_up, noise.as_uniform(wander), choice)
    episodes, seen = rollout.collect(task, draws.env_keys, state.episodes, choice, draws.spares)

    kept = seen.outcome != int(Outcome.DROPPED)
    replay = state.replay.add(cursor, seen)
    cursor = cursor.moved(config.num_envs, replay.capacity)
    units = state.learner.units.including(seen.obs, seen.reward, kept)

    def learn(index: jax.Array, current: LearnerState) -> LearnerState:
        batch = replay.sample(cursor, _entry(index, draws.replay_bits), config.n_step, config.gamma)
        return learner.update(config, current, batch)

    updates = jnp.where(warming_up, 0, config.updates_per_step)
    learned = jax.lax.fori_loop(0, updates, learn, state.learner.replace(units=units))
    dropped = state.dropped.plus((~kept).sum())
    return AgentState(learned, replay, episodes, wander, dropped), cursor


def _entry(index: jax.Array, array: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
