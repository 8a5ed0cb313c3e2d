"""Tiling a user's own `vmap` of `train` on a CPU, so that only a few members run at a time.

In one batch, every kernel would sweep all members' networks through the cache.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ddpg_jax.backends.types import PyTree


def vmaps_over(tree: PyTree) -> list[int]:
    """Returns the size of each `vmap` that maps any of these arrays, inside the nearest `jit`."""
    sizes: list[int] = []

    @jax.custom_batching.custom_vmap
    def probe(_flags: list[Array]) -> None: ...

    @probe.def_vmap
    def once_mapped(count: int, _is_batched: PyTree, flags: list[Array]) -> tuple[None, None]:
        sizes[:] = count, *vmaps_over(flags)
        return None, None

    # As booleans, which are mapped alike but never differentiated.
    probe([x == x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)])
    return sizes


def in_tiles[Input, Output](
    run: Callable[[Input], Output], inputs: Input, tile: int, vmaps: int
) -> Output:
    """Calls `run(inputs)`, such that the `vmap`s around this call take members a tile at a time.

    Args:
        run: It must not close over anything that those `vmap`s map.
        inputs: A pytree of arrays.
        tile: The most members to take at once.
        vmaps: The number of those `vmap`s. A spare batching rule would break `checkify`.
    """
    # Traced once, now: a rule runs later, when this call's choice of kernels no longer holds.
    run, _ = jax.closure_convert(run, inputs)
    if jax.make_jaxpr(run)(inputs).effects:  # A mean over the members, say, which needs them all.
        return run(inputs)
    tiled = jax.custom_jvp(_with_rules(run, tile, vmaps))
    # A `grad` around the run fails on a rule for `vmap`, even if no gradient goes through it.
    tiled.defjvp(lambda primals, tangents: jax.jvp(run, primals, tangents))
    return tiled(inputs)


def _with_rules[Input, Output](
    run: Callable[[Input], Output], tile: int, vmaps: int
) -> Callable[[Input], Output]:
    """Gives `run` a custom batching rule for each of `vmaps` enclosing `vmap`s."""
    if not vmaps:
        return run
    with_rule = jax.custom_batching.custom_vmap(run)

    @with_rule.def_vmap
    def rule(members: int, is_batched: Sequence[PyTree], inputs: Input) -> tuple[Output, PyTree]:
        is_known = not jax.export.is_symbolic_dim(members)
        tiles = max(-(-members // tile), 1) if is_known else 1
        looped = functools.partial(_loop_over_tiles, run, members, tiles, is_batched[0])
        # An outer `vmap` gets what room is left in a tile.
        left = max(tile // max(members, 1), 1) if is_known else 1
        outputs = _with_rules(jax.jit(looped), left, vmaps - 1)(inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return with_rule


def _loop_over_tiles[Input, Output](
    run: Callable[[Input], Output], members: int, tiles: int, is_batched: PyTree, inputs: Input
) -> Output:
    """Computes `vmap(run)` as a loop over `tiles` tiles, writing their outputs in place."""
    size = -(-members // tiles)
    axes = jax.tree.map(lambda batched: 0 if batched else None, is_batched)
    run_tile = jax.vmap(run, (axes,))
    if tiles == 1:
        return run_tile(inputs)

    def body(index: Int[Array, ""], outputs: Output) -> Output:
        first = jnp.minimum(index * size, members - size)  # The last tile may repeat a few members.

        def read(x: Array, batched: bool) -> Array:
            return lax.dynamic_slice_in_dim(x, first, size) if batched else x

        def write(whole: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, new, first, 0)

        return jax.tree.map(write, outputs, run_tile(jax.tree.map(read, inputs, is_batched)))

    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(run_tile, inputs))
    return lax.fori_loop(0, tiles, body, blank)
