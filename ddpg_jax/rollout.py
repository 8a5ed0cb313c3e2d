"""Running environments: collecting transitions for replay, and playing whole episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.bijectors import AffineBijector
from ddpg_jax.envs.task import Episode, Task
from ddpg_jax.replay import Outcome, Transition


def collect(
    task: Task, keys: jax.Array, episodes: Episode, choice: jax.Array, spares: Episode
) -> tuple[Episode, Transition]:
    """Steps each environment, and moves it on to its spare episode if this one is over.

    A transition with a number that is not finite ends its episode, and is zeroed and marked
    rather than skipped, so that every member of a population writes the same rows.
    """
    action = _executable(task.bounds, choice)
    after, reward, terminated, truncated = jax.vmap(task.step)(keys, episodes, action)
    sound = _is_sound(episodes, after, reward)
    outcome = jnp.where(truncated, int(Outcome.TRUNCATED), int(Outcome.RUNNING))
    outcome = jnp.where(terminated, int(Outcome.TERMINATED), outcome)
    outcome = jnp.where(sound, outcome, int(Outcome.DROPPED))
    numbers = episodes.obs, reward, after.obs
    obs, reward, next_obs = _where(sound, numbers, jax.tree.map(jnp.zeros_like, numbers))
    episodes = _where(outcome == int(Outcome.RUNNING), after, spares)
    return episodes, Transition(obs, action, reward, outcome, next_obs)


class Scores(NamedTuple):
    """For each episode, its return and whether a number that was not finite cut it short."""

    returns: jax.Array
    broken: jax.Array

    def mean(self) -> jax.Array:
        """Of whole episodes, since a short one would flatter a task of costs; else of all."""
        return jnp.mean(self.returns, where=~self.broken | self.broken.all())


class _Play(struct.PyTreeNode):
    step: jax.Array
    episodes: Episode
    running: jax.Array
    scores: Scores


def play(task: Task, key: jax.Array, act: Callable[[jax.Array], jax.Array], count: int) -> Scores:
    """Plays `count` fresh episodes, each to its own end, so that short ones are not favoured."""

    def step(now: _Play) -> _Play:
        keys = jax.random.split(jax.random.fold_in(step_key, now.step), count)
        action = _executable(task.bounds, act(now.episodes.obs))
        after, reward, terminated, truncated = jax.vmap(task.step)(keys, now.episodes, action)
        sound = _is_sound(now.episodes, after, reward)
        scores = Scores(
            now.scores.returns + jnp.where(now.running & sound, reward, 0),
            now.scores.broken | (now.running & ~sound),
        )
        return _Play(now.step + 1, after, now.running & sound & ~(terminated | truncated), scores)

    reset_key, step_key = jax.random.split(key)
    episodes = jax.vmap(task.reset)(jax.random.split(reset_key, count))
    scores = Scores(jnp.zeros(count, jnp.float32), jnp.zeros(count, bool))
    start = _Play(jnp.int32(0), episodes, jnp.ones(count, bool), scores)
    return jax.lax.while_loop(lambda now: now.running.any(), step, start).scores


def _executable(bounds: AffineBijector, choice: jax.Array) -> jax.Array:
    """An action within bounds, even from an actor that has diverged."""
    return bounds.forward(jnp.clip(jnp.where(jnp.isnan(choice), 0, choice), -1, 1))


def _is_sound(before: Episode, after: Episode, reward: jax.Array) -> jax.Array:
    return (jnp.isfinite(before.obs) & jnp.isfinite(after.obs)).all(1) & jnp.isfinite(reward)


def _where(condition: jax.Array, this: Any, that: Any) -> Any:
    """Chooses between two pytrees, for each environment."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(condition, x, y), this, that)
