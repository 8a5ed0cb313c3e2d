"""Helpers for a custom training loop, and for starting a run from logged data."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from ddpg_jax import envs
from ddpg_jax.agent import agent, custom_parts
from ddpg_jax.agent.agent import TrainState
from ddpg_jax.agent.buffer import Buffer
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm import learner
from ddpg_jax.backends import keys, programs
from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.buffers.replay import Cursor
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.specs import BoundedArraySpec


def specs_of(
    env: object, env_params: Mapping[str, object] | None = None
) -> tuple[PyTree, BoundedArraySpec]:
    """Returns an environment's observation spec and action spec, as `learner.init` takes them."""
    task = Task.from_input(envs.resolve(env), Variation(dict(env_params or {}), {}))
    return task.observation_spec, task.action_spec


def prefill(env: object, config: Config, seed: int | PRNGKey, log: Transition) -> TrainState:
    """Returns a state for `train`, with logged transitions in its replay buffer and statistics.

    Args:
        env: The environment, in any form that `train` takes.
        config: The configuration that the run will have.
        seed: The seed of the new agent.
        log: Transitions with one leading axis, whose actions are within the environment's bounds.
    """
    env, steps = envs.resolve(env), log.as_steps(config.num_envs)
    prepared = agent.prepare(env, config)
    capacity = Schedule.capacity_for(config, len(steps.reward))
    state = agent.init(custom_parts.keyed(env, prepared), capacity, prepared, keys.root(seed))
    buffer = Buffer(state.replay, Cursor(jnp.int32(0), jnp.int32(0)), state.learner.actions)
    replay = buffer.add(steps).replay
    _check_actions(log, Task.of(env, prepared).bounds)
    state = state.replace(learner=learner.observe(prepared, state.learner, steps), replay=replay)
    return TrainState(state, 0, Cursor().advance(capacity, capacity))


def _check_actions(log: Transition, bounds: AffineBijector) -> None:
    if programs.is_traced(log, bounds):
        return
    action, low, high = (np.asarray(x) for x in (log.action, bounds.low, bounds.high))
    rounding = 1e-5 * np.maximum(abs(low), abs(high))
    is_outside = (action < low - rounding) | (action > high + rounding)
    is_outside[np.asarray(log.outcome) == Outcome.DROPPED] = False
    if is_outside.any():
        row, column = np.argwhere(is_outside)[0]
        raise InputError(
            f"Row {row} of the log has the action {action[row, column]:g}, outside the bounds "
            f"[{low[column]:g}, {high[column]:g}]. Clip the actions if the environment did, or "
            f"leave such rows out."
        )
