"""Finding a program's arrays, moving tiles of them, and multiplying tiles."""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def locate(parts: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """This program's member, network and part. Neighbours share a network, and so its cache lines.

    The grid has one axis, as the others end at 65,535.
    """
    program = tl.program_id(0)
    pair = (program // parts).to(tl.int64)
    return pair // S.networks, pair % S.networks, program % parts


@triton.jit
def leaf_of(networks: tl.tuple, network: tl.tensor, leaf: tl.constexpr) -> tl.tensor:
    """Each network has arrays of its own, which stacking would copy."""
    pointer = networks[0][leaf]
    for other in tl.static_range(1, len(networks)):
        pointer = tl.where(network == other, networks[other][leaf], pointer)
    return pointer


@triton.jit
def layers_of(
    networks: tl.tuple, member: tl.tensor, network: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Pointers to one network's `(W1, b1, W2, b2, W3, b3)`."""
    return (
        leaf_of(networks, network, 0) + member * (S.inputs * S.first),
        leaf_of(networks, network, 1) + member * S.first,
        leaf_of(networks, network, 2) + member * (S.first * S.second),
        leaf_of(networks, network, 3) + member * S.second,
        leaf_of(networks, network, 4) + member * (S.second * S.outputs),
        leaf_of(networks, network, 5) + member * S.outputs,
    )


@triton.jit
def inputs_of(inputs: tl.tuple, member: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Pointers to one member's first and last input arrays."""
    last: tl.constexpr = len(S.parts) - 1
    return (
        inputs[0] + member * (S.batch * S.parts[0]),
        inputs[last] + member * (S.batch * S.parts[last]),
    )


@triton.jit
def places(
    rows: tl.tensor, columns: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> tl.tuple:
    """A tile's offsets in a row-major matrix, and which of them are inside it."""
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return rows[:, None] * width + columns[None, :], inside


@triton.jit
def load(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """A tile, with zeros past the matrix's edges."""
    offsets, inside = places(rows, columns, height, width)
    return tl.load(matrix + offsets, inside, 0.0)


@triton.jit
def store(
    matrix: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Writes the part of a tile that is inside the matrix."""
    offsets, inside = places(rows, columns, height, width)
    tl.store(matrix + offsets, tile, inside)


@triton.jit
def load_row(vector: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Part of a vector as `[1, columns]`, with zeros past its end."""
    return tl.load(vector + columns, columns < width, 0.0)[None, :]


@triton.jit
def load_inputs(inputs: tl.tuple, rows: tl.tensor, i: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A tile of the input's parts side by side."""
    x = load(inputs[0], rows, i, S.batch, S.parts[0])
    if len(S.parts) == 2:
        offsets, inside = places(rows, i - S.parts[0], S.batch, S.parts[1])
        x += tl.load(inputs[1] + offsets, inside & (i[None, :] >= S.parts[0]), 0.0)
    return x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`total + a @ b`."""
    if S.operands == "float32":
        return tl.dot(a, b, total, input_precision="ieee")
    elif S.operands == "tf32":  # Tensor cores would cut the other bits off, which is biased.
        return tl.dot(_rounded(a, 11), _rounded(b, 11), total, input_precision="tf32")
    elif _IS_INTERPRETED:  # The interpreter cannot multiply bfloat16.
        return tl.dot(_rounded(a, 8), _rounded(b, 8), total)
    else:
        return tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)


@triton.jit
def _rounded(x: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """To the nearest number with so many significant bits.

    Half a unit is added as a float, since as an integer it would carry a card's NaN over to -0.
    """
    power_of_two = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
    x += power_of_two * (1 / (1 << bits))
    if _IS_INTERPRETED:  # Tensor cores cut the other bits off themselves.
        x = (x.to(tl.int32, bitcast=True) & -(1 << (24 - bits))).to(tl.float32, bitcast=True)
    return x
