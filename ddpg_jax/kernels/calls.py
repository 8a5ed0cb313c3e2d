"""The kernels' launches, with their arrays' shapes. Every array has a leading axis of members."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ddpg_jax.kernels.device import adam, passes, weights
from ddpg_jax.kernels.launch import Launch
from ddpg_jax.kernels.shapes import LAYERS, OUTER_BLOCK, Inputs, Networks, Saved, Shape, Tile

# For an output that a kernel does not write in this use.
_UNUSED = (1,)


def forward(shape: Shape, saves: bool, networks: Networks, inputs: Inputs) -> tuple[Any, Any]:
    tile, count, batch = shape.forward_tile, shape.networks, shape.batch
    saves_norms = saves and shape.layer_norm
    outputs = [
        (count, batch, shape.outputs),
        (count, batch, shape.second) if saves else _UNUSED,
        (count, 3, batch) if saves_norms else _UNUSED,
        (count, 2, batch, shape.outputs) if saves_norms else _UNUSED,
    ]
    given, parts = (_ordered(networks), inputs), _tiles(batch, tile.rows)
    _, (y, *saved) = _launch(passes.forward, shape, tile, parts, (), given, outputs, saves=saves)
    if not saves:
        return y, None
    return y, Saved(*saved) if saves_norms else Saved(saved[0], None, None)


def input_gradient(
    shape: Shape, skipped: int, networks: Networks, inputs: Inputs, dy: jax.Array | None
) -> tuple[Any, jax.Array]:
    tile, count, batch = shape.input_gradient_tile, shape.networks, shape.batch
    width = shape.inputs - skipped
    outputs = [(count, batch, 1) if dy is None else _UNUSED, (count, batch, width)]
    given = _ordered(networks), inputs, () if dy is None else (dy,)
    parts = _tiles(batch, tile.rows) * _tiles(width, tile.inputs)
    kernel = passes.input_gradient
    _, (y, dx) = _launch(kernel, shape, tile, parts, (), given, outputs, skipped=skipped)
    return y if dy is None else None, dx


def weight_gradient(
    shape: Shape, networks: Networks, inputs: Inputs, saved: Saved, dy: jax.Array
) -> Networks:
    _, outer, middle = _backward(shape, (_ordered(networks),), None, inputs, saved, dy)
    w1, b1, b2, w3, b3 = jnp.split(outer, shape.outer_starts[1:], -1)
    leaves = dict(zip(LAYERS, [w1, b1, middle, b2, w3, b3], strict=True))
    return tuple(
        {name: leaves[name][:, index].reshape(like.shape) for name, like in network.items()}
        for index, network in enumerate(networks)
    )


def step(
    shape: Shape,
    state: Sequence[Networks],
    numbers: jax.Array,
    inputs: Inputs,
    saved: Saved,
    dy: jax.Array,
) -> Sequence[Networks]:
    new, outer, _ = _backward(shape, tuple(map(_ordered, state)), numbers, inputs, saved, dy)
    if shape.first > shape.weight_gradient_tile.first:
        programs = shape.networks * _tiles(shape.outer_size, OUTER_BLOCK)
        (new,), _ = Launch(adam.step_outer, (new,), (numbers, outer), (), {"S": shape}, programs)()
    return tuple(tuple(dict(zip(LAYERS, own, strict=True)) for own in part) for part in new)


def _backward(
    shape: Shape, state: Any, numbers: Any, inputs: Inputs, saved: Saved, dy: jax.Array
) -> tuple[Any, jax.Array, jax.Array]:
    """The state after its step if there are `numbers`, the outer layers' gradient, and W2's."""
    tile, count = shape.weight_gradient_tile, shape.networks
    statistics = means = dy  # Never read without LayerNorm.
    if shape.layer_norm:
        statistics, means = saved.statistics, (saved.slopes * dy[:, :, None]).sum(-1) / shape.second
    given: Any = inputs, (saved.hidden, statistics, means, dy)
    changed: Any
    middle_shape: tuple[int, ...]
    if numbers is None:
        changed, given, middle_shape = (), (state, (), *given), (count, shape.first, shape.second)
    else:
        changed, given, middle_shape = (state,), ((numbers,), *given), _UNUSED
    outputs, parts = [(count, shape.outer_size), middle_shape], _tiles(shape.first, tile.first)
    kernel = weights.weight_gradient
    changed, (outer, middle) = _launch(kernel, shape, tile, parts, changed, given, outputs)
    if shape.layer_norm and parts > 1:
        first, others = jnp.split(outer, [shape.outer_starts[2]], -1)
        rows = first.reshape(*first.shape[:-1], -1, shape.first)
        centred = rows - rows.mean(-1, keepdims=True)
        outer = jnp.concatenate([centred.reshape(first.shape), others], -1)
    return changed[0] if changed else state, outer, middle


def _launch(
    kernel: Any, shape: Shape, tile: Tile, parts: int, *arrays: Any, **constants: Any
) -> tuple[Any, Any]:
    constants |= {"S": shape, "T": tile}
    changed, inputs, outputs = arrays
    programs = shape.networks * parts
    return Launch(kernel, changed, inputs, outputs, constants, programs, tile.warps, tile.stages)()


def _ordered(networks: Networks) -> tuple[tuple[jax.Array, ...], ...]:
    return tuple(tuple(network[name] for name in LAYERS) for network in networks)


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)
