"""A replay buffer of packed rows, written in place and sampled as n-step windows.

A row is `[obs, action, reward, outcome, next_obs]`, all raw. Each vector step writes `num_envs`
adjacent rows, so the successor of a row lies `num_envs` rows further on.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.backends import loops
from ddpg_jax.buffers.priorities import Priorities
from ddpg_jax.buffers.transitions import Batch, Outcome, Transition

# From flat observations and actions to whether the policy would have done otherwise.
Strays = Callable[[jax.Array, jax.Array], jax.Array]


class Cursor(NamedTuple):
    """The next row to write, and how many rows hold data.

    It is kept apart from the rows so that a population shares one. Batched, it would send each
    member's write to a place of its own.
    """

    row: Any = 0
    filled: Any = 0

    def moved(self, rows: Any, capacity: int) -> "Cursor":
        """After `rows` more rows. Works on Python's integers, which never overflow, and JAX's."""
        least = jnp.minimum if isinstance(self.filled + rows, jax.Array) else min
        return Cursor((self.row + rows) % capacity, least(self.filled + rows, capacity))


class Replay(struct.PyTreeNode):
    """The newest `capacity` transitions."""

    rows: jax.Array
    priorities: Priorities | None
    num_envs: int = struct.field(pytree_node=False)
    obs_size: int = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls,
        capacity: int,
        num_envs: int,
        obs_size: int,
        action_size: int,
        prioritized: bool = False,
    ) -> Self:
        if capacity % num_envs:
            raise ValueError(f"capacity {capacity} is not a multiple of num_envs {num_envs}.")
        rows = jnp.zeros((capacity, 2 * obs_size + action_size + 2), jnp.float32)
        blank = jnp.zeros(capacity, jnp.float32), jnp.float32(1)
        return cls(rows, Priorities.of(*blank) if prioritized else None, num_envs, obs_size)

    @property
    def action_size(self) -> int:
        return self.rows.shape[-1] - 2 * self.obs_size - 2

    @property
    def capacity(self) -> int:
        return self.rows.shape[-2]

    @jax.named_scope("storing")
    def add(self, cursor: Cursor, transition: Transition, is_taken: Any = True) -> Self:
        """Writes one vector step at `cursor`, which the caller then moves, if `is_taken`."""
        columns = [field.reshape(self.num_envs, -1).astype(jnp.float32) for field in transition]
        rows = jnp.concatenate(columns, 1)
        if is_taken is True:
            rows = jax.lax.dynamic_update_slice_in_dim(
                self.rows, rows, cursor.row, 0, allow_negative_indices=False
            )
        else:
            rows = loops.scattered(self.rows, self._next_rows(cursor), rows, is_taken)
        if (tree := self.priorities) is not None:  # So that each row is soon seen once.
            largest = jnp.full(self.num_envs, tree.largest)
            tree = tree.written(self._next_rows(cursor), largest, is_taken)
        return self.replace(rows=rows, priorities=tree)

    def windows(
        self,
        cursor: Cursor,
        start: jax.Array,
        n_step: int,
        gamma: Any,
        strays: Strays | None = None,
    ) -> Batch:
        """One window from each of the rows in `start`, which are uint32.

        A window stops early at the end of its episode, at a step that the environment discounts,
        before a dropped row, at the cursor, and before a later step whose action `strays`.
        """
        first = last = self._read(start)
        reward, decay = first.reward, gamma
        if n_step > 1:
            length, rewards = self._lengths_and_rewards(cursor, start, n_step, strays)
            powers = gamma ** jnp.arange(n_step + 1, dtype=jnp.float32)
            reward, decay = (powers[:-1, None] * rewards).sum(0), powers[length]
            last = self._read(self._after(start, length - 1))
        return Batch(
            obs=first.obs,
            action=first.action,
            reward=reward,
            discount=last.discount * decay,
            next_obs=last.next_obs,
            weight=jnp.float32(first.outcome != float(Outcome.DROPPED)),
        )

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def resized(self, cursor: Cursor, capacity: int) -> Self:
        """Keeps the newest rows that fit in `capacity`, oldest first. `cursor` is concrete."""
        kept = min(cursor.filled, capacity)

        def moved(x: jax.Array) -> jax.Array:
            padding = [(0, capacity - kept)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(jnp.roll(x[: self.capacity], kept - cursor.row, 0)[:kept], padding)

        tree = self.priorities and Priorities.of(
            moved(self.priorities.levels[0]), self.priorities.largest
        )
        return self.replace(rows=moved(self.rows), priorities=tree)

    @jax.jit
    def within(self, low: jax.Array, high: jax.Array) -> Self:
        """With each row dropped whose action is out of these bounds. Clipped, it would be false."""
        columns, outcome = slice(self.obs_size, -self.obs_size - 2), -self.obs_size - 1
        clipped = jnp.clip(self.rows[:, columns], low[None], high[None])
        is_within = (clipped == self.rows[:, columns]).all(1)
        outcomes = jnp.where(is_within, self.rows[:, outcome], float(Outcome.DROPPED))
        return self.replace(rows=self.rows.at[:, columns].set(clipped).at[:, outcome].set(outcomes))

    def log(self, cursor: Cursor) -> Transition:
        """Every row that holds data: each environment's in turn, oldest first."""
        oldest_first = (jnp.arange(cursor.filled) + cursor.row - cursor.filled) % self.capacity
        log = self._read(oldest_first.reshape(-1, self.num_envs).T.ravel())
        return log._replace(outcome=log.outcome.astype(jnp.int32))

    def newest(self, cursor: Cursor, steps: int) -> Transition:
        """The last vector steps, `[steps, num_envs]`, oldest first."""
        rows = (cursor.row + jnp.arange(-steps * self.num_envs, 0)) % self.capacity
        return self._read(rows.reshape(steps, self.num_envs))

    def cut(self, cursor: Cursor, which: jax.Array) -> Self:
        """With these environments' episodes truncated at their last row, so no window spans it."""
        outcome = self.newest(cursor, 1).outcome[0]
        outcome = jnp.where(which & (outcome == Outcome.RUNNING), float(Outcome.TRUNCATED), outcome)
        first, column = (cursor.row - self.num_envs) % self.capacity, -self.obs_size - 1
        return self.replace(
            rows=self.rows.at[first + jnp.arange(self.num_envs), column].set(outcome)
        )

    def _lengths_and_rewards(
        self, cursor: Cursor, start: jax.Array, n: int, strays: Strays | None
    ) -> tuple[jax.Array, jax.Array]:
        """Each window's length `[B]`, and its rewards `[n, B]` padded with zeros."""
        offset = jnp.arange(n, dtype=jnp.uint32)[:, None]
        steps = self._read(self._after(start[None], offset))
        newer = (jnp.uint32(cursor.row) + self.capacity - 1 - start) % self.capacity
        missing = (offset > newer[None] // self.num_envs) | (
            steps.outcome == float(Outcome.DROPPED)
        )
        if strays:
            missing |= jnp.pad(strays(steps.obs[1:], steps.action[1:]), ((1, 0), (0, 0)))
        ends = steps.outcome != float(Outcome.RUNNING)
        length = jnp.maximum(jnp.where(missing, offset, jnp.where(ends, offset + 1, n)).min(0), 1)
        return length, jnp.where(offset < length[None], steps.reward, 0)

    def _next_rows(self, cursor: Cursor) -> jax.Array:
        return jnp.uint32(cursor.row) + jnp.arange(self.num_envs, dtype=jnp.uint32)

    def _after(self, row: jax.Array, steps: jax.Array) -> jax.Array:
        return (row + steps * self.num_envs) % self.capacity

    def _read(self, index: jax.Array) -> Transition:
        rows = self.rows.at[index].get(mode="promise_in_bounds")
        size = self.obs_size
        return Transition(
            obs=rows[..., :size],
            action=rows[..., size : -size - 2],
            reward=rows[..., -size - 2],
            outcome=rows[..., -size - 1],
            next_obs=rows[..., -size:],
        )
