"""Running JAX environments: collecting transitions, restarting episodes and playing whole ones."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from ddpg_jax.agent.scores import Scores, Tally
from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.backends.types import PRNGKey, PyTree, Scalar
from ddpg_jax.buffers.transitions import Action, Obs, Transition
from ddpg_jax.envs.task import Episode, Task

# With fewer cached resets, some member of a large population would run out on nearly every step.
_MIN_CACHED = 8


@jax.named_scope("environment")
def collect(
    task: Task, keys: PRNGKey, episodes: Episode, action: Float[Array, "envs action"]
) -> tuple[Episode, Transition]:
    """Steps each environment with its own key. The caller restarts the episodes that end."""
    after, reward, terminated, truncated, _ = jax.vmap(task.step)(keys, episodes, action)
    return after, Transition.of(episodes.obs, action, reward, after.obs, terminated, truncated)


class ResetCache(struct.PyTreeNode):
    """New episodes computed ahead in a batch, where a reset is too costly for each step.

    An agent's n-th restart gets the reset of a key made from n. So each start is fresh, and it does
    not matter when the cache is refilled: members under one `vmap` all refill whenever one must.

    Attributes:
        episodes: The cached episodes.
        left: How many of them, counted from the end, are still unused.
        restarts: How many episodes have been handed out in all.
    """

    episodes: Episode
    left: Int[Array, ""]
    restarts: Counter

    @classmethod
    def empty(cls, like: Episode) -> Self:
        """Makes room for a multiple of `like`, so episodes that end together waste no reset."""
        copies = -(-_MIN_CACHED // len(like.obs))
        placeholder = jax.tree.map(lambda x: jnp.concatenate([x] * copies), like)
        return cls(placeholder, jnp.int32(0), Counter.at(0))

    def emptied(self) -> Self:
        """Discards the cached episodes, for when the environment's parameters may have changed."""
        return self.replace(left=jnp.zeros_like(self.left))

    @jax.named_scope("environment")
    def restart(
        self, task: Task, root: UInt32[Array, " 2"], done: Bool[Array, " envs"], episodes: Episode
    ) -> tuple[Episode, Self]:
        """Replaces the episodes that are `done`, and returns the episodes and the cache.

        Most steps end no episode, and pay only for the check. It uses `lax.cond`, as XLA would move
        the resets out of `only_if` and compute them every time.
        """
        size = len(self.episodes.obs)

        def replace_done(cache: Self, episodes: Episode) -> tuple[Episode, Self]:
            def reset(index: Int[Array, ""]) -> Episode:
                number = cache.restarts.plus(index + 1)
                return task.reset(keys.derive(root, keys.Purpose.INIT, number))

            def refill() -> ResetCache:
                fresh = jax.vmap(reset)(jnp.arange(size))
                return cache.replace(episodes=fresh, left=jnp.int32(size))

            needed = done.sum(dtype=jnp.int32)
            full = jax.lax.cond(loops.for_any_member(needed > cache.left), refill, lambda: cache)
            index = size - full.left + jnp.cumsum(done, dtype=jnp.int32) - 1
            fresh = jax.tree.map(lambda x: x.at[index].get(mode="clip"), full.episodes)
            rest = full.replace(left=full.left - needed, restarts=cache.restarts.plus(needed))
            return where(done, fresh, episodes), rest

        is_any_done = loops.for_any_member(done.any())
        return jax.lax.cond(is_any_done, replace_done, lambda cache, x: (x, cache), self, episodes)


def play(
    task: Task, key: PRNGKey, act: Callable[[Obs], Action], count: int, gamma: Scalar = 1.0
) -> Scores:
    """Plays `count` fresh episodes, each to its own end, so that short ones are not favoured.

    `act` maps a batch of flat observations to actions in [-1, 1].
    """

    def step(carry: tuple[Array, Episode, Tally]) -> tuple[Array, Episode, Tally]:
        index, episodes, tally = carry
        keys = jax.random.split(jax.random.fold_in(step_key, index), count)
        action = task.to_env_action(act(episodes.obs))
        after, reward, terminated, truncated, info = jax.vmap(task.step)(keys, episodes, action)
        return index + 1, after, tally.after(after.obs, reward, terminated, truncated, gamma, info)

    reset_key, step_key = jax.random.split(key)
    episodes = jax.vmap(task.reset)(jax.random.split(reset_key, count))
    first = jax.tree.map(lambda x: x[0], episodes)
    names = jax.eval_shape(task.step, key, first, task.bounds.low).info
    start = jnp.int32(0), episodes, Tally.start(episodes.obs, names)
    return jax.lax.while_loop(lambda carry: carry[2].running.any(), step, start)[2].scores


def where(condition: Bool[Array, " envs"], if_true: PyTree, if_false: PyTree) -> PyTree:
    """`jnp.where` over two pytrees, along the first axis of each leaf."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(condition, x, y), if_true, if_false)
