"""Running environments: collecting transitions for replay, and playing whole episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.bijectors import AffineBijector
from ddpg_jax.envs.task import Episode, Task
from ddpg_jax.transitions import Outcome, Transition, is_sound


def collect(
    task: Task, keys: jax.Array, episodes: Episode, choice: jax.Array, spares: Episode
) -> tuple[Episode, Transition]:
    """Steps each environment. One whose episode is over or unsound moves on to its spare."""
    action = _executable(task.bounds, choice)
    after, reward, terminated, truncated = jax.vmap(task.step)(keys, episodes, action)
    seen = Transition.of(episodes.obs, action, reward, after.obs, terminated, truncated)
    return _where(seen.outcome == int(Outcome.RUNNING), after, spares), seen


class Scores(NamedTuple):
    """What happened in each episode.

    `discounted + tail * V(last_obs)` estimates `V(first_obs)`: `tail` is 0 after termination.
    """

    returns: jax.Array
    broken: jax.Array
    discounted: jax.Array
    tail: jax.Array
    first_obs: jax.Array
    last_obs: jax.Array

    def mean(self, values: jax.Array) -> jax.Array:
        """Of whole episodes, since a short one would flatter a task of costs. NaN without any."""
        return jnp.mean(values, where=~self.broken)


class _Play(struct.PyTreeNode):
    step: jax.Array
    episodes: Episode
    running: jax.Array
    faulty: jax.Array
    scores: Scores


def play(
    task: Task, key: jax.Array, act: Callable[[jax.Array], jax.Array], count: int, gamma: Any = 1.0
) -> Scores:
    """Plays `count` fresh episodes, each to its own end, so that short ones are not favoured.

    One unsound step only loses its reward. An episode that does not recover from it is broken.
    """

    def record(now: _Play, after: Episode, reward: Any, terminated: Any, truncated: Any) -> _Play:
        faulty, ended = ~(is_sound(after.obs).all(1) & is_sound(reward)), terminated | truncated
        breaks = now.running & faulty & (now.faulty | ended)
        reward, so_far = jnp.where(now.running & ~faulty, reward, 0), now.scores
        scores = so_far._replace(
            returns=so_far.returns + reward,
            broken=so_far.broken | breaks,
            discounted=so_far.discounted + so_far.tail * reward,
            tail=so_far.tail * jnp.where(now.running, jnp.where(terminated, 0, gamma), 1),
            last_obs=_where(now.running, after.obs, so_far.last_obs),
        )
        return _Play(now.step + 1, after, now.running & ~ended & ~breaks, faulty, scores)

    def step(now: _Play) -> _Play:
        keys = jax.random.split(jax.random.fold_in(step_key, now.step), count)
        action = _executable(task.bounds, act(now.episodes.obs))
        return record(now, *jax.vmap(task.step)(keys, now.episodes, action))

    reset_key, step_key = jax.random.split(key)
    episodes = jax.vmap(task.reset)(jax.random.split(reset_key, count))
    no, zeros = jnp.zeros(count, bool), jnp.zeros(count, jnp.float32)
    scores = Scores(zeros, no, zeros, zeros + 1, episodes.obs, episodes.obs)
    start = _Play(jnp.int32(0), episodes, ~no, no, scores)
    return jax.lax.while_loop(lambda now: now.running.any(), step, start).scores


def _executable(bounds: AffineBijector, choice: jax.Array) -> jax.Array:
    """An action within bounds, even from an actor that has diverged."""
    return bounds.forward(jnp.clip(jnp.where(jnp.isnan(choice), 0, choice), -1, 1))


def _where(condition: jax.Array, this: Any, that: Any) -> Any:
    """Chooses between two pytrees, for each environment."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(condition, x, y), this, that)
