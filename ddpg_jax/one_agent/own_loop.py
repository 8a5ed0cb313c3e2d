"""What a loop of the user's own, or a set of logged data, needs of an environment."""

from collections.abc import Mapping
from typing import Any

from ddpg_jax import envs, learner
from ddpg_jax.configuration.config import Config
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.experience.replay import Cursor
from ddpg_jax.experience.transitions import Transition
from ddpg_jax.one_agent import agent, custom_parts
from ddpg_jax.one_agent.agent import TrainState
from ddpg_jax.one_agent.buffer import Buffer
from ddpg_jax.one_agent.schedule import Schedule
from ddpg_jax.spaces.specs import BoundedArraySpec
from ddpg_jax.support import keys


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
    state = state.replace(learner=learner.observe(prepared, state.learner, steps), replay=replay)
    return TrainState(state, 0, Cursor().moved(capacity, capacity))
