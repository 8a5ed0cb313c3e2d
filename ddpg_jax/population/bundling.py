"""Joining a pytree's small arrays into one for each dtype, for a program that is called often.

Each array that a compiled call returns costs microseconds on the host. An agent has dozens, and
with a host environment they would cost more than a small update.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jaxtyping import Array

from ddpg_jax.backends import keys
from ddpg_jax.backends.types import PyTree

# A larger array is quicker to update in place than to copy.
_LARGEST_JOINED = 4096


class Bundled(NamedTuple):
    """A pytree's leaves: the small ones joined, and the others as they are."""

    joined: list[Array]
    others: list[Array]


@dataclasses.dataclass(frozen=True)
class Bundler:
    """The layout of one member's pytree. Only `join` and `split` need one member's arrays.

    Attributes:
        structure: The pytree's structure.
        shapes: The shape of each leaf.
        groups: The indices of the small leaves of each dtype.
        others: The indices of the rest.
    """

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    groups: tuple[tuple[int, ...], ...]
    others: tuple[int, ...]

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        """Lays out a pytree of arrays or of their shapes."""
        leaves, structure = jax.tree.flatten(tree)
        by_dtype: dict[object, list[int]] = {}
        for index, leaf in enumerate(leaves):
            is_small = leaf.size <= _LARGEST_JOINED and not keys.is_key(leaf)
            by_dtype.setdefault(str(leaf.dtype) if is_small else None, []).append(index)
        others, shapes = by_dtype.pop(None, []), tuple(leaf.shape for leaf in leaves)
        return cls(structure, shapes, tuple(map(tuple, by_dtype.values())), tuple(others))

    def bundle(self, tree: PyTree) -> Bundled:
        """Bundles one member's pytree."""
        return Bundled(self.join(tree), self.others_of(tree))

    def unbundle(self, bundled: Bundled) -> PyTree:
        """Inverts `bundle`."""
        return self.assemble(self.split(bundled.joined), bundled.others)

    def join(self, tree: PyTree) -> list[Array]:
        """Returns a vector for each dtype of the small leaves."""
        leaves = jax.tree.leaves(tree)
        return [jnp.concatenate([leaves[i].ravel() for i in group]) for group in self.groups]

    def split(self, joined: Sequence[Array]) -> dict[int, Array]:
        """Inverts `join`, giving each small leaf by its index."""
        small: dict[int, Array] = {}
        for vector, group in zip(joined, self.groups, strict=True):
            pieces = jax.lax.split(vector, [math.prod(self.shapes[i]) for i in group])
            small |= {i: x.reshape(self.shapes[i]) for i, x in zip(group, pieces, strict=True)}
        return small

    def others_of(self, tree: PyTree) -> list[Array]:
        """Returns the leaves that are not joined."""
        leaves = jax.tree.leaves(tree)
        return [leaves[i] for i in self.others]

    def assemble(self, small: dict[int, Array], others: Sequence[Array]) -> PyTree:
        """Returns the pytree, given the results of `split` and `others_of`."""
        leaves = small | dict(zip(self.others, others, strict=True))
        return jax.tree.unflatten(self.structure, [leaves[i] for i in range(len(leaves))])
