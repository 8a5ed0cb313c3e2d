"""What a loop of the user's own, or a set of logged data, needs of an environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ddpg_jax import envs
from ddpg_jax.agent import agent, custom_parts
from ddpg_jax.agent.agent import TrainState
from ddpg_jax.agent.buffer import Buffer
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm import learner
from ddpg_jax.backends import keys, programs
from ddpg_jax.buffers.replay import Cursor
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.specs import BoundedArraySpec


def specs_of(env: Any, env_params: Mapping[str, Any] | None = None) -> tuple[Any, BoundedArraySpec]:
    """The observation's spec and the action's, as `learner.init` takes them."""
    task = Task.given(envs.resolve(env), Variation(dict(env_params or {}), {}))
    return task.observation_spec, task.action_spec


def prefill(env: Any, config: Config, seed: Any, log: Transition) -> TrainState:
    """A state for `train` to start from, with `log` already in its replay and statistics."""
    env, steps = envs.resolve(env), log.as_steps(config.num_envs)
    prepared = agent.prepare(env, config)
    capacity = Schedule.capacity_for(config, len(steps.reward))
    state = agent.init(custom_parts.keyed(env, prepared), capacity, prepared, keys.root(seed))
    replay = Buffer.around(state.replay, state.learner.actions).add(steps).replay
    _check_actions(log, Task.of(env, prepared).bounds)
    state = state.replace(learner=learner.observe(prepared, state.learner, steps), replay=replay)
    return TrainState(state, 0, Cursor().moved(capacity, capacity))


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
