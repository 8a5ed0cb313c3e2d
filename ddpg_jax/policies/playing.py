"""Letting a trained policy play episodes that had no part in any run."""

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax import envs
from ddpg_jax.agent import host_rollout, rollout
from ddpg_jax.agent.host_rollout import playing_at_once
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends import keys
from ddpg_jax.backends.counter import Counter
from ddpg_jax.backends.keys import Purpose
from ddpg_jax.config.fields import whole_number
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.host.pool import Owner, Pool
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import up_to_date
from ddpg_jax.envs.task import Task
from ddpg_jax.envs.varied import varied
from ddpg_jax.errors import InputError
from ddpg_jax.policies import scripted


def evaluate(
    env: Any,
    policy: Policy | Callable[[Any], Any],
    episodes: int = 100,
    seed: Any = 0,
    env_params: Mapping[str, Any] | None = None,
    env_ranges: Mapping[str, Any] | None = None,
) -> jax.Array:
    """The return of each of so many fresh episodes, or NaN for one that broke.

    `policy` is a trained one, or any function from one observation to one action. With the same
    seed, both kinds play the same episodes.
    """
    env, episodes = envs.resolve(env), whole_number("episodes", episodes, 1, 10**6)
    task, root = task_for(env, policy, env_params, env_ranges), keys.root(seed)
    if envs.is_hosted(env):
        width = playing_at_once(task, episodes) if isinstance(policy, Policy) else 1
        with contextlib.closing(_pool(task, root, width)) as pool:
            act = _acting(env, task, policy)
            scores = host_rollout.play(pool, act, episodes, Purpose.REEVALUATE, 0, np.ones(1))
        scores = jax.tree.map(lambda x: x[0], scores)
    elif isinstance(policy, Policy):
        scores = _play(varied(env, task.variation), episodes, task.variation, policy, root)
    else:
        scores = scripted.play(task, _key(root), policy, episodes)
    return jnp.where(scores.broken, jnp.nan, scores.returns)


def episode(
    env: StaticEnv, task: Task, policy: Any, seed: Any
) -> Generator[Callable[[], Any], None, None]:
    """Plays one, and gives for each of its states a function that renders it."""
    act = _acting(env, task, policy)
    if envs.is_hosted(env):
        with contextlib.closing(_pool(task, keys.root(seed), 1, rendering=True)) as pool:
            pool.reset(0, Purpose.REEVALUATE, 0, 0)
            yield (render := functools.partial(pool.render, 0))
            while not (pool.terminated | pool.truncated)[0]:
                pool.step([0], np.asarray(act(pool.obs())))
                yield render
        return
    key, step = _key(keys.root(seed)), jax.jit(task.step)
    now, ends = jax.jit(task.reset)(key), [False]
    while True:
        yield functools.partial(task.env.render, now.state, task.params_of(now))
        if any(ends):
            return
        now, _, *ends = step(jax.random.fold_in(key, now.length), now, act(now.obs))


def task_for(env: StaticEnv, policy: Any, env_params: Any, env_ranges: Any) -> Task:
    """Refuses an environment that the policy does not fit."""
    if not callable(policy):
        raise InputError(
            f"policy must be `result.policy`, `runs.policy(member)` or a function from an "
            f"observation to an action, not {policy!r:.80}."
        )
    task = Task.given(env, Variation(dict(env_params or {}), dict(env_ranges or {})))
    if not isinstance(policy, Policy):
        return task
    policy.check_one_agent()
    for has, needs in [(task.observations, policy.observations), (task.actions, policy.actions)]:
        if not has.covers(needs):
            raise InputError(
                f"The policy was trained with {needs}, but this environment has {has}."
            )
    return task


def _acting(env: StaticEnv, task: Task, policy: Any) -> Callable[[Any], Any]:
    """From flat observations to flat actions that the task can take."""
    if isinstance(policy, Policy):
        return functools.partial(_action, env, task.variation, jax.device_put(policy))
    return scripted.acting(task, policy)


def _key(root: Any) -> jax.Array:
    return keys.derive(root, Purpose.REEVALUATE, Counter.at(0))


def _pool(task: Task, root: Any, size: int, rendering: bool = False) -> Pool:
    return Pool(task, [Owner(np.asarray(root), task.variation)] * size, size, rendering)


def _choice(task: Task, policy: Policy, obs: jax.Array) -> jax.Array:
    """Within this task's bounds, which need not be those that the policy was trained with."""
    obs = task.observations.select(obs, policy.observations)
    return task.bounds.inverse(policy.units.bounds.forward(policy.choose(obs)))


@functools.partial(jax.jit, static_argnums=0)
@up_to_date
def _action(env: StaticEnv, variation: Variation, policy: Policy, obs: jax.Array) -> jax.Array:
    task = Task(env.env, variation)
    return task.executable(_choice(task, policy, obs))


@functools.partial(jax.jit, static_argnums=(0, 1))
@up_to_date
def _play(
    env: StaticEnv, episodes: int, variation: Variation, policy: Policy, root: jax.Array
) -> rollout.Scores:
    task, key = Task(env.env, variation), _key(root)
    return rollout.play(task, key, functools.partial(_choice, task, policy), episodes)
