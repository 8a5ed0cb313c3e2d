"""The gradient to the weights. A program takes some units of the first layer through the batch.

So it alone reads and writes those units' rows of W2, and can step them in place. `saved` is what
the forward pass saved, with the gradient at the outputs: `(hidden, statistics, means, dy)`.
"""

import triton
import triton.language as tl

from ddpg_jax.backends.kernels.device import adam
from ddpg_jax.backends.kernels.device.blocks import (
    dot,
    inputs_of,
    layers_of,
    load,
    load_inputs,
    locate,
    places,
    store,
)
from ddpg_jax.backends.kernels.device.layers import (
    first_alignment,
    first_backward,
    first_layer,
    head_backward,
    relu,
    second_norm_backward,
)


@triton.jit
def weight_gradient(
    state: tl.tuple,
    numbers: tl.tuple,
    inputs: tl.tuple,
    saved: tl.tuple,
    outer: tl.tensor,
    middle: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Writes W2's gradient to `middle`, and the other layers' to `outer`.

    If `state` has more than the weights, W2 takes its step instead, and so do the other layers if
    one program has the whole network. If it has not, the caller finishes LayerNorm's gradient by
    centring each row of W1's and b1's.
    """
    parts: tl.constexpr = (S.first + T.first - 1) // T.first
    member, network, part = locate(parts, S)
    pair, k = member * S.networks + network, part * T.first + tl.arange(0, T.first)
    layers, x = layers_of(state[0], member, network, S), inputs_of(inputs, member, S)
    own_saved = (
        saved[0] + pair * (S.batch * S.second),
        saved[1] + pair * (3 * S.batch * S.layer_norm),
        saved[2] + pair * (2 * S.batch * S.layer_norm),
        saved[3] + pair * (S.batch * S.outputs),
    )
    outer += pair * S.outer_size

    _first_gradients(outer, x, layers, own_saved, k, S, T)
    for turn in range(0, S.second, parts * T.second):  # The programs share these out.
        if turn + part * T.second < S.second:
            _last_gradients(outer, layers, own_saved, turn + part * T.second, S, T)

    for start in range(0, S.second, T.second):
        j = start + tl.arange(0, T.second)
        dw2 = _middle_gradient(x, layers, own_saved, k, j, S, T)
        if len(state) == 1:
            store(middle + pair * (S.first * S.second), dw2, k, j, S.first, S.second)
        else:
            adam.step_middle(state, dw2, k, j, numbers[0], member, network, S)
    if len(state) > 1 and parts == 1:  # The barrier in W2's step has made `outer` visible.
        for start in range(0, S.outer_size, adam.BLOCK):
            adam.step_outer_block(state, outer, start, numbers[0], member, network, S)


@triton.jit
def _first_gradients(
    outer: tl.tensor,
    x: tl.tuple,
    layers: tl.tuple,
    saved: tl.tuple,
    k: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Columns `k` of W1's and b1's, as one matrix. It is summed in memory, as it can be large."""
    for first_row in range(0, S.batch, T.rows):
        rows = first_row + tl.arange(0, T.rows)
        norms = _statistics(saved, rows, S)
        dh1 = tl.full((T.rows, T.first), 0, tl.float32)
        alignment = tl.full((T.rows, 1), 0, tl.float32)
        for start in range(0, S.second, T.second):
            j = start + tl.arange(0, T.second)
            z2, dz2 = _second_backward(layers, saved, rows, j, S, T)
            dh1 = dot(dz2, tl.trans(load(layers[2], k, j, S.first, S.second)), dh1, S)
            if S.layer_norm:
                alignment += first_alignment(dz2, z2, norms[2], layers, j, S)
        z1 = first_layer(x, layers, norms, rows, k, S, T)
        dz1 = first_backward(dh1, z1, norms[1], alignment, S)
        if S.layer_norm and S.first <= T.first:
            dz1 -= tl.sum(dz1, 1, keep_dims=True) * (1 / S.first)
        for start in range(0, S.inputs + 1, T.inputs):
            i = start + tl.arange(0, T.inputs)
            with_ones = tl.where(i[None, :] == S.inputs, 1.0, load_inputs(x, rows, i, S))
            at, inside = places(i, k, S.inputs + 1, S.first)
            so_far = tl.full((T.inputs, T.first), 0, tl.float32)
            if first_row > 0:
                so_far = tl.load(outer + at, inside, 0.0)
            total = dot(tl.trans(with_ones), dz1, so_far, S)
            tl.debug_barrier()  # Several threads may read a number that one of them writes.
            tl.store(outer + at, total, inside)
        tl.debug_barrier()


@triton.jit
def _middle_gradient(
    x: tl.tuple,
    layers: tl.tuple,
    saved: tl.tuple,
    k: tl.tensor,
    j: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """A tile of W2's: `[k, j]`."""
    dw2 = tl.full((T.first, T.second), 0, tl.float32)
    for first_row in range(0, S.batch, T.rows):
        rows = first_row + tl.arange(0, T.rows)
        h1 = relu(first_layer(x, layers, _statistics(saved, rows, S), rows, k, S, T))
        dw2 = dot(tl.trans(h1), _second_backward(layers, saved, rows, j, S, T)[1], dw2, S)
    return dw2


@triton.jit
def _last_gradients(
    outer: tl.tensor,
    layers: tl.tuple,
    saved: tl.tuple,
    first_unit: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Those of b2 and W3 for a tile of the second layer's units, and with the first tile b3's."""
    j = first_unit + tl.arange(0, T.second)
    for start in range(0, S.outputs, T.outputs):
        o = start + tl.arange(0, T.outputs)
        db2 = tl.full((T.second,), 0, tl.float32)
        dw3 = tl.full((T.second, T.outputs), 0, tl.float32)
        db3 = tl.full((T.outputs,), 0, tl.float32)
        for first_row in range(0, S.batch, T.rows):
            rows = first_row + tl.arange(0, T.rows)
            h2 = relu(load(saved[0], rows, j, S.batch, S.second))
            dy = load(saved[3], rows, o, S.batch, S.outputs)
            if S.outputs == 1:
                dw3 += tl.sum(h2 * dy, 0)[:, None]
            else:
                dw3 = dot(tl.trans(h2), dy, dw3, S)
            db3 += tl.sum(dy, 0)
            if start == 0:
                db2 += tl.sum(_second_backward(layers, saved, rows, j, S, T)[1], 0)
        if start == 0:
            tl.store(outer + S.outer_starts[2] + j, db2, j < S.second)
        store(outer + S.outer_starts[3], dw3, j, o, S.second, S.outputs)
        if first_unit == 0:
            tl.store(outer + S.outer_starts[4] + o, db3, o < S.outputs)


@triton.jit
def _second_backward(
    layers: tl.tuple,
    saved: tl.tuple,
    rows: tl.tensor,
    j: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """A tile of the second layer before its ReLU, and the gradient at its sums."""
    z2 = load(saved[0], rows, j, S.batch, S.second)
    dz2 = tl.where(z2 > 0, head_backward(saved[3], layers, rows, j, S, T), 0.0)
    if S.layer_norm:
        means = _column(saved[2], 0, rows, 0.0, S), _column(saved[2], 1, rows, 0.0, S)
        dz2 = second_norm_backward(dz2, z2, _statistics(saved, rows, S)[2], means, j, S)
    return z2, dz2


@triton.jit
def _statistics(saved: tl.tuple, rows: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """As `second_layer` gave them. Nothing uses them without LayerNorm."""
    if S.layer_norm:
        return (
            _column(saved[1], 0, rows, 0.0, S),
            _column(saved[1], 1, rows, 1.0, S),
            _column(saved[1], 2, rows, 1.0, S),
        )
    else:
        return rows, rows, rows


@triton.jit
def _column(
    vectors: tl.tensor, n: tl.constexpr, rows: tl.tensor, padding: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    return tl.load(vectors + n * S.batch + rows, rows < S.batch, padding)[:, None]
