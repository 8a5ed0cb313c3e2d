"""One agent's training as pure functions: `init`, then `step` any number of times.

A vector step is one step of each of the agent's `num_envs` environments. In it, `step` runs:

1. `act`, which adds exploration noise to the actor's actions.
2. `rollout.collect`, which steps the environments and returns a `Transition`.
3. `store`, which adds that to the replay buffer.
4. `update`. For each update, `sampling.sample` draws a `Batch` and `learner.masked_update` takes a
   gradient step on it. An offline run takes only this last part.

`root` is the agent's seed as two uint32 words, from which every random number is derived.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, UInt32

from ddpg_jax.agent import custom_parts, goals, rollout
from ddpg_jax.agent.best import Best
from ddpg_jax.agent.prior import Prior, observe_data
from ddpg_jax.agent.schedule import Updates, first_update_number, updates_at
from ddpg_jax.algorithm import averages, learner, noise, sampling
from ddpg_jax.algorithm.averages import Averages
from ddpg_jax.algorithm.hindsight import Goals
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.algorithm.parameter_noise import Perturbation
from ddpg_jax.algorithm.policy import Trained
from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.backends.programs import computed_once
from ddpg_jax.backends.types import Predicate, PRNGKey, PyTree
from ddpg_jax.buffers.layout import Layout
from ddpg_jax.buffers.priorities import Priorities
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Batch, Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.config.extra import Extra
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import StaticEnv, retrace_if_changed
from ddpg_jax.envs.task import Episode, Task, diagnose_first_steps
from ddpg_jax.errors import InputError

type Root = UInt32[Array, " 2"]
# Folded into keys that custom parts also get, so that it differs from any split of those.
_PARAMETER_NOISE_STREAM = np.uint32(2**31 + 2)


class _Carry(NamedTuple):
    """What the updates of one vector step change. The rows of the replay buffer are only read."""

    learner: LearnerState
    priorities: Priorities | None
    averages: Averages | None
    noise_scale: Float[Array, ""] | None


class AgentState(struct.PyTreeNode):
    """All the arrays of one agent in training.

    Attributes:
        learner: The networks, their optimisers and the normalisation statistics.
        replay: The replay buffer.
        episodes: The episode under way in each environment.
        noise: The state of the exploration noise.
        dropped: How many transitions have been dropped for an invalid number.
        stock: Start states computed ahead, if resets are costly. Checkpoints store this name.
        perturbation: The state of parameter noise, if there is any.
        returns: The return so far of each episode that is under way, or NaN if it is unknown.
        averages: The means since the last evaluation: the return of training's episodes, and the
            custom losses' scalars.
        best: The best policy so far.
        warms_up_with_policy: Whether the warm-up explores with the actor, and not at random.
        is_offline: Whether it collects nothing, so that its replay buffer is only a placeholder.
    """

    learner: LearnerState
    replay: Replay
    episodes: Episode
    noise: PyTree
    dropped: Counter
    stock: rollout.ResetCache | None
    perturbation: Perturbation | None
    returns: Float[Array, "*members envs"]
    averages: Averages | None
    best: Best | None
    warms_up_with_policy: bool = struct.field(pytree_node=False)
    is_offline: bool = struct.field(pytree_node=False)

    def without_records(self) -> Self:
        """Leaves out what depends on when it was evaluated, as a `TrainState` for a user does."""
        return self.replace(averages=None, best=None)

    def with_new_records(self, shapes: "AgentState") -> Self:
        """Starts the records afresh, given the shapes of a new agent."""
        return self.replace(averages=averages.emptied(shapes.averages), best=Best.of(self.learner))

    def evaluated(self, mean_return: Float[Array, ""]) -> tuple[Averages | None, Best]:
        """Returns `averages` and `best` as they are after an evaluation."""
        assert self.best is not None
        return averages.emptied(self.averages), self.best.updated(self.learner, mean_return)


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
        noise_key: A key for a custom noise process, and for parameter noise.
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
    checked = Task.checked(env, Variation.of(config)).variation
    with_static = functools.partial(with_variation, config, checked)
    return with_static(custom_parts.static_extras(env, config, with_static))


def with_variation(config: Config, checked: Variation, static: Iterable[str] = ()) -> Config:
    """The cheap half of `prepare`.

    Args:
        config: The configuration.
        checked: Its environment parameters, already checked.
        static: The whole numbers in `extra` that its custom parts need to be static.
    """
    changes = checked._asdict() | {"extra": Extra.of(config.extra, static)}
    if not config.own_parts():  # Custom code may read these fields.
        changes |= {"steps": 1, "warmup_steps": None, "evals": 1, "buffer_size": 1}
    return config.replace(**changes).as_arrays()


def check_dropped(env: StaticEnv, config: Config, dropped: int, vector_steps: int) -> None:
    """Raises `InputError` if every step so far was dropped, and the environment gives no others."""
    has_dropped_all = dropped == vector_steps * config.vector_size
    if has_dropped_all and (fault := diagnose_first_steps(env, Task.of(env, config))):
        raise InputError(fault)


@functools.partial(jax.jit, static_argnums=(0, 1))
@retrace_if_changed
def init(
    env: StaticEnv, capacity: int, config: Config, root: Root, prior: Prior | None = None
) -> AgentState:
    """Returns a new agent, with an empty replay buffer of `capacity` rows."""
    task, prior = Task.of(env, config), prior or Prior()
    key = keys.derive(root, keys.Purpose.INIT, Counter.at(0))
    learner_key, draw_key = jax.random.split(key)
    draws = _draw(task, config, capacity, draw_key, with_resets=True)
    assert draws.resets is not None
    specs = task.observation_spec, task.action_spec
    learned = learner.init(config, learner_key, *specs, prior.pretrained)
    if prior.data is not None:
        learned = observe_data(config, learned, prior.data)
        if prior.pretrained is not None:  # Its networks need the statistics that they learned with.
            learned = learned.replace(units=prior.pretrained.loaded_into(learned).units)
    layout, is_prioritized = layout_of(task, config), config.priority_exponent is not None
    has_parameter_noise = config.parameter_noise is not None
    return AgentState(
        learner=learned,
        replay=Replay.empty(capacity, config.vector_size, layout, is_prioritized),
        episodes=draws.resets,
        noise=noise.init(config, draws.noise, draws.noise_key),
        dropped=Counter.at(0),
        stock=rollout.ResetCache.empty(draws.resets) if task.env.costly_reset else None,
        perturbation=Perturbation.init(config, learned) if has_parameter_noise else None,
        returns=jnp.zeros(config.vector_size, jnp.float32),
        averages=custom_parts.empty_averages(config, learned) | averages.of_no_episodes(),
        best=Best.of(learned),
        warms_up_with_policy=prior.warms_up_with_policy,
        is_offline=config.is_offline,
    )


def layout_of(task: Task, config: Config) -> Layout:
    """Returns how the agent's replay buffer stores its observations."""
    return Layout.of(config, task.observations, task.frames, task.actions, task.stated_time_limit)


def step(
    task: Task,
    config: Config,
    root: Root,
    state: AgentState,
    context: StepContext,
    draws: Draws,
    data: Replay | None,
) -> tuple[AgentState, Cursor]:
    """Takes one vector step: acts, steps the environments, restarts ended episodes and learns."""
    run_goals = goals.of(task, config)
    if config.is_offline:
        return update(config, state, context, draws, data, run_goals), context.cursor
    acted, action = act(task, config, state, context, draws)
    action = computed_once(action)
    episodes, transition = rollout.collect(task, draws.env_keys, state.episodes, action)
    transition = computed_once(transition)
    done, reset_cache = transition.outcome != int(Outcome.RUNNING), state.stock
    if reset_cache is None:
        episodes = rollout.where(done, draws.resets, episodes)
    else:
        episodes, reset_cache = reset_cache.restart(task, root, done, episodes)
    stepped = acted.replace(episodes=episodes, stock=reset_cache)
    state = loops.kept_if(context.is_taken, stepped, state)
    state, cursor = store(config, state, context, transition, run_goals)
    context = context._replace(cursor=cursor)
    return update(config, state, context, draws, data, run_goals), cursor


@jax.named_scope("acting")
def act(
    task: Task, config: Config, state: AgentState, context: StepContext, draws: Draws
) -> tuple[AgentState, Float[Array, "envs action"]]:
    """Returns the state with its noise advanced, and exploratory actions within the bounds."""
    config, obs = config.at(context.step.as_float() * config.vector_size), state.episodes.obs
    noise_state, epsilon = noise.step(config, state.noise, draws.noise, draws.noise_key)
    if (perturbation := state.perturbation) is None:
        action = learner.behaviour_action(config, state.learner, obs, epsilon, noise.scale(config))
    else:
        assert draws.noise_key is not None
        key = jax.random.fold_in(draws.noise_key, _PARAMETER_NOISE_STREAM)
        perturbation = perturbation.redrawn(key, state.episodes.length == 0)
        if state.warms_up_with_policy:  # No update has adapted the scale yet.
            scale = perturbation.adapted_scale(config, state.learner, obs, jax.random.split(key)[0])
            scale = jnp.where(context.warming_up, scale, perturbation.scale)
            perturbation = perturbation.replace(scale=scale)
        action = perturbation.act(config, state.learner, obs)
    if not state.warms_up_with_policy:
        random_action = noise.warmup_actions(config, epsilon, draws.noise)
        action = jnp.where(context.warming_up, random_action, action)
    returns = jnp.where(state.episodes.length == 0, 0, state.returns)
    state = state.replace(noise=noise_state, perturbation=perturbation, returns=returns)
    return state, task.to_env_action(action)


def store(
    config: Config,
    state: AgentState,
    context: StepContext,
    transition: Transition,
    run_goals: Goals | None,
) -> tuple[AgentState, Cursor]:
    """Adds one vector step's transitions to the replay buffer and to the statistics."""
    cursor, is_taken = context.cursor, context.is_taken
    replay = state.replay.add(cursor, transition, is_taken)
    cursor = loops.kept_if(is_taken, cursor.advance(config.num_envs, replay.capacity), cursor)
    measured = transition
    if run_goals is not None:
        measured = run_goals.for_statistics(transition, context.step.modulo(2) == 0)
    observed = learner.observe(config, state.learner, measured)
    observed = loops.kept_if(is_taken, observed, state.learner)
    dropped = state.dropped.plus(((transition.outcome == int(Outcome.DROPPED)) & is_taken).sum())
    returns = loops.kept_if(is_taken, state.returns + transition.reward, state.returns)
    finished = averages.of_episodes(returns, transition.has_finished)
    means = state.averages and averages.merged(state.averages, finished, is_taken)
    changes = {"returns": returns, "averages": means, "dropped": dropped}
    return state.replace(learner=observed, replay=replay, **changes), cursor


def update(
    config: Config,
    state: AgentState,
    context: StepContext,
    draws: Draws,
    data: Replay | None,
    run_goals: Goals | None,
) -> AgentState:
    """Makes one vector step's updates, once its transitions are stored."""
    steps = context.step.as_float() * config.vector_size
    config, is_taken, perturbation = config.at(steps), context.is_taken, state.perturbation
    first_number = first_update_number(config, context.step)

    def adapted_scale(carry: _Carry, batch: Batch) -> Float[Array, ""] | None:
        if perturbation is None:
            return None
        assert batch.key is not None
        key = jax.random.fold_in(batch.key, _PARAMETER_NOISE_STREAM)
        current = perturbation.replace(scale=carry.noise_scale)
        scale = current.adapted_scale(config, carry.learner, batch.obs, key)
        return loops.kept_if(is_taken, scale, current.scale)

    def one_update(updates_actor: Predicate, index: Array, carry: _Carry) -> _Carry:
        buffer = state.replay.replace(priorities=carry.priorities)
        update_draws = loops.entry(index, draws.updates)
        sources = carry.learner, data, run_goals
        batch = sampling.sample(config, buffer, context.cursor, update_draws, *sources)
        batch = batch._replace(steps=steps, update_number=first_number + index.astype(jnp.int32))
        learned, info = learner.masked_update(config, carry.learner, batch, updates_actor, is_taken)
        buffer = sampling.reprioritize(config, buffer, batch, info, is_taken)
        means = carry.averages and averages.merged(
            carry.averages, averages.of_update(config, info), is_taken
        )
        return _Carry(learned, buffer.priorities, means, adapted_scale(carry, batch))

    scale = perturbation.scale if perturbation else None
    carry = _Carry(state.learner, state.replay.priorities, state.averages, scale)
    if context.updates is None:
        first, count = updates_at(config, context.step)
        count = jnp.where(context.warming_up, 0, count)
        carry = jax.lax.fori_loop(
            0,
            count,
            lambda i, carry: one_update(learner.updates_actor_at(config, first + i), i, carry),
            carry,
        )
    else:
        carry = loops.over_pattern(context.updates, one_update, carry)
    return state.replace(
        learner=carry.learner,
        replay=state.replay.replace(priorities=carry.priorities),
        averages=carry.averages,
        perturbation=perturbation and perturbation.replace(scale=carry.noise_scale),
    )


def trained(config: Config, state: AgentState, with_critic: bool = True) -> Trained:
    """Returns an agent's last policy and its best, and perhaps its critics."""
    assert state.best is not None
    last = learner.policy(config, state.learner)
    best = last.replace(weights=state.best.weights, units=state.best.units)
    q = learner.q_function(config, state.learner) if with_critic else None
    return Trained(last, best, state.best.score, q)


def draws_at(task: Task, config: Config, capacity: int, root: Root, step: Counter) -> Draws:
    """Returns the random numbers of a vector step, which depend only on the seed and `step`."""
    key = keys.derive(root, keys.Purpose.TRAIN, step)
    return _draw(task, config, capacity, key, with_resets=not task.env.costly_reset)


def _draw(task: Task, config: Config, capacity: int, key: PRNGKey, with_resets: bool) -> Draws:
    envs, most_updates = config.vector_size, math.ceil(config.updates_per_step)
    needs_noise_key = not isinstance(config.noise, str) or config.parameter_noise is not None
    acting = noise.white_shape(config, task.actions.size), (envs, 2), (envs, 2)  # A key is 2 words.
    learning = [(most_updates, *shape) for shape in sampling.shapes(config, task.actions)]
    words = keys.words(key, *acting, (2 if needs_noise_key else 0,), *learning)
    noise_bits, env_keys, reset_keys, noise_key, *update_bits = words
    return Draws(
        noise=noise.standard_normal(noise_bits),
        noise_key=keys.wrap(noise_key) if needs_noise_key else None,
        env_keys=keys.wrap(env_keys),
        resets=jax.vmap(task.reset)(keys.wrap(reset_keys)) if with_resets else None,
        updates=jax.vmap(functools.partial(sampling.draws, config, capacity))(*update_bits),
    )
