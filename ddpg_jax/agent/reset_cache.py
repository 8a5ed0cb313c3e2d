"""Start states computed ahead in batches, for environments whose reset is too costly for each step.

An agent's n-th restart gets the reset of a key made from n. So each start is fresh, and it does not
matter when the cache is refilled: members under one `vmap` all refill whenever one must.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, UInt32

from ddpg_jax.agent import rollout
from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.counter import Counter
from ddpg_jax.envs.task import Episode, Task

# With fewer, some member of a large population would run out on nearly every step.
_MIN_SIZE = 8


class ResetCache(struct.PyTreeNode):
    """A batch of new episodes, which are handed out as running ones end.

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
        copies = -(-_MIN_SIZE // len(like.obs))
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
            return rollout.where(done, fresh, episodes), rest

        is_any_done = loops.for_any_member(done.any())
        return jax.lax.cond(is_any_done, replace_done, lambda cache, x: (x, cache), self, episodes)
