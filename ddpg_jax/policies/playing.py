"""Playing fresh episodes, which no run has seen, with a trained policy or a scripted one."""

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ddpg_jax.agent import host_rollout, rollout
from ddpg_jax.agent.scores import Scores, Tally
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends import keys
from ddpg_jax.backends.counter import Counter
from ddpg_jax.backends.types import AnyArray, PRNGKey, PyTree
from ddpg_jax.config.fields import whole_number
from ddpg_jax.envs import EnvLike, StaticEnv, is_hosted, resolve
from ddpg_jax.envs.host.pool import Owner, Pool
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.protocol import EnvParams, Observation
from ddpg_jax.envs.static_env import retrace_if_changed
from ddpg_jax.envs.task import Episode, Task, with_variation
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Part

# A user's function from one observation, as the environment gives it, to one action. It is called
# from Python on one episode after another, so it may use `if`, NumPy and state of its own.
type Script = Callable[[Observation], Any]


def evaluate(
    env: EnvLike,
    policy: Policy | Script,
    episodes: int = 100,
    seed: int | PRNGKey = 0,
    env_params: Mapping[str, Any] | None = None,
    env_ranges: Mapping[str, Any] | None = None,
) -> Float[Array, " episodes"]:
    """Plays fresh episodes with a policy, and returns their undiscounted returns.

    Args:
        env: The environment, in any form that `train` takes.
        policy: A trained policy, or any function from one observation to one action. With the same
            seed, both kinds play the same episodes.
        episodes: The number of episodes.
        seed: An integer or a PRNG key.
        env_params: Values for the environment's parameters, as in `Config`.
        env_ranges: Ranges from which to sample parameters for each episode, as in `Config`.

    Returns:
        The return of each episode, or NaN for one that invalid rewards or observations cut short.
    """
    env, episodes = resolve(env), whole_number("episodes", episodes, 1, 10**6)
    task, root = task_for(env, policy, env_params, env_ranges), keys.root(seed)
    if is_hosted(env):
        width = host_rollout.playing_at_once(task, episodes) if isinstance(policy, Policy) else 1
        with contextlib.closing(_pool(task, root, width)) as pool:
            act = _acting(env, task, policy)
            scores = host_rollout.play(pool, act, episodes, keys.Purpose.REEVALUATE, 0, np.ones(1))
        scores = jax.tree.map(lambda x: x[0], scores)
    elif isinstance(policy, Policy):
        scores = _play(with_variation(env, task.variation), episodes, task.variation, policy, root)
    else:
        scores = _play_script(task, _key(root), policy, episodes)
    return jnp.where(scores.broken, jnp.nan, scores.returns)


def render_episode(
    env: StaticEnv, task: Task, policy: Policy | Script, seed: int | PRNGKey
) -> Generator[Callable[[], object], None, None]:
    """Plays one episode, and yields for each of its states a function that renders it."""
    act = _acting(env, task, policy)
    if is_hosted(env):
        with contextlib.closing(_pool(task, keys.root(seed), 1, rendering=True)) as pool:
            pool.reset(0, keys.Purpose.REEVALUATE, 0, 0)
            yield (render := functools.partial(pool.render, 0))
            while not (pool.terminated | pool.truncated)[0]:
                pool.step([0], np.asarray(act(pool.obs())))
                yield render
        return
    key, step = _key(keys.root(seed)), jax.jit(task.step)
    episode, ends = jax.jit(task.reset)(key), [False]
    while True:
        yield functools.partial(task.env.render, episode.state, task.params_of(episode))
        if any(ends):
            return
        episode, _, *ends, _ = step(
            jax.random.fold_in(key, episode.length), episode, act(episode.obs)
        )


def task_for(env: StaticEnv, policy: object, env_params: EnvParams, env_ranges: EnvParams) -> Task:
    """Builds the task to evaluate on, and refuses an environment that the policy does not fit."""
    if not callable(policy):
        raise InputError(
            f"policy must be `result.policy`, `runs.policy(member)` or a function from an "
            f"observation to an action, not {policy!r:.80}."
        )
    task = Task.from_input(env, Variation(dict(env_params or {}), dict(env_ranges or {})))
    if not isinstance(policy, Policy):
        return task
    policy.check_one_agent()
    task = Task(env.env, task.variation, policy.framing)
    pairs = (task.observations, policy.observations), (task.actions, policy.actions)
    for actual, trained in pairs:
        if not actual.covers(trained):
            raise InputError(
                f"The policy was trained with {trained}, but this environment has {actual}."
            )
    return task


def _acting(env: StaticEnv, task: Task, policy: Policy | Script) -> Callable[[AnyArray], AnyArray]:
    """Returns a function from flat observations to flat actions that the task can take."""
    if isinstance(policy, Policy):
        return functools.partial(_env_action, env, task.variation, jax.device_put(policy))
    return _script_acting(task, policy)


def _key(root: keys.KeyData) -> PRNGKey:
    return keys.derive(root, keys.Purpose.REEVALUATE, Counter.at(0))


def _pool(task: Task, root: keys.KeyData, size: int, rendering: bool = False) -> Pool:
    return Pool(task, [Owner(np.asarray(root), task.variation)] * size, size, rendering)


def _unit_action(task: Task, policy: Policy, obs: Float[Array, "*batch obs"]) -> jax.Array:
    """Returns the policy's action, rescaled so that [-1, 1] spans this task's bounds.

    Those need not be the bounds that the policy was trained with.
    """
    obs = task.observations.select(obs, policy.observations)
    return task.bounds.inverse(policy.units.bounds.forward(policy.choose(obs)))


@functools.partial(jax.jit, static_argnums=0)
@retrace_if_changed
def _env_action(env: StaticEnv, variation: Variation, policy: Policy, obs: jax.Array) -> jax.Array:
    task = Task(env.env, variation, policy.framing)
    return task.to_env_action(_unit_action(task, policy, obs))


@functools.partial(jax.jit, static_argnums=(0, 1))
@retrace_if_changed
def _play(
    env: StaticEnv, episodes: int, variation: Variation, policy: Policy, root: keys.KeyData
) -> Scores:
    task, key = Task(env.env, variation, policy.framing), _key(root)
    return rollout.play(task, key, functools.partial(_unit_action, task, policy), episodes)


def _script_acting(task: Task, script: Script) -> Callable[[AnyArray], np.ndarray]:
    """Wraps a script as a function from a flat observation to a flat action within the bounds.

    The observation may have leading axes of length one, which the action then has too.
    """
    structure, (part,) = jax.tree.structure(task.observation_spec), task.actions.parts
    low, high = np.asarray(task.bounds.low), np.asarray(task.bounds.high)

    def act(obs: Float[AnyArray, "*ones obs"]) -> Float[np.ndarray, "*ones action"]:
        with np.errstate(invalid="ignore"):  # An invalid step may have NaN for an integer.
            arrays = [x[()] for x in task.observations.split(np.ravel(obs))]
        action = np.asarray(result := script(jax.tree.unflatten(structure, arrays)))
        if action.dtype.kind in "biuf" and action.size == np.prod(part.shape):
            flat = _flat(part, action)
            if not np.isfinite(obs).all():  # Then the step is at fault, and not the script.
                flat = np.where(np.isnan(flat), low / 2 + high / 2, flat)
            if not np.isnan(flat).any():
                return np.float32(flat.clip(low, high)).reshape(*obs.shape[:-1], -1)
        raise InputError(f"The policy gave {result!r:.200}, but the action is {task.action_spec}.")

    return act


def _flat(part: Part, action: np.ndarray) -> Float[np.ndarray, " action"]:
    """Flattens an action, with NaN for a discrete value that is not one of the choices."""
    values = action.reshape(part.shape).astype(np.float64)
    return part.flat(np.where(values % 1 == 0, values, np.nan) if part.choices else values, ())


def _play_script(task: Task, key: PRNGKey, script: Script, count: int) -> Scores:
    """Plays the same `count` episodes that `rollout.play` would for this key."""
    (reset_key, step_key), act = jax.random.split(key), _script_acting(task, script)

    @jax.jit
    def reset(index: int) -> Episode:
        return task.reset(jax.random.split(reset_key, count)[index])

    @jax.jit
    def step(index: int, episode: Episode, action: Float[Array, " action"]) -> PyTree:
        step_keys = jax.random.split(jax.random.fold_in(step_key, episode.length), count)
        return task.step(step_keys[index], episode, action)

    def play_one(index: int) -> Scores:
        episode = reset(index)
        tally = Tally.start(obs := np.asarray(episode.obs)[None])
        while tally.running[0]:
            episode, *outcome, _ = step(index, episode, act(obs[0]))
            obs, reward, *ends = (np.asarray(x)[None] for x in (episode.obs, *outcome))
            tally = tally.after(obs, reward, ends[0], ends[1], 1.0, {})
        return tally.scores

    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *map(play_one, range(count)))
