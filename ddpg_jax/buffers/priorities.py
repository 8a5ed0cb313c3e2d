"""A sum tree, for drawing replay's rows in proportion to their priorities.

Each node has many children, so that a draw takes few steps that wait for each other. A parent is
always summed afresh from its children, so rounding never builds up.
"""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.backends import loops
from ddpg_jax.backends.programs import one_kernel, platform

_CHILDREN = 16


def depth(capacity: int) -> int:
    """How many uniform numbers a draw takes."""
    return 1 if capacity <= _CHILDREN else 1 + depth(-(-capacity // _CHILDREN))


class Priorities(struct.PyTreeNode):
    """`levels[0]` has the rows' priorities, and `largest` is the highest there has been."""

    levels: tuple[jax.Array, ...]
    largest: jax.Array

    @classmethod
    def of(cls, leaves: jax.Array, largest: jax.Array) -> Self:
        levels = [_padded(leaves)]
        while len(levels[-1]) > _CHILDREN:
            levels.append(_parents(levels[-1]))
        return cls(tuple(levels), largest)

    def written(self, rows: jax.Array, priorities: jax.Array, is_taken: Any = True) -> Self:
        """With these rows' priorities set, if `is_taken`."""
        levels = [_set(self.levels[0], rows, priorities, is_taken)]
        for level in self.levels[1:]:
            rows, below = rows // _CHILDREN, levels[-1]
            if len(level) <= 2 * len(rows):  # One kernel for all of them beats three for some.
                levels.append(_parents(below))
            else:
                levels.append(_set(level, rows, _total(_children(below, rows)), is_taken))
        largest = jnp.maximum(self.largest, priorities.max())
        return type(self)(tuple(levels), loops.kept_if(is_taken, largest, self.largest))

    def draw(self, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A row for each column of `uniforms` `[depth, B]`, and its priority.

        Each level has a number of its own, as one float32 cannot tell a million rows apart. Levels
        added on top for more room have one child in use, so they change no draw.
        """
        rows = jnp.zeros(uniforms.shape[1], jnp.uint32)
        for level, uniform in reversed(list(zip(self.levels, uniforms, strict=True))):
            # One kernel, or XLA would repeat the pick in all that uses it. Were the priority read
            # from the tree later, XLA would copy the tree to keep it from being written first.
            rows, priority = one_kernel(_pick, _children(level, rows), uniform, rows)
        return rows, priority


def _set(level: jax.Array, rows: jax.Array, values: jax.Array, is_taken: Any) -> jax.Array:
    """A row that is given twice gets its last value, where a GPU's threads would race for it."""
    if platform() != "gpu" and is_taken is True:
        return level.at[rows].set(values, mode="promise_in_bounds")
    place = jnp.arange(len(rows))
    comes_again = ((rows[:, None] == rows[None]) & (place[:, None] < place[None])).any(1)
    return loops.scattered(level, rows.astype(jnp.uint32), values, ~comes_again & is_taken)


def _padded(level: jax.Array) -> jax.Array:
    return jnp.pad(level, (0, -len(level) % _CHILDREN))


def _parents(level: jax.Array) -> jax.Array:
    return _padded(_total(level.reshape(-1, _CHILDREN)))


def _children(level: jax.Array, parents: jax.Array) -> jax.Array:
    return level.reshape(-1, _CHILDREN).at[parents].get(mode="promise_in_bounds")


def _total(children: jax.Array) -> jax.Array:
    """In a fixed order, so that a tree built afresh has the same bits as one that was updated."""
    return functools.reduce(jnp.add, (children[:, i] for i in range(_CHILDREN)))


def _pick(
    children: jax.Array, uniform: jax.Array, parents: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The child in whose share of the total `uniform` falls, which is never an empty one."""
    threshold, so_far = uniform * _total(children), children[:, 0]
    index, share = parents * _CHILDREN, children[:, 0]
    for i in range(1, _CHILDREN):
        is_further = so_far <= threshold
        index, share = (
            index + is_further.astype(jnp.uint32),
            jnp.where(is_further, children[:, i], share),
        )
        so_far += children[:, i]
    return index, share
