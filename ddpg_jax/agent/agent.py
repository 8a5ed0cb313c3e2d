"""One agent's training as pure functions: `init`, then `step` any number of times.

A vector step is one step of each of the agent's `num_envs` environments. In it, `step` runs:

1. `act`, which adds exploration noise to the actor's actions.
2. `rollout.collect`, which steps the environments and returns a `Transition`.
3. `learn`, which adds that to the replay buffer. Then, for each update, `sampling.sample` draws a
   `Batch` and `learner.masked_update` takes a gradient step on it.

`root` is the agent's seed as two uint32 words, from which every random number is derived.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, UInt32

from ddpg_jax.agent import rollout
from ddpg_jax.agent.schedule import Updates, updates_at
from ddpg_jax.algorithm import learner, noise, sampling
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.backends.programs import computed_once
from ddpg_jax.backends.types import Predicate, PRNGKey, PyTree
from ddpg_jax.buffers.priorities import Priorities
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import StaticEnv, retrace_if_changed
from ddpg_jax.envs.task import Episode, Task, diagnose_first_steps
from ddpg_jax.errors import InputError

type Root = UInt32[Array, " 2"]
# What the updates of one vector step change. The rows of the replay buffer are only read.
type _Carry = tuple[LearnerState, Priorities | None]


class AgentState(struct.PyTreeNode):
    """All the arrays of one agent in training.

    Attributes:
        learner: The networks, their optimisers and the normalisation statistics.
        replay: The replay buffer.
        episodes: The episode under way in each environment.
        noise: The state of the exploration noise.
        dropped: How many transitions have been dropped for an invalid number.
        stock: Start states computed ahead, if resets are costly. Checkpoints store this name.
    """

    learner: LearnerState
    replay: Replay
    episodes: Episode
    noise: PyTree
    dropped: Counter
    stock: rollout.ResetCache | None


class TrainState(struct.PyTreeNode):
    """Everything that `train` needs to continue a run.

    Attributes:
        agent: The networks, the replay buffer and the episodes under way.
        steps: The environment steps so far. It is static, so `vmap` cannot batch it.
        cursor: The replay buffer's write position, which is static too.
    """

    agent: AgentState
    steps: int = struct.field(pytree_node=False)
    cursor: Cursor = struct.field(pytree_node=False)


class StepContext(NamedTuple):
    """The run's position as a vector step begins.

    Attributes:
        step: The number of this vector step.
        cursor: The replay buffer's write position.
        warming_up: Whether the step takes random actions and makes no update.
        updates: For each update, whether the actor is updated in it. None if that is traced.
        is_taken: If false, the step only pads a block of fixed length, and changes nothing.
    """

    step: Counter
    cursor: Cursor
    warming_up: Predicate
    updates: Updates | None = None
    is_taken: Predicate = True


class Draws(NamedTuple):
    """All the random numbers of one vector step.

    Attributes:
        noise: The white noise from which exploration noise is made.
        noise_key: A key for a custom noise process.
        env_keys: A key for each environment's step.
        resets: A new episode for each environment, in case its own ends. None if resets are costly.
        updates: The draws of each update, stacked.
    """

    noise: Float[Array, "*processes envs action"]
    noise_key: PRNGKey | None
    env_keys: PRNGKey
    resets: Episode | None
    updates: sampling.Draws


def prepare(env: StaticEnv, config: Config) -> Config:
    """Checks `config` against `env`, and returns it in the form that the functions here take.

    In that form, numbers are float32 arrays. The fields that only `Schedule` reads have fixed
    values, so that runs of different lengths share a compiled program.
    """
    return with_variation(config, Task.checked(env, Variation.of(config)).variation)


def with_variation(config: Config, checked: Variation) -> Config:
    """The cheap half of `prepare`, given environment parameters that are already checked."""
    changes = checked._asdict()
    if not config.own_parts():  # Custom code may read these fields.
        changes |= {"steps": 1, "warmup_steps": None, "evals": 1, "buffer_size": 1}
    return config.replace(**changes).as_arrays()


def check_dropped(env: StaticEnv, config: Config, dropped: int, vector_steps: int) -> None:
    """Raises `InputError` if every step so far was dropped, and the environment gives no others."""
    has_dropped_all = dropped == vector_steps * config.num_envs
    if has_dropped_all and (fault := diagnose_first_steps(env, Task.of(env, config))):
        raise InputError(fault)


@functools.partial(jax.jit, static_argnums=(0, 1))
@retrace_if_changed
def init(env: StaticEnv, capacity: int, config: Config, root: Root) -> AgentState:
    """Returns a new agent, with an empty replay buffer of `capacity` rows."""
    task = Task.of(env, config)
    key = keys.derive(root, keys.Purpose.INIT, Counter.at(0))
    learner_key, draw_key = jax.random.split(key)
    draws = _draw(task, config, capacity, draw_key, with_resets=True)
    assert draws.resets is not None
    sizes = config.num_envs, task.observations.size, task.actions.size
    return AgentState(
        learner=learner.init(config, learner_key, task.observation_spec, task.action_spec),
        replay=Replay.empty(capacity, *sizes, prioritized=config.priority_exponent is not None),
        episodes=draws.resets,
        noise=noise.init(config, draws.noise, draws.noise_key),
        dropped=Counter.at(0),
        stock=rollout.ResetCache.empty(draws.resets) if task.env.costly_reset else None,
    )


def step(
    task: Task, config: Config, root: Root, state: AgentState, context: StepContext, draws: Draws
) -> tuple[AgentState, Cursor]:
    """Takes one vector step: acts, steps the environments, restarts ended episodes and learns."""
    noise_state, action = act(task, config, state, context, draws)
    action = computed_once(action)
    episodes, transition = rollout.collect(task, draws.env_keys, state.episodes, action)
    transition = computed_once(transition)
    done, reset_cache = transition.outcome != int(Outcome.RUNNING), state.stock
    if reset_cache is None:
        episodes = rollout.where(done, draws.resets, episodes)
    else:
        episodes, reset_cache = reset_cache.restart(task, root, done, episodes)
    stepped = state.replace(episodes=episodes, noise=noise_state, stock=reset_cache)
    state = loops.kept_if(context.is_taken, stepped, state)
    return learn(config, state, context, draws, transition)


@jax.named_scope("acting")
def act(
    task: Task, config: Config, state: AgentState, context: StepContext, draws: Draws
) -> tuple[PyTree, Float[Array, "envs action"]]:
    """Returns the noise's next state, and exploratory actions within the environment's bounds."""
    config = config.at(context.step.as_float() * config.num_envs)
    noise_state, epsilon = noise.step(config, state.noise, draws.noise, draws.noise_key)
    action = learner.behaviour_action(
        config, state.learner, state.episodes.obs, epsilon, noise.scale(config)
    )
    random_action = noise.warmup_actions(config, epsilon, draws.noise)
    return noise_state, task.to_env_action(jnp.where(context.warming_up, random_action, action))


def learn(
    config: Config, state: AgentState, context: StepContext, draws: Draws, transition: Transition
) -> tuple[AgentState, Cursor]:
    """Stores one vector step's transitions, and makes that step's updates."""
    steps = context.step.as_float() * config.num_envs
    config, cursor, is_taken = config.at(steps), context.cursor, context.is_taken
    replay = state.replay.add(cursor, transition, is_taken)
    cursor = loops.kept_if(is_taken, cursor.advance(config.num_envs, replay.capacity), cursor)
    observed = learner.observe(config, state.learner, transition)
    carry = loops.kept_if(is_taken, observed, state.learner), replay.priorities

    def update(updates_actor: Predicate, index: Array, carry: _Carry) -> _Carry:
        learner_state, buffer = carry[0], replay.replace(priorities=carry[1])
        update_draws = loops.entry(index, draws.updates)
        batch = sampling.sample(config, buffer, cursor, update_draws, learner_state)
        batch = batch._replace(steps=steps)
        learner_state, info = learner.masked_update(
            config, learner_state, batch, updates_actor, is_taken
        )
        buffer = sampling.reprioritize(config, buffer, batch, info, is_taken)
        return learner_state, buffer.priorities

    if context.updates is None:
        first, count = updates_at(config, context.step)
        count = jnp.where(context.warming_up, 0, count)
        learner_state, priorities = jax.lax.fori_loop(
            0,
            count,
            lambda i, carry: update(learner.updates_actor_at(config, first + i), i, carry),
            carry,
        )
    else:
        learner_state, priorities = loops.over_pattern(context.updates, update, carry)
    dropped = state.dropped.plus(((transition.outcome == int(Outcome.DROPPED)) & is_taken).sum())
    replay = replay.replace(priorities=priorities)
    return state.replace(learner=learner_state, replay=replay, dropped=dropped), cursor


def draws_at(task: Task, config: Config, capacity: int, root: Root, step: Counter) -> Draws:
    """Returns the random numbers of a vector step, which depend only on the seed and `step`."""
    key = keys.derive(root, keys.Purpose.TRAIN, step)
    return _draw(task, config, capacity, key, with_resets=not task.env.costly_reset)


def _draw(task: Task, config: Config, capacity: int, key: PRNGKey, with_resets: bool) -> Draws:
    envs, most_updates = config.num_envs, math.ceil(config.updates_per_step)
    has_custom_noise = not isinstance(config.noise, str)
    acting = noise.white_shape(config, task.actions.size), (envs, 2), (envs, 2)  # A key is 2 words.
    learning = [(most_updates, *shape) for shape in sampling.shapes(config, task.actions)]
    words = keys.words(key, *acting, (2 if has_custom_noise else 0,), *learning)
    noise_bits, env_keys, reset_keys, noise_key, *update_bits = words
    return Draws(
        noise=noise.standard_normal(noise_bits),
        noise_key=keys.wrap(noise_key) if has_custom_noise else None,
        env_keys=keys.wrap(env_keys),
        resets=jax.vmap(task.reset)(keys.wrap(reset_keys)) if with_resets else None,
        updates=jax.vmap(functools.partial(sampling.draws, config, capacity))(*update_bits),
    )
