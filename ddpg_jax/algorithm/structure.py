"""Checking that a pytree has the structure of another, and naming the first leaf that has not."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ddpg_jax.backends import keys
from ddpg_jax.backends.types import AnyArray, PyTree
from ddpg_jax.errors import InputError


def leaves_by_path(tree: PyTree) -> dict[str, AnyArray]:
    """Returns a pytree's leaves by their paths, such as `.actor.weights['params']['W1']`."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def first_misfit(has: Mapping[str, AnyArray], needs: Mapping[str, AnyArray]) -> str | None:
    """Describes the first leaf whose shape differs, after its path. None if all fit."""
    for path in {**needs, **has}:
        got, wanted = (np.shape(x[path]) if path in x else "absent" for x in (has, needs))
        if got != wanted:
            return f"{path} is {got} and should be {wanted}"
    return None


def as_arrays(hook: str, tree: PyTree) -> PyTree:
    """Returns a hook's new pytree with arrays for leaves, of dtypes that a loop will keep."""

    def converted(path: jax.tree_util.KeyPath, leaf: object) -> Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise InputError(
                f"{hook} must return a pytree of arrays, but the leaf "
                f"state.extra{jax.tree_util.keystr(path)} is a {type(leaf).__name__}."
            )
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if array.weak_type else array

    return jax.tree.map_with_path(converted, tree)


def like[State](hook: str, new: object, old: State) -> State:
    """Returns the state that a hook returned, if it has the structure and shapes of the old one."""
    if type(new) is not type(old):
        raise InputError(
            f"{hook} must return the learner's state, as `state.replace(...)` does; "
            f"got a {type(new).__name__}."
        )
    if misfit := first_misfit(leaves_by_path(new), leaves_by_path(old)):
        raise InputError(f"{hook} must keep the state's structure, but state{misfit}.")
    has, needs = (jax.tree.structure(tree) for tree in (new, old))
    if str(has) != str(needs):
        raise InputError(f"{hook} must keep the state's containers, but {_difference(new, old)}.")

    def converted(path: jax.tree_util.KeyPath, old: Array, new: AnyArray) -> Array:
        if new is old:
            return old
        new = jnp.asarray(new)
        is_whole_number = new.weak_type and _kind(new) == "i" and _kind(old) in "uf"
        if _kind(new) != _kind(old) and not is_whole_number:
            raise InputError(
                f"{hook} must keep the state's dtypes, but state{jax.tree_util.keystr(path)} is "
                f"{new.dtype} and should be {old.dtype}."
            )
        return new if _kind(old) == "key" else new.astype(old.dtype)

    return jax.tree.map_with_path(converted, old, new)


def _kind(array: Array) -> str:
    if keys.is_key(array):
        return "key"
    return "f" if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype.kind


def _difference(new: PyTree, old: PyTree, path: str = "state") -> str:
    """Finds a container that changed while its leaves did not, such as a tuple that is a list."""

    def children(node: PyTree) -> dict[str, PyTree]:
        leaves = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
        return {jax.tree_util.keystr(key): child for key, child in leaves}

    if type(new) is type(old) and (has := children(new)).keys() == (needs := children(old)).keys():
        for key in needs:
            if str(jax.tree.structure(has[key])) != str(jax.tree.structure(needs[key])):
                return _difference(has[key], needs[key], path + key)
    return f"{path} is a {type(new).__name__} and differs from the {type(old).__name__} it was"
