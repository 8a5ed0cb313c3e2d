"""The forward pass and the gradient to the inputs. A program takes some rows through a network."""

import triton
import triton.language as tl

from ddpg_jax.backends.kernels.device.blocks import (
    dot,
    inputs_of,
    layers_of,
    load,
    load_row,
    locate,
    store,
)
from ddpg_jax.backends.kernels.device.layers import (
    first_alignment,
    first_backward,
    first_layer,
    head,
    head_backward,
    relu,
    second_layer,
    second_norm_backward,
)


@triton.jit
def forward(
    networks: tl.tuple,
    inputs: tl.tuple,
    y: tl.tensor,
    hidden: tl.tensor,
    statistics: tl.tensor,
    slopes: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    saves: tl.constexpr,
) -> None:
    """Writes `y` `[networks, batch, outputs]`, and if it `saves`, what `Saved` describes."""
    member, network, part = locate((S.batch + T.rows - 1) // T.rows, S)
    pair, rows = member * S.networks + network, part * T.rows + tl.arange(0, T.rows)
    layers = layers_of(networks, member, network, S)
    z2, norms = second_layer(inputs_of(inputs, member, S), layers, rows, S, T)
    size: tl.constexpr = S.batch * S.outputs
    for start in range(0, S.outputs, T.outputs):
        o = start + tl.arange(0, T.outputs)
        product = head(relu(z2), layers, o, S, T)
        output = product + load_row(layers[5], o, S.outputs)
        store(y + pair * size, output, rows, o, S.batch, S.outputs)
        if saves and S.layer_norm:
            store(slopes + (2 * pair + 1) * size, product, rows, o, S.batch, S.outputs)
    if saves:
        j = tl.arange(0, T.second)
        store(hidden + pair * (S.batch * S.second), z2, rows, j, S.batch, S.second)
    if saves and S.layer_norm:
        for start in range(0, S.outputs, T.outputs):
            o = start + tl.arange(0, T.outputs)
            active = head(tl.where(z2 > 0, 1.0, 0.0), layers, o, S, T)
            store(slopes + 2 * pair * size, active, rows, o, S.batch, S.outputs)
        for n in tl.static_range(3):
            store(
                statistics + (3 * pair + n) * S.batch, norms[n], rows, tl.arange(0, 1), S.batch, 1
            )


@triton.jit
def input_gradient(
    networks: tl.tuple,
    inputs: tl.tuple,
    dy: tl.tuple,
    y: tl.tensor,
    dx: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    skipped: tl.constexpr,
) -> None:
    """Writes `dx` `[networks, batch, inputs - skipped]`, for all but the first `skipped` inputs.

    It repeats the forward pass, which costs less than reading a hidden layer from memory. If `dy`
    is empty, there is one output: it goes to `y`, and `dx` is its derivative.
    """
    width: tl.constexpr = S.inputs - skipped
    column_tiles: tl.constexpr = (width + T.inputs - 1) // T.inputs
    member, network, part = locate((S.batch + T.rows - 1) // T.rows * column_tiles, S)
    pair, j = member * S.networks + network, tl.arange(0, T.second)
    rows = part // column_tiles * T.rows + tl.arange(0, T.rows)
    columns = part % column_tiles * T.inputs + tl.arange(0, T.inputs)
    layers, x = layers_of(networks, member, network, S), inputs_of(inputs, member, S)
    z2, norms = second_layer(x, layers, rows, S, T)

    if len(dy) == 0:
        o = tl.arange(0, 1)
        if part % column_tiles == 0:
            output = head(relu(z2), layers, o, S, T) + load_row(layers[5], o, 1)
            store(y + pair * S.batch, output, rows, o, S.batch, 1)
        dh2 = load_row(layers[4], j, S.second)
    else:
        dh2 = head_backward(dy[0] + pair * (S.batch * S.outputs), layers, rows, j, S, T)
    dz2, alignment = tl.where(z2 > 0, dh2, 0.0), norms[0]
    if S.layer_norm:
        mean = tl.sum(dz2, 1, keep_dims=True) * (1 / S.second)
        along = tl.sum(dz2 * z2, 1, keep_dims=True) * (1 / S.second)
        dz2 = second_norm_backward(dz2, z2, norms[2], (mean, along), j, S)
        alignment = first_alignment(dz2, z2, norms[2], layers, j, S)

    gradient = tl.full((T.rows, T.inputs), 0, tl.float32)
    dz1_total = tl.full((T.rows, 1), 0, tl.float32)
    w1_total = tl.full((T.inputs,), 0, tl.float32)
    for start in range(0, S.first, T.first):
        k = start + tl.arange(0, T.first)
        w2 = load(layers[2], k, j, S.first, S.second)
        dh1 = dot(dz2, tl.trans(w2), tl.full((T.rows, T.first), 0, tl.float32), S)
        z1 = first_layer(x, layers, norms, rows, k, S, T)
        dz1 = first_backward(dh1, z1, norms[1], alignment, S)
        w1 = load(layers[0], skipped + columns, k, S.inputs, S.first)
        gradient = dot(dz1, tl.trans(w1), gradient, S)
        if S.layer_norm:
            dz1_total += tl.sum(dz1, 1, keep_dims=True)
            w1_total += tl.sum(w1, 1)
    if S.layer_norm:  # As if each row's mean had been taken from dz1.
        gradient -= dz1_total * (1 / S.first) * w1_total[None, :]
    store(dx + pair * (S.batch * width), gradient, rows, columns, S.batch, width)
