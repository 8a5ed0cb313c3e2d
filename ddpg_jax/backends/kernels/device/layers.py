"""A tile of each layer, forwards and backwards. The kernels are loops around these."""

import triton
import triton.language as tl

from ddpg_jax.backends.kernels.device.blocks import dot, load, load_inputs, load_row

_EPSILON = tl.constexpr(1e-6)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    """A ReLU that keeps a NaN, so that divergence shows."""
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def first_sums(
    inputs: tl.tuple,
    layers: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """`x @ W1 + b1`: `[rows, k]`."""
    sums = tl.full((T.rows, T.first), 0, tl.float32)
    for start in range(0, S.inputs, T.inputs):
        i = start + tl.arange(0, T.inputs)
        x = load_inputs(inputs, rows, i, S)
        sums = dot(x, load(layers[0], i, k, S.inputs, S.first), sums, S)
    return sums + load_row(layers[1], k, S.first)


@triton.jit
def first_statistics(
    inputs: tl.tuple, layers: tl.tuple, rows: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """LayerNorm's mean and inverse deviation for the first layer: each `[rows, 1]`."""
    total = tl.full((T.rows, 1), 0, tl.float32)
    squares = tl.full((T.rows, 1), 0, tl.float32)
    if S.layer_norm:
        for start in range(0, S.first, T.first):
            sums = first_sums(inputs, layers, rows, start + tl.arange(0, T.first), S, T)
            total += tl.sum(sums, 1, keep_dims=True)
            squares += tl.sum(sums * sums, 1, keep_dims=True)
    mean = total * (1 / S.first)
    return mean, tl.rsqrt(relu(squares * (1 / S.first) - mean * mean) + _EPSILON)


@triton.jit
def first_layer(
    inputs: tl.tuple,
    layers: tl.tuple,
    statistics: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Before its ReLU: `[rows, k]`."""
    z1 = first_sums(inputs, layers, rows, k, S, T)
    if S.layer_norm:
        z1 = tl.where(k[None, :] < S.first, (z1 - statistics[0]) * statistics[1], 0.0)
    return z1


@triton.jit
def second_layer(
    inputs: tl.tuple, layers: tl.tuple, rows: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """All of it before its ReLU, `[rows, j]`, and LayerNorm's statistics.

    Those are the first layer's mean and inverse deviation, and the second's inverse deviation.
    """
    j = tl.arange(0, T.second)
    mean, scale = first_statistics(inputs, layers, rows, S, T)
    z2 = tl.full((T.rows, T.second), 0, tl.float32)
    for start in range(0, S.first, T.first):
        k = start + tl.arange(0, T.first)
        z1 = first_layer(inputs, layers, (mean, scale), rows, k, S, T)
        z2 = dot(relu(z1), load(layers[2], k, j, S.first, S.second), z2, S)
    z2 += load_row(layers[3], j, S.second)
    second_scale = scale
    if S.layer_norm:
        z2 -= tl.sum(z2, 1, keep_dims=True) * (1 / S.second)
        z2 = tl.where(j[None, :] < S.second, z2, 0.0)
        second_scale = tl.rsqrt(tl.sum(z2 * z2, 1, keep_dims=True) * (1 / S.second) + _EPSILON)
        z2 *= second_scale
    return z2, (mean, scale, second_scale)


@triton.jit
def head(
    h2: tl.tensor, layers: tl.tuple, o: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """`h2 @ W3` for the whole second layer: `[rows, o]`."""
    j = tl.arange(0, T.second)
    if S.outputs == 1:
        return tl.sum(h2 * load_row(layers[4], j, S.second), 1, keep_dims=True)
    else:
        zeros = tl.full((T.rows, T.outputs), 0, tl.float32)
        return dot(h2, load(layers[4], j, o, S.second, S.outputs), zeros, S)


@triton.jit
def head_backward(
    dy: tl.tensor, layers: tl.tuple, rows: tl.tensor, j: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """`dy @ W3.T`: `[rows, j]`."""
    if S.outputs == 1:
        return load(dy, rows, tl.arange(0, 1), S.batch, 1) * load_row(layers[4], j, S.second)
    else:
        dh2 = tl.full((T.rows, T.second), 0, tl.float32)
        for start in range(0, S.outputs, T.outputs):
            o = start + tl.arange(0, T.outputs)
            w3 = load(layers[4], j, o, S.second, S.outputs)
            dh2 = dot(load(dy, rows, o, S.batch, S.outputs), tl.trans(w3), dh2, S)
        return dh2


@triton.jit
def second_norm_backward(
    gradient: tl.tensor,
    z2: tl.tensor,
    scale: tl.tensor,
    means: tl.tuple,
    j: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Through LayerNorm. `means` are those of `gradient` and `gradient * z2` over a whole row."""
    return tl.where(j[None, :] < S.second, scale * (gradient - means[0] - z2 * means[1]), 0.0)


@triton.jit
def first_alignment(
    dz2: tl.tensor, z2: tl.tensor, scale: tl.tensor, layers: tl.tuple, j: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """These columns' share of `mean(dh1 * h1)`, which the first LayerNorm's gradient needs.

    That sum equals `sum(dz2 * (h1 @ W2))`, so it takes no pass over the first layer.
    """
    product = z2 * (1 / scale) - load_row(layers[3], j, S.second)
    return tl.sum(dz2 * product, 1, keep_dims=True) * (1 / S.first)


@triton.jit
def first_backward(
    dh1: tl.tensor, z1: tl.tensor, scale: tl.tensor, alignment: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The gradient at the first layer's sums, from which LayerNorm has yet to take a row's mean."""
    dz1 = tl.where(z1 > 0, dh1, 0.0)
    if S.layer_norm:
        dz1 = scale * (dz1 - z1 * alignment)
    return dz1
