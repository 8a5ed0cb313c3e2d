"""What a user's own `vmap` does to `train` on a CPU: members take turns, a tile at a time.

In one batch, every kernel would sweep all members' networks through the cache.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

Leaves = Sequence[jax.Array]


def vmaps_over(tree: Any) -> list[int]:
    """The size of each `vmap` that maps any of these arrays, inside the nearest `jit`."""
    sizes: list[int] = []

    @jax.custom_batching.custom_vmap
    def probe(_flags: Leaves) -> None: ...

    @probe.def_vmap
    def once_mapped(count: int, _is_batched: Any, flags: Leaves) -> tuple[None, None]:
        sizes[:] = count, *vmaps_over(flags)
        return None, None

    # As booleans, which are mapped alike but never differentiated.
    probe([x == x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)])
    return sizes


def in_tiles(run: Callable[[], Any], tile: int, vmaps: int) -> Any:
    """`run()`, of which the next `vmaps` over what it closes over take at most `tile` at once.

    Their number is given so that no rule for `vmap` is left over: `checkify` cannot see inside one.
    """
    traced, shapes = jax.make_jaxpr(run, return_shape=True)()
    # Traced again with what it closed over as arguments, so that no rule keeps a tracer alive.
    opened = jax.make_jaxpr(lambda *inputs: jax.core.eval_jaxpr(traced.jaxpr, inputs))
    flat = jaxpr_as_fun(opened(*traced.consts))

    @jax.custom_jvp
    def tiled(*inputs: jax.Array) -> Leaves:
        return [x[0] for x in _mapped(flat, tile, vmaps, 1, [False] * len(inputs), inputs)]

    # A `grad` around the run fails on a rule for `vmap`, even if no gradient goes through it.
    tiled.defjvp(lambda primals, tangents: jax.jvp(flat, primals, tangents))
    # An effect may be a mean over the members, which needs them all.
    outputs = (flat if traced.effects else tiled)(*traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _mapped(
    run: Callable[..., Leaves],
    tile: int,
    vmaps: int,
    members: int,
    is_own: Sequence[bool],
    inputs: Leaves,
) -> Leaves:
    """The inputs that are the members' own have them on the first axis, as all outputs do."""
    turns = 1 if jax.export.is_symbolic_dim(members) else max(-(-members // tile), 1)
    size = -(-members // turns)

    def from_member(first: Any, inputs: Leaves) -> Leaves:
        if not any(is_own):
            return [x[None] for x in run(*inputs)]
        pairs = zip(inputs, is_own, strict=True)
        cut = [lax.dynamic_slice_in_dim(x, first, size) if own else x for x, own in pairs]
        return jax.vmap(run, tuple(0 if own else None for own in is_own))(*cut)

    def each(inputs: Leaves) -> Leaves:
        if turns == 1:
            return from_member(0, inputs)

        def turn(outputs: Leaves, index: jax.Array) -> tuple[Leaves, None]:
            first = jnp.minimum(index * size, members - size)  # The last may repeat a few.
            pairs = zip(outputs, trained(first, inputs), strict=True)
            return [lax.dynamic_update_slice_in_dim(x, new, first, 0) for x, new in pairs], None

        trained = jax.jit(from_member)
        shapes = trained.eval_shape(jnp.int32(0), inputs)
        blank: Leaves = [jnp.zeros((members, *x.shape[1:]), x.dtype) for x in shapes]
        return lax.scan(turn, blank, jnp.arange(turns, dtype=jnp.int32))[0]

    def with_another_axis(count: int, is_batched: Any, inputs: Leaves) -> Any:
        def merged(x: jax.Array, own: bool, batched: bool) -> jax.Array:
            x = x if batched else x[None]
            x = x if own else x[:, None]
            shape = x.shape[2:]
            return jnp.broadcast_to(x, (count, members, *shape)).reshape(count * members, *shape)

        axes = list(zip(is_own, is_batched[0], strict=True))
        inputs = [merged(x, *has) if any(has) else x for x, has in zip(inputs, axes, strict=True)]
        outputs = _mapped(run, tile, vmaps - 1, count * members, list(map(any, axes)), inputs)
        return [x.reshape(count, members, *x.shape[1:]) for x in outputs], [True] * len(outputs)

    with_rule = jax.custom_batching.custom_vmap(each)
    with_rule.def_vmap(with_another_axis)
    return (with_rule if vmaps else each)(list(inputs))
