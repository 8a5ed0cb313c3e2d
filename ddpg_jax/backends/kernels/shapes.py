"""The sizes that the kernels take, and the tiles into which they cut their work."""

import dataclasses
import itertools
import math
from typing import Literal, NamedTuple

import jax

from ddpg_jax.backends.types import Scalar

LAYERS = ("W1", "b1", "W2", "b2", "W3", "b3")
OUTER_LAYERS = ("W1", "b1", "b2", "W3", "b3")
# Each network's arrays by those names, and the one or two arrays that make their input.
type Networks = tuple[dict[str, jax.Array], ...]
type Inputs = tuple[jax.Array, ...]

Operands = Literal["tf32", "float32", "bfloat16"]
TileSize = Literal["small", "medium", "large"]

# A row of the second hidden layer must fit in registers.
WIDEST = 512
# A launch takes 24 pointers for each, and CUDA allows 4 kB of arguments.
MOST_NETWORKS = 16
# Offsets within one member's array are int32.
MOST_ROWS = 2**21
# Tensor cores multiply nothing smaller.
_SMALLEST = 16
# Numbers of the outer layers that a program steps at once.
OUTER_BLOCK = 512

# optax's defaults.
ADAM_DECAYS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


class Tiling(NamedTuple):
    """The size of each kernel's tiles.

    Small tiles spread a few members over more cores, and large ones read less. Medium ones fit the
    shared memory of every card from compute capability 8.0 on.
    """

    forward: TileSize = "medium"
    input_gradient: TileSize = "medium"
    weight_gradient: TileSize = "medium"


class Saved(NamedTuple):
    """What a forward pass keeps for the gradient to the weights. Two are for LayerNorm alone.

    Attributes:
        hidden: The second layer before its ReLU, `[networks, batch, second]`.
        statistics: The first layer's mean, and both inverse deviations: `[networks, 3, batch]`.
        slopes: `(hidden > 0) @ W3` and `relu(hidden) @ W3`, `[networks, 2, batch, outputs]`. With
            the outputs' gradient, these give the two sums over a row that LayerNorm's takes.
    """

    hidden: jax.Array
    statistics: jax.Array | None
    slopes: jax.Array | None


class StepNumbers(NamedTuple):
    """What an optimiser step reads for each member, in this order.

    Attributes:
        first_correction: The factor that corrects the bias of Adam's first moment.
        is_taken: If 0, nothing is changed.
    """

    rate: Scalar
    decay: Scalar
    tau: Scalar
    first_correction: Scalar
    second_correction: Scalar
    is_taken: Scalar


@dataclasses.dataclass(frozen=True)
class Tile:
    """How much of each axis a program takes at once, and with how many warps."""

    rows: int
    inputs: int
    first: int
    second: int
    outputs: int
    warps: int


@dataclasses.dataclass(frozen=True)
class Shape:
    """One or more networks of the same sizes, applied to the same batch.

    Attributes:
        parts: The widths of the one or two arrays that are joined to make the input.
        operands: What a matmul's inputs are rounded to. Its sums are float32.
    """

    batch: int
    parts: tuple[int, ...]
    first: int
    second: int
    outputs: int
    layer_norm: bool
    networks: int
    operands: Operands
    tiling: Tiling

    @property
    def inputs(self) -> int:
        return sum(self.parts)

    @property
    def outer_sizes(self) -> tuple[int, ...]:
        """Of the outer layers' arrays, whose gradients lie end to end in one."""
        first, second, outputs = self.first, self.second, self.outputs
        return self.inputs * first, first, second, second * outputs, outputs

    @property
    def outer_starts(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate(self.outer_sizes[:-1], initial=0))

    @property
    def outer_size(self) -> int:
        return sum(self.outer_sizes)

    @property
    def forward_tile(self) -> Tile:
        most = {"small": (32, 2**12), "medium": (64, 2**14), "large": (128, 2**15)}
        return self._row_tile(*most[self.tiling.forward])

    @property
    def input_gradient_tile(self) -> Tile:
        most = {"small": (32, 2**12), "medium": (64, 2**13), "large": (128, 2**14)}
        return self._row_tile(*most[self.tiling.input_gradient])

    @property
    def weight_gradient_tile(self) -> Tile:
        rows, first, second, warps = {
            "small": (64, 16, 64, 4),
            "medium": (32, 64, 64, 4),
            "large": (64, 128, 64, 8),
        }[self.tiling.weight_gradient]
        if self.operands == "float32":
            rows, second, warps = rows // 2, second // 2, 8
        return self._tile(rows, first, _within(self.second, second), warps)

    def _row_tile(self, rows: int, numbers: int) -> Tile:
        """At most so many rows, and so many numbers, of the whole second layer."""
        second = _padded(self.second)
        rows = _within(self.batch, min(rows, numbers // second))
        warps = 8 if rows * second > 2**13 or second > 128 else 4
        first = min(64, 2**13 // second)
        if self.operands == "float32":
            rows, first, warps = rows // 2, _SMALLEST, 8
        return self._tile(rows, first, second, warps)

    def _tile(self, rows: int, first: int, second: int, warps: int) -> Tile:
        rows, first = _within(self.batch, rows), _within(self.first, first)
        outputs = 1 if self.outputs == 1 else _SMALLEST
        return Tile(rows, _within(self.inputs + 1, 32), first, second, outputs, warps)


def covered(
    networks: Networks, inputs: Inputs, layer_norm: bool, operands: Operands, tiling: Tiling
) -> Shape | None:
    """Their shape if the kernels take it. All is checked here, as a kernel trusts its pointers."""
    if any(layers.keys() != set(LAYERS) for layers in networks):
        return None
    leading, parts = inputs[0].shape[:-1], tuple(x.shape[-1] for x in inputs)
    first, second, outputs = (networks[0][name].size for name in LAYERS[1::2])
    sizes = [(sum(parts), first), (first,), (first, second), (second,), (second, outputs)]
    expected = dict(zip(LAYERS, [*sizes, (outputs,)], strict=True))
    fits = all(x.shape[:-1] == leading for x in inputs) and all(
        (x.shape, x.dtype) == (expected[name], "float32")
        for layers in networks
        for name, x in layers.items()
    )
    batch, widest = math.prod(leading), max(sum(parts), first, second, outputs)
    if fits and widest <= WIDEST and 0 < batch <= MOST_ROWS and len(networks) <= MOST_NETWORKS:
        count = len(networks)
        return Shape(batch, parts, first, second, outputs, layer_norm, count, operands, tiling)
    return None


def _padded(size: int) -> int:
    return max(2 ** math.ceil(math.log2(size)), _SMALLEST)


def _within(size: int, most: int) -> int:
    return max(min(_padded(size), most), _SMALLEST)
