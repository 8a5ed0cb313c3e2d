"""Reading and writing one member of a wave, on the device that has it.

Plain indexing would first gather the whole wave, replay included, onto every device.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ddpg_jax.backends.types import Jitted, PyTree
from ddpg_jax.population.placement import AXIS, Placement


def read(placement: Placement, wave: PyTree, row: int) -> PyTree:
    """Returns one member of `wave`, with a first axis of length one, on its own device."""
    device = placement.devices[row // placement.tile]
    per_device = reader(placement)(wave, np.int32(row % placement.tile))

    def local(x: Array) -> Array:
        return next(shard.data for shard in x.addressable_shards if shard.device == device)

    return jax.tree.map(local, per_device)


def write(placement: Placement, wave: PyTree, row: int, member: PyTree) -> PyTree:
    """Returns `wave`, which is donated, with one row replaced by a `member` from `read`."""
    everywhere = jax.NamedSharding(placement.sharding.mesh, jax.P())
    return writer(placement)(wave, np.int32(row), jax.device_put(member, everywhere))


@functools.cache
def reader(placement: Placement) -> Jitted:
    """Returns the jitted function that takes the same row from every device's tile."""

    def read_row(tile: PyTree, row: Int[Array, ""]) -> PyTree:
        return jax.tree.map(lambda x: x[row][None], tile)

    return jax.jit(placement.on_each_device(read_row))


@functools.cache
def writer(placement: Placement) -> Jitted:
    """Returns the jitted function that sets one row, on whichever device holds it."""

    def write_row(tile: PyTree, update: tuple[Int[Array, ""], PyTree]) -> PyTree:
        device, row = jnp.divmod(update[0], placement.tile)
        # The other devices get an index that is out of range, and drop the write.
        row = jnp.where(device == jax.lax.axis_index(AXIS), row, placement.tile)
        return jax.tree.map(lambda x, new: x.at[row].set(new[0], mode="drop"), tile, update[1])

    mapped = placement.on_each_device(write_row)
    return jax.jit(lambda wave, row, member: mapped(wave, (row, member)), donate_argnums=0)
