"""The ends of the episodes in a replay buffer: each one's last row, and its final observation.

Each environment has a ring of slots, and takes the next one when its episode ends. Every step
overwrites the slot's entry, so the episode that is under way needs no special case. If episodes are
so short that the ring wraps before the buffer does, the oldest entries are lost. An entry names the
row that it belongs to, so a lost one is never mistaken for another.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, UInt32

from ddpg_jax.backends import loops
from ddpg_jax.backends.types import Predicate
from ddpg_jax.buffers.layout import Layout, Stored

NO_ROW = np.uint32(2**32 - 1)


class Episodes(struct.PyTreeNode):
    """A table whose entry `slot * num_envs + env` describes one episode.

    Attributes:
        slot: The slot of each environment's next row.
        last_row: The episode's latest row, or `NO_ROW`.
        final: The frame that followed that row. None if rows hold their own next observation.
    """

    slot: UInt32[Array, "*members envs"]
    last_row: UInt32[Array, "*members entries"]
    final: Stored | None

    @classmethod
    def empty(cls, layout: Layout, capacity: int, num_envs: int) -> Self:
        """Allocates the table for a buffer of `capacity` rows."""
        entries = layout.slots(capacity, num_envs) * num_envs
        final = None if layout.is_packed else layout.zeros(entries)
        return cls(jnp.zeros(num_envs, jnp.uint32), jnp.full(entries, NO_ROW), final)

    @classmethod
    def of_log(cls, ends: Bool[Array, " rows"], slots: int) -> tuple[Self, UInt32[Array, " rows"]]:
        """Returns the table for one environment's packed rows, and the slot of each row."""
        slot = (jnp.cumsum(jnp.uint32(ends)) - jnp.uint32(ends)) % slots
        last_row = (
            jnp.zeros(slots, jnp.uint32).at[slot].max(jnp.arange(len(ends), dtype=slot.dtype))
        )
        return cls(slot[-1:], last_row, None), slot

    @property
    def slots(self) -> int:
        return len(self.last_row) // len(self.slot)

    def entry(self, slot: UInt32[Array, "*batch"], row: UInt32[Array, "*batch"]) -> Array:
        """Returns the index of the entry for a row, given the slot that the row names."""
        num_envs = len(self.slot)
        return slot * num_envs + row % num_envs

    def written(self, rows: UInt32[Array, " envs"], next_frame: Stored, is_kept: Predicate) -> Self:
        """Makes `rows` the last of the episodes under way, in the environments that are kept."""
        entries = self.entry(self.slot, rows)
        new = rows, None if self.final is None else next_frame
        last_row, final = jax.tree.map(
            lambda table, x: loops.scattered(table, entries, x, is_kept),
            (self.last_row, self.final),
            new,
        )
        return self.replace(last_row=last_row, final=final)

    def ended(self, mask: Bool[Array, " envs"]) -> Self:
        """Moves these environments on to their next slot."""
        return self.replace(slot=(self.slot + jnp.uint32(mask)) % self.slots)

    def renumbered(self, slot: UInt32[Array, "steps envs"], slots: int) -> Array:
        """Returns the slots that these become in the table that `resized` makes."""
        age = (self.slot[None] + self.slots - slot) % self.slots
        return slots - 1 - age % slots

    def resized(self, slots: int) -> Self:
        """Keeps the newest entries that fit in `slots`, with the newest last."""
        num_envs, age = len(self.slot), jnp.arange(slots, dtype=jnp.uint32)[::-1, None]
        old_slot = (self.slot[None] + self.slots - age % self.slots) % self.slots
        entries = (old_slot * num_envs + jnp.arange(num_envs, dtype=jnp.uint32)[None]).ravel()
        last_row, final = jax.tree.map(lambda x: x[entries], (self.last_row, self.final))
        last_row = jnp.where(jnp.repeat(age[:, 0] < self.slots, num_envs), last_row, NO_ROW)
        return type(self)(jnp.full_like(self.slot, slots - 1), last_row, final)
