"""A sum tree, for drawing rows of the replay buffer in proportion to their priorities.

Each node has many children, so that a draw takes few sequential steps. A parent is always summed
afresh from its children, so rounding errors never build up.
"""

import functools
from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, UInt32

from ddpg_jax.backends import loops
from ddpg_jax.backends.programs import one_kernel, platform
from ddpg_jax.backends.types import Predicate

type Rows = UInt32[Array, " batch"]
type _Values = Float[Array, " batch"]
type _Level = Float[Array, " nodes"]

_CHILDREN = 16


def depth(capacity: int) -> int:
    """Returns the number of levels in a tree over `capacity` rows."""
    return 1 if capacity <= _CHILDREN else 1 + depth(-(-capacity // _CHILDREN))


class Priorities(struct.PyTreeNode):
    """The priorities of a replay buffer's rows (Schaul et al. 2016).

    Attributes:
        levels: The first holds each row's priority, and each later one sums the one before.
        largest: The highest priority there has been, which new rows get.
    """

    levels: tuple[Array, ...]
    largest: Float[Array, ""]

    @classmethod
    def of(cls, leaves: Float[Array, " capacity"], largest: Float[Array, ""]) -> Self:
        """Builds the tree over the priorities in `leaves`."""
        levels = [_padded(leaves)]
        while len(levels[-1]) > _CHILDREN:
            levels.append(_parents(levels[-1]))
        return cls(tuple(levels), largest)

    def update(self, rows: Rows, priorities: _Values, is_taken: Predicate = True) -> Self:
        """Sets the priorities of `rows` and recomputes their ancestors, if `is_taken`."""
        levels = [_set(self.levels[0], rows, priorities, is_taken)]
        for level in self.levels[1:]:
            rows, below = rows // _CHILDREN, levels[-1]
            if len(level) <= 2 * len(rows):  # One kernel for a whole level beats three for a part.
                levels.append(_parents(below))
            else:
                levels.append(_set(level, rows, _total(_children(below, rows)), is_taken))
        largest = jnp.maximum(self.largest, priorities.max())
        return type(self)(tuple(levels), loops.kept_if(is_taken, largest, self.largest))

    def draw(self, uniforms: Float[Array, "levels batch"]) -> tuple[Rows, _Values]:
        """Draws a row for each column of `uniforms`, and returns the rows and their priorities.

        Each level has its own uniform number, as one float32 cannot tell a million rows apart.
        Levels added on top for more room have one child in use, so they change no draw.
        """
        rows = jnp.zeros(uniforms.shape[1], jnp.uint32)
        for level, uniform in reversed(list(zip(self.levels, uniforms, strict=True))):
            # One kernel, or XLA would repeat the pick in all that uses it. Were the priority read
            # from the tree later, XLA would copy the tree to keep it from being written first.
            rows, priority = one_kernel(_pick, _children(level, rows), uniform, rows)
        return rows, priority


def _set(level: _Level, rows: Rows, values: _Values, is_taken: Predicate) -> _Level:
    """A row that is given twice gets its last value, where a GPU's threads would race for it."""
    if platform() != "gpu" and is_taken is True:
        return level.at[rows].set(values, mode="promise_in_bounds")
    order = jnp.arange(len(rows))
    comes_again = ((rows[:, None] == rows[None]) & (order[:, None] < order[None])).any(1)
    return loops.scattered(level, rows.astype(jnp.uint32), values, ~comes_again & is_taken)


def _padded(level: _Level) -> Float[Array, " padded"]:
    return jnp.pad(level, (0, -len(level) % _CHILDREN))


def _parents(level: _Level) -> Float[Array, " parents"]:
    return _padded(_total(level.reshape(-1, _CHILDREN)))


def _children(level: _Level, parents: Rows) -> Float[Array, "batch children"]:
    return level.reshape(-1, _CHILDREN).at[parents].get(mode="promise_in_bounds")


def _total(children: Float[Array, "batch children"]) -> _Values:
    """Sums in a fixed order, so that a rebuilt tree has the same bits as one that was updated."""
    return functools.reduce(jnp.add, (children[:, i] for i in range(_CHILDREN)))


def _pick(
    children: Float[Array, "batch children"], uniform: _Values, parents: Rows
) -> tuple[Rows, _Values]:
    """Picks a child by inverse transform sampling, and never one whose priority is 0."""
    threshold, cumulative = uniform * _total(children), children[:, 0]
    index, priority = parents * _CHILDREN, children[:, 0]
    for i in range(1, _CHILDREN):
        is_further = cumulative <= threshold
        index = index + is_further.astype(jnp.uint32)
        priority = jnp.where(is_further, children[:, i], priority)
        cumulative += children[:, i]
    return index, priority
