"""The kernels' launches, with their arrays' shapes. Every array has a leading axis of members."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ddpg_jax.backends.kernels.device import adam, passes, weights
from ddpg_jax.backends.kernels.launch import Launch
from ddpg_jax.backends.kernels.shapes import (
    LAYERS,
    OUTER_BLOCK,
    OUTER_LAYERS,
    Inputs,
    Networks,
    Saved,
    Shape,
)
from ddpg_jax.backends.types import PyTree

# For an output that a kernel does not write in this use.
_UNUSED = (1,)


def forward(
    shape: Shape, saves: bool, networks: Networks, inputs: Inputs
) -> tuple[Float[Array, "members networks batch outputs"], Saved | None]:
    """Each network's outputs, and if it `saves`, what the gradient to the weights needs."""
    tile, count, batch = shape.forward_tile, shape.networks, shape.batch
    saves_norms = saves and shape.layer_norm
    _, (y, hidden, *norms) = Launch(
        passes.forward,
        inputs=(_ordered(networks), inputs),
        outputs=[
            (count, batch, shape.outputs),
            (count, batch, shape.second) if saves else _UNUSED,
            (count, 3, batch) if saves_norms else _UNUSED,
            (count, 2, batch, shape.outputs) if saves_norms else _UNUSED,
        ],
        constants={"S": shape, "T": tile, "saves": saves},
        programs=count * _tiles(batch, tile.rows),
        warps=tile.warps,
    )()
    if not saves:
        return y, None
    return y, Saved(hidden, *norms) if saves_norms else Saved(hidden, None, None)


def input_gradient(
    shape: Shape, skipped: int, networks: Networks, inputs: Inputs, dy: jax.Array | None
) -> tuple[jax.Array | None, Float[Array, "members networks batch width"]]:
    """The gradient to all but the first `skipped` inputs, given `dy` at the outputs.

    Without `dy` there is one output, and this returns it with its derivative.
    """
    tile, count, batch = shape.input_gradient_tile, shape.networks, shape.batch
    width = shape.inputs - skipped
    _, (y, dx) = Launch(
        passes.input_gradient,
        inputs=(_ordered(networks), inputs, () if dy is None else (dy,)),
        outputs=[(count, batch, 1) if dy is None else _UNUSED, (count, batch, width)],
        constants={"S": shape, "T": tile, "skipped": skipped},
        programs=count * _tiles(batch, tile.rows) * _tiles(width, tile.inputs),
        warps=tile.warps,
    )()
    return y if dy is None else None, dx


def weight_gradient(
    shape: Shape, networks: Networks, inputs: Inputs, saved: Saved, dy: jax.Array
) -> Networks:
    """The gradient to every weight and bias, given `dy` at the outputs."""
    given = (_ordered(networks),), (), inputs, _with_gradient(shape, saved, dy)
    middle_shape = shape.networks, shape.first, shape.second
    _, (outer, middle) = _backward(shape, (), given, middle_shape)
    parts = jnp.split(_centred(shape, outer), shape.outer_starts[1:], -1)
    leaves = {"W2": middle, **dict(zip(OUTER_LAYERS, parts, strict=True))}
    return tuple(
        {name: leaves[name][:, index].reshape(like.shape) for name, like in layers.items()}
        for index, layers in enumerate(networks)
    )


def step(
    shape: Shape,
    state: Sequence[Networks],
    numbers: jax.Array,
    inputs: Inputs,
    saved: Saved,
    dy: Float[Array, "members networks batch outputs"],
) -> list[Networks]:
    """Takes that gradient, an AdamW step and the Polyak update in one launch, in place.

    Args:
        state: The weights, Adam's two moments and, if they are to move, the targets.
        numbers: Each member's `StepNumbers`.
    """
    given = (numbers,), inputs, _with_gradient(shape, saved, dy)
    (new,), (outer, _) = _backward(shape, (tuple(map(_ordered, state)),), given, _UNUSED)
    state = _updated(state, LAYERS, new)
    if _backward_programs(shape) == 1:
        return state
    (new,), _ = Launch(
        adam.step_outer,
        changed=(tuple(_ordered(part, OUTER_LAYERS) for part in state),),
        inputs=(numbers, _centred(shape, outer)),
        constants={"S": shape},
        programs=shape.networks * _tiles(shape.outer_size, OUTER_BLOCK),
    )()
    return _updated(state, OUTER_LAYERS, new)


def _backward(
    shape: Shape, changed: PyTree, given: PyTree, middle_shape: tuple[int, ...]
) -> PyTree:
    return Launch(
        weights.weight_gradient,
        changed=changed,
        inputs=given,
        outputs=[(shape.networks, shape.outer_size), middle_shape],
        constants={"S": shape, "T": shape.weight_gradient_tile},
        programs=shape.networks * _backward_programs(shape),
        warps=shape.weight_gradient_tile.warps,
    )()


def _backward_programs(shape: Shape) -> int:
    """How many programs share each network's gradient."""
    return _tiles(shape.first, shape.weight_gradient_tile.first)


def _with_gradient(shape: Shape, saved: Saved, dy: jax.Array) -> tuple[jax.Array, ...]:
    """What `device/weights.py` calls `saved`."""
    if saved.statistics is None or saved.slopes is None:
        return saved.hidden, dy, dy, dy  # The middle two are never read.
    means = (saved.slopes * dy[:, :, None]).sum(-1) / shape.second
    return saved.hidden, saved.statistics, means, dy


def _centred(shape: Shape, outer: jax.Array) -> jax.Array:
    """Finishes the first LayerNorm's gradient, if no one program had a whole row of it."""
    if not shape.layer_norm or _backward_programs(shape) == 1:
        return outer
    first, others = jnp.split(outer, [shape.outer_starts[2]], -1)
    rows = first.reshape(*first.shape[:-1], -1, shape.first)
    centred = rows - rows.mean(-1, keepdims=True)
    return jnp.concatenate([centred.reshape(first.shape), others], -1)


def _ordered(networks: Networks, names: Sequence[str] = LAYERS) -> tuple[Inputs, ...]:
    return tuple(tuple(layers[name] for name in names) for layers in networks)


def _updated(state: Sequence[Networks], names: Sequence[str], new: PyTree) -> list[Networks]:
    """With the arrays of these names from `new`, which is `_ordered`."""

    def of_one(layers: dict[str, jax.Array], arrays: Sequence[jax.Array]) -> dict[str, jax.Array]:
        return layers | dict(zip(names, arrays, strict=True))

    return [tuple(map(of_one, old, own)) for old, own in zip(state, new, strict=True)]


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)
