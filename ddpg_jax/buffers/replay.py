"""A ring buffer of packed transitions, written in place and sampled as n-step windows.

A row is `[obs, action, reward, outcome, next_obs]`, in the environment's units. Each vector step
writes `num_envs` adjacent rows, so the successor of a row lies `num_envs` rows further on.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Integer, UInt32

from ddpg_jax.backends import loops
from ddpg_jax.backends.types import Predicate, Scalar
from ddpg_jax.buffers.priorities import Priorities, Rows
from ddpg_jax.buffers.transitions import Action, Batch, Obs, Outcome, Transition

# Tells for each stored observation and action whether the current policy would act otherwise.
type OffPolicyTest = Callable[[Obs, Action], Bool[Array, "*batch"]]


class Cursor(NamedTuple):
    """The next row to write, and how many rows hold data, as Python's integers or JAX's.

    It is kept apart from the rows so that a population shares one. If it were batched, each
    member would write to a different place.
    """

    row: Any = 0
    filled: Any = 0

    def advance(self, rows: int, capacity: int) -> "Cursor":
        """Returns the cursor after `rows` more rows. Python's integers never overflow in it."""
        minimum = jnp.minimum if isinstance(self.filled, jax.Array) else min
        return Cursor((self.row + rows) % capacity, minimum(self.filled + rows, capacity))


class Replay(struct.PyTreeNode):
    """The replay buffer's storage: the newest `capacity` transitions, and any priorities."""

    rows: Float[Array, "capacity width"]
    priorities: Priorities | None
    num_envs: int = struct.field(pytree_node=False)
    obs_size: int = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, capacity: int, num_envs: int, obs_size: int, action_size: int, prioritized: bool
    ) -> Self:
        """Allocates `capacity` rows, which must be a whole number of vector steps."""
        if capacity % num_envs:
            raise ValueError(f"capacity {capacity} is not a multiple of num_envs {num_envs}.")
        rows = jnp.zeros((capacity, 2 * obs_size + action_size + 2), jnp.float32)
        leaves, largest = jnp.zeros(capacity, jnp.float32), jnp.float32(1)
        priorities = Priorities.of(leaves, largest) if prioritized else None
        return cls(rows, priorities, num_envs, obs_size)

    @property
    def capacity(self) -> int:
        return self.rows.shape[-2]

    @jax.named_scope("storing")
    def add(self, cursor: Cursor, transition: Transition, is_taken: Predicate = True) -> Self:
        """Writes one vector step at `cursor`, if `is_taken`. The caller advances the cursor."""
        columns = [field.reshape(self.num_envs, -1).astype(jnp.float32) for field in transition]
        rows = jnp.concatenate(columns, 1)
        if is_taken is True:
            rows = jax.lax.dynamic_update_slice_in_dim(
                self.rows, rows, cursor.row, 0, allow_negative_indices=False
            )
        else:
            rows = loops.scattered(self.rows, self._next_rows(cursor), rows, is_taken)
        if (tree := self.priorities) is not None:  # So that each new row is soon sampled once.
            largest = jnp.full(self.num_envs, tree.largest)
            tree = tree.update(self._next_rows(cursor), largest, is_taken)
        return self.replace(rows=rows, priorities=tree)

    def windows(
        self,
        cursor: Cursor,
        start: UInt32[Array, " batch"],
        n_step: int,
        gamma: Scalar,
        is_off_policy: OffPolicyTest | None = None,
    ) -> Batch:
        """Reads the n-step transition that begins at each of the rows in `start`.

            reward   = r_0 + gamma r_1 + ... + gamma^(n-1) r_(n-1)
            discount = gamma^n, times the environment's discount, which is 0 at termination

        A window is shorter than `n_step` if it meets the end of its episode, a step that the
        environment discounts, or the cursor. It also ends before a dropped row, and before a later
        step whose action `is_off_policy`.
        """
        first = last = self._read(start)
        reward, decay = first.reward, gamma
        if n_step > 1:
            length, rewards = self._lengths_and_rewards(cursor, start, n_step, is_off_policy)
            powers = gamma ** jnp.arange(n_step + 1, dtype=jnp.float32)
            reward, decay = (powers[:-1, None] * rewards).sum(0), powers[length]
            last = self._read(self._after(start, length - 1))
        discount = last.discount * decay
        weight = jnp.float32(first.outcome != float(Outcome.DROPPED))
        return Batch(first.obs, first.action, reward, discount, last.next_obs, weight)

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def resized(self, cursor: Cursor, capacity: int) -> Self:
        """Keeps the newest rows that fit in `capacity`, oldest first. `cursor` is static."""
        kept = min(cursor.filled, capacity)

        def resize(x: Float[Array, " old *width"]) -> Float[Array, " new *width"]:
            padding = [(0, capacity - kept)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(jnp.roll(x[: self.capacity], kept - cursor.row, 0)[:kept], padding)

        if (tree := self.priorities) is not None:
            tree = Priorities.of(resize(tree.levels[0]), tree.largest)
        return self.replace(rows=resize(self.rows), priorities=tree)

    @jax.jit
    def drop_outside(self, low: Float[Array, " action"], high: Float[Array, " action"]) -> Self:
        """Drops each row whose action is out of bounds, as clipping it alone would falsify it."""
        others = self.obs_size, self.obs_size + 2  # The columns before and after the action.
        low = jnp.pad(low, others, constant_values=-jnp.inf)[None]
        high = jnp.pad(high, others, constant_values=jnp.inf)[None]
        # Found first and apart, so that XLA can then change the rows in place.
        is_outside = ((self.rows < low) | (self.rows > high)).any(1, keepdims=True)
        is_outside = jax.lax.optimization_barrier(is_outside)
        is_outcome = jnp.zeros(low.shape, bool).at[0, -self.obs_size - 1].set(True)
        clipped = jnp.clip(self.rows, low, high)
        return self.replace(
            rows=jnp.where(is_outside & is_outcome, float(Outcome.DROPPED), clipped)
        )

    def log(self, cursor: Cursor) -> Transition:
        """Returns every stored transition: each environment's in turn, oldest first."""
        oldest_first = (jnp.arange(cursor.filled) + cursor.row - cursor.filled) % self.capacity
        log = self._read(oldest_first.reshape(-1, self.num_envs).T.ravel())
        return log._replace(outcome=log.outcome.astype(jnp.int32))

    def unpacked(self) -> Transition:
        """Returns every row as it lies, filled or not."""
        return self._unpack(self.rows)

    def newest(self, cursor: Cursor, steps: int) -> Transition:
        """Returns the last vector steps, oldest first, with leading axes `[steps, envs]`."""
        rows = (cursor.row + jnp.arange(-steps * self.num_envs, 0)) % self.capacity
        return self._read(rows.reshape(steps, self.num_envs))

    def truncate(self, cursor: Cursor, mask: Bool[Array, " envs"]) -> Self:
        """Truncates some environments' episodes at their last row, so that no window crosses it."""
        outcome = self.newest(cursor, 1).outcome[0]
        outcome = jnp.where(mask & (outcome == Outcome.RUNNING), float(Outcome.TRUNCATED), outcome)
        last_rows = (cursor.row - self.num_envs) % self.capacity + jnp.arange(self.num_envs)
        return self.replace(rows=self.rows.at[last_rows, -self.obs_size - 1].set(outcome))

    def _lengths_and_rewards(
        self, cursor: Cursor, start: Rows, n: int, is_off_policy: OffPolicyTest | None
    ) -> tuple[UInt32[Array, " batch"], Float[Array, "n batch"]]:
        """Returns each window's length, and its rewards padded with zeros."""
        offset = jnp.arange(n, dtype=jnp.uint32)[:, None]
        steps = self._read(self._after(start[None], offset))
        newer_rows = (jnp.uint32(cursor.row) + self.capacity - 1 - start) % self.capacity
        missing = offset > newer_rows[None] // self.num_envs
        missing |= steps.outcome == float(Outcome.DROPPED)
        if is_off_policy:
            missing |= jnp.pad(is_off_policy(steps.obs[1:], steps.action[1:]), ((1, 0), (0, 0)))
        ends = steps.outcome != float(Outcome.RUNNING)
        length = jnp.maximum(jnp.where(missing, offset, jnp.where(ends, offset + 1, n)).min(0), 1)
        return length, jnp.where(offset < length[None], steps.reward, 0)

    def _next_rows(self, cursor: Cursor) -> UInt32[Array, " envs"]:
        return jnp.uint32(cursor.row) + jnp.arange(self.num_envs, dtype=jnp.uint32)

    def _after(self, row: Array, steps: Array) -> Array:
        """The row that the same environment wrote `steps` vector steps later."""
        return (row + steps * self.num_envs) % self.capacity

    def _read(self, index: Integer[Array, "*batch"]) -> Transition:
        return self._unpack(self.rows.at[index].get(mode="promise_in_bounds"))

    def _unpack(self, rows: Float[Array, "*batch width"]) -> Transition:
        size = self.obs_size
        return Transition(
            obs=rows[..., :size],
            action=rows[..., size : -size - 2],
            reward=rows[..., -size - 2],
            outcome=rows[..., -size - 1],
            next_obs=rows[..., -size:],
        )
