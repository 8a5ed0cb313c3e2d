"""Running environments: collecting transitions for replay, and playing whole episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ddpg_jax.buffers.transitions import Transition, is_sound
from ddpg_jax.envs.task import Episode, Task


@jax.named_scope("environment")
def collect(
    task: Task, keys: jax.Array, episodes: Episode, action: jax.Array
) -> tuple[Episode, Transition]:
    """Steps each environment, and restarts none."""
    after, reward, terminated, truncated = jax.vmap(task.step)(keys, episodes, action)
    return after, Transition.of(episodes.obs, action, reward, after.obs, terminated, truncated)


class Scores(NamedTuple):
    """What happened in each episode.

    `discounted + tail * V(last_obs)` estimates `V(first_obs)`: `tail` is 0 after termination.
    """

    returns: Any
    broken: Any
    discounted: Any
    tail: Any
    first_obs: Any
    last_obs: Any

    def mean_return(self) -> jax.Array:
        """NaN if any episode broke. Those may be the hard ones, so the rest say nothing of them."""
        return jnp.where(self.broken.any(), jnp.nan, self.returns.mean())

    def mean(self, values: jax.Array) -> jax.Array:
        """Of the episodes that did not break, for diagnostics. NaN without any."""
        return jnp.mean(values, where=~self.broken)


class Tally(NamedTuple):
    """The scores of episodes under way, in JAX's arrays or NumPy's.

    An episode is broken once its return cannot be known: by an invalid reward, or by an invalid
    observation from which it does not recover at the next step.
    """

    running: Any
    faulty: Any
    scores: Scores

    @classmethod
    def start(cls, obs: Any) -> "Tally":
        xp = obs.__array_namespace__()
        no, zeros = xp.zeros(len(obs), bool), xp.zeros(len(obs), xp.float32)
        return cls(~no, no, Scores(zeros, no, zeros, zeros + 1, obs, obs))

    def after(self, obs: Any, reward: Any, terminated: Any, truncated: Any, gamma: Any) -> "Tally":
        xp, running, so_far = obs.__array_namespace__(), self.running, self.scores
        faulty, ended = ~is_sound(obs).all(1), terminated | truncated
        breaks = running & (~is_sound(reward) | (faulty & (self.faulty | ended)))
        reward = xp.where(running & ~breaks, reward, 0)
        scores = so_far._replace(
            returns=so_far.returns + reward,
            broken=so_far.broken | breaks,
            discounted=so_far.discounted + so_far.tail * reward,
            tail=so_far.tail * xp.where(running, xp.where(terminated, 0, gamma), 1),
            last_obs=xp.where(running[:, None], obs, so_far.last_obs),
        )
        return Tally(running & ~ended & ~breaks, faulty, scores)


def play(
    task: Task, key: jax.Array, act: Callable[[jax.Array], jax.Array], count: int, gamma: Any = 1.0
) -> Scores:
    """Plays `count` fresh episodes, each to its own end, so that short ones are not favoured."""

    def step(carry: tuple[jax.Array, Episode, Tally]) -> tuple[jax.Array, Episode, Tally]:
        index, episodes, tally = carry
        keys = jax.random.split(jax.random.fold_in(step_key, index), count)
        after, *outcome = jax.vmap(task.step)(keys, episodes, task.executable(act(episodes.obs)))
        reward, terminated, truncated = outcome
        return index + 1, after, tally.after(after.obs, reward, terminated, truncated, gamma)

    reset_key, step_key = jax.random.split(key)
    episodes = jax.vmap(task.reset)(jax.random.split(reset_key, count))
    start = jnp.int32(0), episodes, Tally.start(episodes.obs)
    return jax.lax.while_loop(lambda carry: carry[2].running.any(), step, start)[2].scores


def where(condition: jax.Array, this: Any, that: Any) -> Any:
    """Chooses between two pytrees, for each environment."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(condition, x, y), this, that)
