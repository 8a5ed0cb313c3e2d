"""Start states made ahead in batches, for environments whose reset is too costly for every step.

An agent's n-th restart gets the reset of a key made from n. So each start is fresh, and when the
stock is refilled changes nothing: members under one `vmap` all refill whenever one must.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.agent import rollout
from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.envs.task import Episode, Task

# With fewer, some member of a large population would run out on nearly every step.
_FEWEST = 8


class ResetCache(struct.PyTreeNode):
    """The last `left` of `episodes` are unused, and `restarts` counts all that have been taken."""

    episodes: Episode
    left: jax.Array
    restarts: Counter

    @classmethod
    def empty(cls, like: Episode) -> Self:
        """Whole rounds of `like`, so that episodes that end together waste no reset."""
        rounds = -(-_FEWEST // len(like.obs))
        blank = jax.tree.map(lambda x: jnp.concatenate([x] * rounds), like)
        return cls(blank, jnp.int32(0), Counter.at(0))

    def emptied(self) -> Self:
        """For when the environment's parameters may have changed."""
        return self.replace(left=jnp.zeros_like(self.left))

    @jax.named_scope("environment")
    def restart(
        self, task: Task, root: jax.Array, is_over: jax.Array, episodes: Episode
    ) -> tuple[Episode, Self]:
        """Most steps end no episode, and pay only for asking.

        These are branches, as XLA would move the resets out of `only_if` and make them every time.
        """
        restarted = functools.partial(ResetCache._restarted, task=task, root=root, is_over=is_over)
        is_any = loops.for_any_member(is_over.any())
        return jax.lax.cond(is_any, restarted, lambda stock, x: (x, stock), self, episodes)

    def _restarted(
        self, episodes: Episode, task: Task, root: jax.Array, is_over: jax.Array
    ) -> tuple[Episode, Self]:
        size, needed = len(self.episodes.obs), is_over.sum(dtype=jnp.int32)

        def start(index: jax.Array) -> Episode:
            key = keys.derive(root, keys.Purpose.INIT, self.restarts.plus(index + 1))
            return task.reset(key)

        def refilled() -> "ResetCache":
            return self.replace(episodes=jax.vmap(start)(jnp.arange(size)), left=jnp.int32(size))

        stock = jax.lax.cond(loops.for_any_member(needed > self.left), refilled, lambda: self)
        index = size - stock.left + jnp.cumsum(is_over, dtype=jnp.int32) - 1
        fresh = jax.tree.map(lambda x: x.at[index].get(mode="clip"), stock.episodes)
        stock = stock.replace(left=stock.left - needed, restarts=self.restarts.plus(needed))
        return rollout.where(is_over, fresh, episodes), stock
