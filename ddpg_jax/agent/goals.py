"""Where hindsight replay gets its rewards: from `Config.goal_reward`, or from the environment."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ddpg_jax.algorithm.hindsight import Goals, goal_part
from ddpg_jax.backends.fingerprints import Fingerprint
from ddpg_jax.backends.programs import as_libraries_expect, is_traced
from ddpg_jax.config.config import Config
from ddpg_jax.envs.host import goals as host_goals
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing


def of(task: Task, config: Config) -> Goals | None:
    """Returns the goals of a run with hindsight replay.

    Given concrete parameters it fetches and checks `compute_reward`, which opens a simulator. So
    that is done before a run's own are open.
    """
    if config.hindsight is None or config.goal_reward or not isinstance(task.env, HostEnvironment):
        return of_config(config, task.observations, task.frames)
    part, params = goal_part(task.frames), task.variation.midpoint()
    if not is_traced(params):
        host_goals.reward_function(task.env, part, params)
    reward = functools.partial(host_goals.computed_rewards, task.env, part, params)
    return Goals(task.observations, task.frames, reward)


def of_config(config: Config, observations: Packing, frames: Packing) -> Goals | None:
    """Like `of`, where there is no environment to ask."""
    if config.hindsight is None:
        return None
    goal_part(frames)
    if (goal_reward := config.goal_reward) is None:
        raise InputError("hindsight needs goal_reward, a JAX function of (achieved, desired).")

    @as_libraries_expect()
    def reward(achieved: Array, desired: Array) -> Float[Array, ""]:
        try:
            value = jnp.asarray(goal_reward(achieved, desired))
        except jax.errors.JAXTypeError as error:
            raise InputError(
                "goal_reward is compiled, so it must use jax.numpy in place of NumPy and `float`, "
                "and jnp.where in place of `if`."
            ) from error
        if value.size != 1:
            raise InputError(f"goal_reward must give one number for one goal, got {value.shape}.")
        return value.astype(jnp.float32).reshape(())

    return Goals(observations, frames, jax.vmap(reward))


def keyed(env: StaticEnv, config: Config) -> StaticEnv:
    """Checks the goals, and keeps a program that calls one environment's reward from another."""
    if config.hindsight is None:
        return env
    of(Task.of(env, config), config)
    if config.goal_reward:
        return env
    return env.with_fingerprint(Fingerprint(b"compute_reward", id(env.env), objects=(env.env,)))
