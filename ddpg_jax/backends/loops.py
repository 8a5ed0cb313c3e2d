"""Loops and branches that work in place, and stay what they are under `vmap`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Shaped, UInt32

from ddpg_jax.backends.programs import platform
from ddpg_jax.backends.types import Predicate, PyTree

_LARGEST_PACKED = 4096


def only_if[Carry](condition: Predicate, function: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Applies `function` if `condition` holds, as a loop of zero or one iterations.

    A loop works in place, where `lax.cond` would copy.
    XLA may still compute whatever does not depend on the part of `carry` that changes.
    """
    if isinstance(condition, bool):
        return function(carry) if condition else carry
    return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, x: function(x), carry)


def kept_if[Carry](condition: Predicate, new: Carry, old: Carry) -> Carry:
    """`new` if `condition` holds, and else `old`, with no branch. Python's True costs nothing."""
    if condition is True:
        return new
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(condition, x, y), new, old)


def scattered(
    array: Shaped[Array, " capacity *row"],
    rows: UInt32[Array, " count"],
    values: Shaped[Array, " count *row"],
    is_kept: Predicate,
) -> Shaped[Array, " capacity *row"]:
    """`array` with `values` at those of `rows` that are kept, which must all differ."""
    past_the_end = len(array) + jnp.arange(len(rows), dtype=jnp.uint32)
    places = jnp.where(is_kept, rows, past_the_end)
    return array.at[places].set(values, mode="drop", unique_indices=True)


def over_pattern[Kind, Carry](
    kinds: Sequence[Kind], body: Callable[[Kind, jax.Array, Carry], Carry], carry: Carry
) -> Carry:
    """`body(kind, index, carry)` for each of `kinds` in turn, in loops whose lengths XLA knows.

    The body is traced once for each of the `runs`.
    """
    pattern = runs(kinds)
    period = sum(length for _, length in pattern)

    def repeat(turn: jax.Array, carry: Carry) -> Carry:
        first = turn * period
        for kind, length in pattern:

            def once(
                i: jax.Array, carry: Carry, kind: Kind = kind, first: jax.Array = first
            ) -> Carry:
                return body(kind, first + i, carry)

            carry, first = _counted(length, once, carry), first + length
        return carry

    return _counted(len(kinds) // period, repeat, carry) if kinds else carry


def runs[Kind](kinds: Sequence[Kind]) -> list[tuple[Kind, int]]:
    """The shortest sequence that `kinds` repeats, as each run of equal ones and its length."""
    for period in range(1, len(kinds) + 1):
        if len(kinds) % period == 0 and kinds[period:] == kinds[:-period]:
            return [(kind, len(list(run))) for kind, run in itertools.groupby(kinds[:period])]
    return []


def _counted[Carry](count: int, body: Callable[[Any, Carry], Carry], carry: Carry) -> Carry:
    if count == 1:
        return body(np.int32(0), carry)
    return lax.fori_loop(np.int32(0), np.int32(count), body, carry)


@jax.custom_batching.custom_vmap
def for_any_member(condition: jax.Array) -> jax.Array:
    """`condition`, but under `vmap` one answer for all, so that a branch on it stays a branch."""
    return condition


@for_any_member.def_vmap
def _for_any_member(
    _size: int, _batched: Sequence[bool], conditions: jax.Array
) -> tuple[jax.Array, bool]:
    return for_any_member(conditions.any()), False


def packed_loop[Carry](
    count: jax.Array, body: Callable[[jax.Array, Carry], Carry], carry: Carry, leave_alone: PyTree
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


def entry[Carry](index: int | jax.Array, tree: Carry) -> Carry:
    """`array[index]` for each array in a pytree."""

    def of(array: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(of, tree)
