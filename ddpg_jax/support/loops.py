"""Loops and branches that work in place, and stay what they are under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ddpg_jax.support.programs import platform

Carry = TypeVar("Carry")

_LARGEST_PACKED = 4096


def only_if(condition: jax.Array, function: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """A loop of no turns or one, which works in place where a branch would copy.

    XLA may still compute whatever does not depend on the part of `carry` that changes.
    """
    return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, x: function(x), carry)


@jax.custom_batching.custom_vmap
def for_any_member(condition: jax.Array) -> jax.Array:
    """`condition`, but under `vmap` one answer for all, so that a branch on it stays a branch."""
    return condition


@for_any_member.def_vmap
def _for_any_member(_size: int, _batched: Any, conditions: jax.Array) -> tuple[jax.Array, bool]:
    return for_any_member(conditions.any()), False


def packed_loop(
    count: jax.Array, body: Callable[[jax.Array, Carry], Carry], carry: Carry, leave_alone: Any
) -> Carry:
    """`fori_loop(0, count, body, carry)`, with its small arrays carried as one for each dtype.

    On a CPU, each array in a carry costs a kernel to write, and often another to copy.
    `leave_alone` is a pytree of those in `carry` that the body already updates in place.
    """
    if platform() != "cpu":
        return lax.fori_loop(0, count, body, carry)
    leaves, structure = jax.tree.flatten(carry)
    alone = {id(leaf) for leaf in jax.tree.leaves(leave_alone)}
    by_kind: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        small = id(leaf) not in alone and leaf.size <= _LARGEST_PACKED
        by_kind.setdefault(str(leaf.dtype) if small else i, []).append(i)
    groups = list(by_kind.values())

    def pack(carry: Carry) -> list[jax.Array]:
        parts = jax.tree.leaves(carry)
        return [
            jnp.concatenate([parts[i].ravel() for i in group]) if group[1:] else parts[group[0]]
            for group in groups
        ]

    def unpack(arrays: list[jax.Array]) -> Carry:
        parts: dict[int, jax.Array] = {}
        for array, group in zip(arrays, groups, strict=True):
            pieces = lax.split(array, [leaves[i].size for i in group]) if group[1:] else [array]
            parts |= {i: x.reshape(leaves[i].shape) for i, x in zip(group, pieces, strict=True)}
        return jax.tree.unflatten(structure, [parts[i] for i in range(len(leaves))])

    return unpack(lax.fori_loop(0, count, lambda i, x: pack(body(i, unpack(x))), pack(carry)))
