"""Reading and writing one member of a wave, on the device that has it.

Plain indexing would first gather the whole wave, replay included, onto every device.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.population.placement import AXIS, Placement


def read(placement: Placement, wave: Any, row: int) -> Any:
    device = placement.devices[row // placement.tile]
    each = reader(placement)(wave, np.int32(row % placement.tile))
    return jax.tree.map(
        lambda x: next(s.data for s in x.addressable_shards if s.device == device), each
    )


def written(placement: Placement, wave: Any, row: int, member: Any) -> Any:
    """`wave` is used up. `member` has a first axis of one, as `read` gives it."""
    everywhere = jax.NamedSharding(placement.sharding.mesh, jax.P())
    return writer(placement)(wave, np.int32(row), jax.device_put(member, everywhere))


@functools.cache
def reader(placement: Placement) -> Any:
    def own_row(tile: Any, row: jax.Array) -> Any:
        return jax.tree.map(lambda x: x[row][None], tile)

    return jax.jit(placement.on_each_device(own_row))


@functools.cache
def writer(placement: Placement) -> Any:
    def with_row(tile: Any, given: tuple[jax.Array, Any]) -> Any:
        device, row = jnp.divmod(given[0], placement.tile)
        row = jnp.where(device == jax.lax.axis_index(AXIS), row, placement.tile)
        return jax.tree.map(lambda x, new: x.at[row].set(new[0], mode="drop"), tile, given[1])

    mapped = placement.on_each_device(with_row)
    return jax.jit(lambda wave, row, member: mapped(wave, (row, member)), donate_argnums=0)
