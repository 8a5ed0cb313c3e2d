"""AdamW and the Polyak update of the target network, in place, as a kernel's epilogue.

`state` is the weights, Adam's two moments and, if they move, the targets: each a `networks`.
`numbers` is one member's `StepNumbers`.
"""

import triton
import triton.language as tl

from ddpg_jax.backends.kernels import shapes
from ddpg_jax.backends.kernels.device.blocks import leaf_of, locate, places

_FIRST_DECAY, _SECOND_DECAY = map(tl.constexpr, shapes.ADAM_DECAYS)
_EPSILON = tl.constexpr(shapes.ADAM_EPSILON)
_NUMBERS = tl.constexpr(len(shapes.StepNumbers._fields))
BLOCK = tl.constexpr(shapes.OUTER_BLOCK)


@triton.jit
def _step(
    pointers: tl.tuple,
    inside: tl.tensor,
    gradient: tl.tensor,
    numbers: tl.tensor,
    member: tl.tensor,
    has_target: tl.constexpr,
) -> None:
    """`pointers` are those of some weights, their moments and, if `has_target`, their targets."""
    numbers += member * _NUMBERS
    rate, decay, tau = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    first_correction, second_correction = tl.load(numbers + 3), tl.load(numbers + 4)
    inside &= tl.broadcast_to(tl.load(numbers + 5), inside.shape) != 0

    weights = tl.load(pointers[0], inside, 0.0)
    mean = _FIRST_DECAY * tl.load(pointers[1], inside, 0.0) + (1 - _FIRST_DECAY) * gradient
    square = tl.load(pointers[2], inside, 0.0)
    square = _SECOND_DECAY * square + (1 - _SECOND_DECAY) * (gradient * gradient)
    direction = mean * first_correction / (tl.sqrt(square * second_correction) + _EPSILON)
    weights -= rate * (direction + decay * weights)
    if has_target:
        target = tau * weights + (1 - tau) * tl.load(pointers[3], inside, 0.0)
    tl.debug_barrier()  # Every thread has read the old values, here and in the passes before.
    tl.store(pointers[0], weights, inside)
    tl.store(pointers[1], mean, inside)
    tl.store(pointers[2], square, inside)
    if has_target:
        tl.store(pointers[3], target, inside)


@triton.jit
def step_middle(
    state: tl.tuple,
    gradient: tl.tensor,
    k: tl.tensor,
    j: tl.tensor,
    numbers: tl.tensor,
    member: tl.tensor,
    network: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Steps a tile of W2."""
    at, inside = places(k, j, S.first, S.second)
    start = member * (S.first * S.second)
    pointers = (
        leaf_of(state[0], network, 2) + start + at,
        leaf_of(state[1], network, 2) + start + at,
        leaf_of(state[2], network, 2) + start + at,
        leaf_of(state[len(state) - 1], network, 2) + start + at,
    )
    _step(pointers, inside, gradient, numbers, member, len(state) == 4)


@triton.jit
def step_outer_block(
    state: tl.tuple,
    gradients: tl.tensor,
    start: tl.tensor,
    numbers: tl.tensor,
    member: tl.tensor,
    network: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Steps a block of W1, b1, b2, W3 and b3, taken as one array so that their loads overlap."""
    index = start + tl.arange(0, BLOCK)
    pointers = (
        _outer_pointers(state[0], index, member, network, S),
        _outer_pointers(state[1], index, member, network, S),
        _outer_pointers(state[2], index, member, network, S),
        _outer_pointers(state[len(state) - 1], index, member, network, S),
    )
    inside = index < S.outer_size
    gradient = tl.load(gradients + index, inside, 0.0)
    _step(pointers, inside, gradient, numbers, member, len(state) == 4)


@triton.jit
def _outer_pointers(
    networks: tl.tuple, index: tl.tensor, member: tl.tensor, network: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Each network's outer layers are its first two arrays and its last three."""
    middle: tl.constexpr = len(networks[0]) - 5  # 1 if W2 lies between them.
    pointers = leaf_of(networks, network, 0) + member * S.outer_sizes[0] + index
    for n in tl.static_range(1, 5):
        leaf = leaf_of(networks, network, n if n < 2 else n + middle)
        own = leaf + member * S.outer_sizes[n] + (index - S.outer_starts[n])
        pointers = tl.where(index < S.outer_starts[n], pointers, own)
    return pointers


@triton.jit
def step_outer(state: tl.tuple, numbers: tl.tensor, gradients: tl.tensor, S: tl.constexpr) -> None:
    """For networks whose gradient took several programs, which all read these layers.

    Its `state` leaves W2 out.
    """
    member, network, part = locate((S.outer_size + BLOCK - 1) // BLOCK, S)
    gradients += (member * S.networks + network) * S.outer_size
    step_outer_block(state, gradients, part * BLOCK, numbers, member, network, S)
