"""One agent's whole life in pure functions: `init`, then `advance` any number of times."""

import fractions
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax import learner
from ddpg_jax.algorithm import noise, sampling
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.configuration.config import Config
from ddpg_jax.configuration.fields import LARGEST_DENOMINATOR
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.identity import up_to_date
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Episode, Task
from ddpg_jax.experience.replay import Cursor, Replay
from ddpg_jax.experience.transitions import Outcome, Transition
from ddpg_jax.one_agent import rollout
from ddpg_jax.one_agent.schedule import Span
from ddpg_jax.one_agent.stock import Stock
from ddpg_jax.support import keys, loops
from ddpg_jax.support.counter import Counter
from ddpg_jax.support.programs import computed_once

# Random numbers are drawn for a block of steps at once: about this many, so that they stay cached.
_BLOCK_NUMBERS = 2**14
_LONGEST_BLOCK = 64


class AgentState(struct.PyTreeNode):
    learner: LearnerState
    replay: Replay
    episodes: Episode
    noise: Any
    dropped: Counter
    stock: Stock | None


class TrainState(struct.PyTreeNode):
    """All that a run needs to go on. Its position is static, so `vmap` cannot batch it."""

    agent: AgentState
    steps: int = struct.field(pytree_node=False)
    cursor: Cursor = struct.field(pytree_node=False)


class Moment(NamedTuple):
    """Where a run stands as a vector step begins."""

    step: Counter
    cursor: Cursor
    warming_up: Any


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
    hidden = {} if config.own_parts() else unscheduled  # The user's code may read them.
    return config.replace(**checked._asdict(), **hidden).as_arrays()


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
        stock=Stock.empty(draws.spares) if task.env.costly_reset else None,
    )


@up_to_date
def advance(
    env: StaticEnv, config: Config, root: jax.Array, state: AgentState, span: Span
) -> AgentState:
    """Trains through `span`. Its bounds are traced, and cutting it in two changes nothing."""
    task, capacity = Task.of(env, config), state.replay.capacity

    def draw(index: jax.Array) -> Draws:
        return draws_at(task, config, capacity, root, span.start.plus(index))

    numbers = sum(leaf.size for leaf in jax.tree.leaves((state.episodes, state.noise)))
    per_update = sum(map(math.prod, sampling.shapes(config, task.actions)))
    numbers += math.ceil(config.updates_per_step) * per_update
    block_size = min(max(_BLOCK_NUMBERS // numbers, 1), _LONGEST_BLOCK)

    def run_block(block: jax.Array, carry: Any) -> Any:
        first = block * block_size
        draws = jax.vmap(draw)(first + jnp.arange(block_size, dtype=jnp.int32))

        def run_step(index: jax.Array, carry: Any) -> Any:
            step, warming_up = span.start.plus(first + index), first + index < span.warmup
            now = Moment(step, carry[1], warming_up)
            return _step(task, config, root, carry[0], now, _entry(index, draws))

        steps, state = jnp.minimum(block_size, span.length - first), carry[0]
        in_place = (
            state.learner.actor,
            state.learner.critic,
            state.learner.temperature,
            state.replay,
            state.stock,
        )
        return loops.packed_loop(steps, run_step, carry, leave_alone=in_place)

    # The bounds may follow a parameter that has changed since the last leg.
    units = state.learner.units.replace(bounds=task.bounds)
    state = state.replace(learner=state.learner.replace(units=units))
    blocks = -(-span.length // block_size)
    return jax.lax.fori_loop(0, blocks, run_block, (state, span.cursor))[0]


def updates_between(config: Config, start: int, stop: int) -> int:
    """In these vector steps, if none of them is warm-up."""
    return math.floor(stop * _ratio(config)) - math.floor(start * _ratio(config))


def draws_at(task: Task, config: Config, capacity: int, root: jax.Array, step: Counter) -> Draws:
    key = keys.derive(root, keys.Purpose.TRAIN, step)
    return _draw(task, config, capacity, key, with_spares=not task.env.costly_reset)


@jax.named_scope("acting")
def act(
    task: Task, config: Config, state: AgentState, now: Moment, draws: Draws
) -> tuple[Any, jax.Array]:
    """The first half of a vector step: the noise's next state, and the flat actions to take."""
    config = config.at(now.step.as_float() * config.num_envs)
    noise_state, wander = noise.advance(config, state.noise, draws.noise, draws.noise_key)
    choice = learner.choose(config, state.learner, state.episodes.obs, wander, noise.scale(config))
    choice = jnp.where(now.warming_up, noise.warm_up(config, wander, draws.noise), choice)
    return noise_state, task.executable(choice)


def learn(
    config: Config, state: AgentState, now: Moment, draws: Draws, seen: Transition
) -> tuple[AgentState, Cursor]:
    """The second half: store what the actions led to, then update."""
    config = config.at(steps := now.step.as_float() * config.num_envs)
    replay = state.replay.add(now.cursor, seen)
    cursor = now.cursor.moved(config.num_envs, replay.capacity)
    first, count = _updates_at(config, now.step)

    def update(index: jax.Array, carry: tuple[LearnerState, Any]) -> tuple[LearnerState, Any]:
        current = replay.replace(priorities=carry[1])
        batch = sampling.sample(config, current, cursor, _entry(index, draws.updates), carry[0])
        learned, info = learner.update(config, carry[0], batch._replace(steps=steps), first + index)
        return learned, sampling.reprioritized(config, current, batch, info).priorities

    carry = learner.observe(config, state.learner, seen), replay.priorities
    learned, priorities = jax.lax.fori_loop(0, jnp.where(now.warming_up, 0, count), update, carry)
    dropped = state.dropped.plus((seen.outcome == int(Outcome.DROPPED)).sum())
    replay = replay.replace(priorities=priorities)
    return state.replace(learner=learned, replay=replay, dropped=dropped), cursor


def _step(
    task: Task, config: Config, root: jax.Array, state: AgentState, now: Moment, draws: Draws
) -> tuple[AgentState, Cursor]:
    noise_state, action = act(task, config, state, now, draws)
    episodes, seen = rollout.collect(task, draws.env_keys, state.episodes, computed_once(action))
    seen = computed_once(seen)
    is_over, stock = seen.outcome != int(Outcome.RUNNING), state.stock
    if stock is None:
        episodes = rollout.where(is_over, draws.spares, episodes)
    else:
        episodes, stock = stock.restart(task, root, is_over, episodes)
    state = state.replace(episodes=episodes, noise=noise_state, stock=stock)
    return learn(config, state, now, draws, seen)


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
