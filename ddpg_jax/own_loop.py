"""What a loop of the user's own, or a set of logged data, needs of an environment."""

from collections.abc import Mapping
from typing import Any

import jax

from ddpg_jax import agent, envs, keys, learner
from ddpg_jax.agent import TrainState
from ddpg_jax.buffer import Buffer
from ddpg_jax.config import Config
from ddpg_jax.envs.task import Task
from ddpg_jax.evaluation import fresh_returns
from ddpg_jax.fields import whole_number
from ddpg_jax.policy import Policy
from ddpg_jax.replay import Cursor
from ddpg_jax.schedule import Schedule
from ddpg_jax.specs import BoundedArraySpec
from ddpg_jax.transitions import Transition


def specs_of(env: Any, env_params: Mapping[str, Any] | None = None) -> tuple[Any, BoundedArraySpec]:
    """The observation's spec and the action's, as `learner.init` takes them."""
    env = envs.resolve(env)
    task = Task(env.env, agent.checked_params(env, dict(env_params or {})))
    return task.observation_spec, task.action_spec


def evaluate(
    env: Any,
    policy: Policy,
    episodes: int = 100,
    seed: Any = 0,
    env_params: Mapping[str, Any] | None = None,
) -> jax.Array:
    """The return of each of so many fresh episodes, or NaN for one that broke."""
    policy.check_one_agent()
    env, episodes = envs.resolve(env), whole_number("episodes", episodes, 1, 10**6)
    overrides = agent.checked_params(env, dict(env_params or {}))
    return fresh_returns(env, episodes, overrides, policy, keys.root(seed))


def prefill(env: Any, config: Config, seed: Any, log: Transition) -> TrainState:
    """A state for `train` to start from, with `log` already in its replay and statistics."""
    env, steps = envs.resolve(env), log.as_steps(config.num_envs)
    prepared, capacity = (
        agent.prepare(env, config),
        Schedule.capacity_for(config, len(steps.reward)),
    )
    state = agent.init(env, capacity, prepared, keys.root(seed))
    replay = Buffer.around(state.replay).add(steps).replay
    state = state.replace(learner=learner.observe(prepared, state.learner, steps), replay=replay)
    return TrainState(state, 0, Cursor().moved(capacity, capacity))
