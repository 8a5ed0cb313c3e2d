"""One agent's whole life in pure functions: `init`, then `step` any number of times."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.agent import rollout, update_schedule
from ddpg_jax.agent.reset_cache import ResetCache
from ddpg_jax.algorithm import learner, noise, sampling
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.backends.programs import computed_once
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import up_to_date
from ddpg_jax.envs.task import Episode, Task, fault_of_first_steps
from ddpg_jax.errors import InputError


class AgentState(struct.PyTreeNode):
    learner: LearnerState
    replay: Replay
    episodes: Episode
    noise: Any
    dropped: Counter
    stock: ResetCache | None


class TrainState(struct.PyTreeNode):
    """All that a run needs to go on. Its position is static, so `vmap` cannot batch it."""

    agent: AgentState
    steps: int = struct.field(pytree_node=False)
    cursor: Cursor = struct.field(pytree_node=False)


class StepContext(NamedTuple):
    """Where a run stands as a vector step begins.

    Attributes:
        updates: If they are known while tracing: for each, whether the actor moves in it.
        is_taken: If false, the step only fills a block, and changes nothing.
    """

    step: Counter
    cursor: Cursor
    warming_up: Any
    updates: update_schedule.Updates | None = None
    is_taken: Any = True


class Draws(NamedTuple):
    """Everything random about one vector step."""

    noise: jax.Array
    noise_key: jax.Array | None
    env_keys: jax.Array
    spares: Episode | None
    updates: sampling.Draws


def prepare(env: StaticEnv, config: Config) -> Config:
    """Checks `config` against `env`, and returns it in the form that the functions here take.

    That form leaves out what only the schedule reads, so that is no part of a program.
    """
    return with_variation(config, Task.checked(env, Variation.of(config)).variation)


def with_variation(config: Config, checked: Variation) -> Config:
    """The quick half of `prepare`: after the check that configurations can share."""
    unscheduled = {"steps": 1, "warmup_steps": None, "evals": 1, "buffer_size": 1}
    hidden = {} if config.custom_parts() else unscheduled  # The user's code may read them.
    return config.replace(**checked._asdict(), **hidden).as_arrays()


def check_dropped(env: StaticEnv, config: Config, dropped: int, vector_steps: int) -> None:
    """Ends a run that has dropped all of its first steps, if its environment can give no others."""
    has_dropped_all = dropped == vector_steps * config.num_envs
    if has_dropped_all and (fault := fault_of_first_steps(env, Task.of(env, config))):
        raise InputError(fault)


@functools.partial(jax.jit, static_argnums=(0, 1))
@up_to_date
def init(env: StaticEnv, capacity: int, config: Config, root: jax.Array) -> AgentState:
    task = Task.of(env, config)
    key = keys.derive(root, keys.Purpose.INIT, Counter.at(0))
    learner_key, draw_key = jax.random.split(key)
    draws = _draw(task, config, capacity, draw_key, with_spares=True)
    assert draws.spares is not None
    sizes = config.num_envs, task.observations.size, task.actions.size
    return AgentState(
        learner.init(config, learner_key, task.observation_spec, task.action_spec),
        Replay.empty(capacity, *sizes, config.priority_exponent is not None),
        episodes=draws.spares,
        noise=noise.start(config, draws.noise, draws.noise_key),
        dropped=Counter.at(0),
        stock=ResetCache.empty(draws.spares) if task.env.costly_reset else None,
    )


def draws_at(task: Task, config: Config, capacity: int, root: jax.Array, step: Counter) -> Draws:
    key = keys.derive(root, keys.Purpose.TRAIN, step)
    return _draw(task, config, capacity, key, with_spares=not task.env.costly_reset)


@jax.named_scope("acting")
def act(
    task: Task, config: Config, state: AgentState, now: StepContext, draws: Draws
) -> tuple[Any, jax.Array]:
    """The first half of a vector step: the noise's next state, and the flat actions to take."""
    config = config.at(now.step.as_float() * config.num_envs)
    noise_state, noise_values = noise.advance(config, state.noise, draws.noise, draws.noise_key)
    choice = learner.choose(
        config, state.learner, state.episodes.obs, noise_values, noise.scale(config)
    )
    choice = jnp.where(now.warming_up, noise.warm_up(config, noise_values, draws.noise), choice)
    return noise_state, task.executable(choice)


def learn(
    config: Config, state: AgentState, now: StepContext, draws: Draws, seen: Transition
) -> tuple[AgentState, Cursor]:
    """The second half: store what the actions led to, then update."""
    config, is_taken = config.at(steps := now.step.as_float() * config.num_envs), now.is_taken
    replay = state.replay.add(now.cursor, seen, is_taken)
    cursor = loops.kept_if(is_taken, now.cursor.moved(config.num_envs, replay.capacity), now.cursor)

    def update(is_due: Any, index: Any, carry: tuple[LearnerState, Any]) -> Any:
        learned, current = carry[0], replay.replace(priorities=carry[1])
        drawn = loops.entry(index, draws.updates)
        batch = sampling.sample(config, current, cursor, drawn, learned)._replace(steps=steps)
        learned, info = learner.masked_update(config, learned, batch, is_due, is_taken)
        return learned, sampling.reprioritized(config, current, batch, info, is_taken).priorities

    observed = loops.kept_if(is_taken, learner.observe(config, state.learner, seen), state.learner)
    carry = observed, replay.priorities
    if now.updates is None:
        first, count = update_schedule.updates_at(config, now.step)
        learned, priorities = jax.lax.fori_loop(
            0,
            jnp.where(now.warming_up, 0, count),
            lambda index, carry: update(learner.is_due_at(config, first + index), index, carry),
            carry,
        )
    else:
        learned, priorities = loops.over_pattern(now.updates, update, carry)
    dropped = state.dropped.plus(((seen.outcome == int(Outcome.DROPPED)) & is_taken).sum())
    replay = replay.replace(priorities=priorities)
    return state.replace(learner=learned, replay=replay, dropped=dropped), cursor


def step(
    task: Task, config: Config, root: jax.Array, state: AgentState, now: StepContext, draws: Draws
) -> tuple[AgentState, Cursor]:
    """One whole vector step."""
    noise_state, action = act(task, config, state, now, draws)
    episodes, seen = rollout.collect(task, draws.env_keys, state.episodes, computed_once(action))
    seen = computed_once(seen)
    is_over, stock = seen.outcome != int(Outcome.RUNNING), state.stock
    if stock is None:
        episodes = rollout.where(is_over, draws.spares, episodes)
    else:
        episodes, stock = stock.restart(task, root, is_over, episodes)
    stepped = state.replace(episodes=episodes, noise=noise_state, stock=stock)
    return learn(config, loops.kept_if(now.is_taken, stepped, state), now, draws, seen)


def _draw(task: Task, config: Config, capacity: int, key: jax.Array, with_spares: bool) -> Draws:
    envs, most = config.num_envs, math.ceil(config.updates_per_step)
    has_own_noise = not isinstance(config.noise, str)
    acting = noise.fresh_shape(config, task.actions.size), (envs, 2), (envs, 2)
    learning = [(most, *shape) for shape in sampling.shapes(config, task.actions)]
    words = keys.words(key, *acting, (2 * has_own_noise,), *learning)
    fresh, env_keys, reset_keys, noise_key, *for_updates = words
    return Draws(
        noise.standard_normal(fresh),
        keys.wrap(noise_key) if has_own_noise else None,
        keys.wrap(env_keys),
        jax.vmap(task.reset)(keys.wrap(reset_keys)) if with_spares else None,
        jax.vmap(functools.partial(sampling.draws, config, capacity))(*for_updates),
    )
