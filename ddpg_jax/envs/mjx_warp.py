"""What MJX's Warp implementation needs, to be stepped as one world under any number of `vmap`s.

Warp steps all the worlds of a batch in one call. They share one buffer of contacts, which each
step fills anew, so an episode's state is whole without it.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Bool
from mujoco import mjx

from ddpg_jax.backends.types import PyTree


def runs(model: object) -> bool:
    """Whether this is an MJX model for Warp."""
    return isinstance(model, mjx.Model) and model.impl == mjx.Impl.WARP


def is_shared(path: KeyPath) -> bool:
    """Whether this leaf of a state on Warp belongs to the whole batch, and not to one world."""
    from mujoco.mjx.warp.types import DATA_NON_VMAP

    names = [getattr(entry, "name", None) for entry in path]
    return names[-2:-1] == ["_impl"] and names[-1] in DATA_NON_VMAP


def has_lost_contacts(data: mjx.Data) -> Bool[Array, ""]:
    """Whether the batch has had more contacts than fit in its buffer, so that some were ignored."""
    from mujoco.mjx.third_party.mujoco_warp import OverflowType

    of_batch = OverflowType.BROADPHASE | OverflowType.NARROWPHASE | OverflowType.CCD
    return data._impl.overflow & int(of_batch) != 0


def with_wide_masks(model: mjx.Model) -> mjx.Model:
    """Gives the model's bit masks a 64-bit type, as JAX refuses a Python integer beyond 32 bits.

    Without this, MJX 4.2 cannot step a model with a contact or subtree sensor, such as the cheetah.
    """
    values = {x.name: getattr(model._impl, x.name) for x in dataclasses.fields(model._impl)}
    wide = {name: x for name, x in values.items() if type(x) is int and x.bit_length() > 31}
    return model.tree_replace({f"_impl.{name}": np.uint64(x) for name, x in wide.items()})


@jax.custom_batching.custom_vmap
def batched_together(tree: PyTree) -> PyTree:
    """Returns `tree`, such that a `vmap` that maps any of its leaves maps them all.

    Warp merges nested `vmap`s, and gives world `i` row `i % rows` of each field of the model. So a
    field that differs between members, but not within one, would reach the wrong worlds.
    """
    return tree


@batched_together.def_vmap
def _broadcast_the_rest(size: int, is_batched: list[PyTree], tree: PyTree) -> tuple[PyTree, PyTree]:
    def batched(x: jax.Array, is_already: bool) -> jax.Array:
        return x if is_already else jnp.broadcast_to(x, (size, *jnp.shape(x)))

    tree = jax.tree.map(batched, tree, is_batched[0])
    return batched_together(tree), jax.tree.map(lambda _: True, tree)
