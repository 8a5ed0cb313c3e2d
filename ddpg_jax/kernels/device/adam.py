"""AdamW and the Polyak update of the target network, in place, as a kernel's epilogue.

`state` is the weights, Adam's two moments and, if they move, the targets: each a `networks`.
`numbers` is one member's `StepNumbers`.
"""

import triton
import triton.language as tl

from ddpg_jax.kernels import shapes
from ddpg_jax.kernels.device.blocks import layers_of, locate

_FIRST_DECAY, _SECOND_DECAY = map(tl.constexpr, shapes.ADAM_DECAYS)
_EPSILON = tl.constexpr(shapes.ADAM_EPSILON)
_NUMBERS = tl.constexpr(len(shapes.StepNumbers._fields))
BLOCK = tl.constexpr(shapes.OUTER_BLOCK)


@triton.jit
def step(
    pointers: tl.tuple,
    inside: tl.tensor,
    gradient: tl.tensor,
    numbers: tl.tensor,
    member: tl.tensor,
    has_target: tl.constexpr,
) -> None:
    """`pointers` are those of some weights, their moments and their targets."""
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
def state_of(state: tl.tuple, member: tl.tensor, network: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """One network's `layers` in each part of `state`. With no target, the last is never used."""
    return (
        layers_of(state[0], member, network, S),
        layers_of(state[1], member, network, S),
        layers_of(state[2], member, network, S),
        layers_of(state[len(state) - 1], member, network, S),
    )


@triton.jit
def step_outer_block(
    own: tl.tuple,
    gradients: tl.tensor,
    start: tl.tensor,
    numbers: tl.tensor,
    member: tl.tensor,
    has_target: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Steps a block of W1, b1, b2, W3 and b3, taken as one array so that their loads overlap."""
    index = start + tl.arange(0, BLOCK)
    pointers = (
        _outer_pointers(own[0], index, S),
        _outer_pointers(own[1], index, S),
        _outer_pointers(own[2], index, S),
        _outer_pointers(own[3], index, S),
    )
    inside = index < S.outer_size
    step(pointers, inside, tl.load(gradients + index, inside, 0.0), numbers, member, has_target)


@triton.jit
def _outer_pointers(layers: tl.tuple, index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    pointers = layers[0] + index
    for n in tl.static_range(1, 5):
        leaf = layers[n + (n > 1)]  # W2 is not among them.
        pointers = tl.where(index < S.outer_starts[n], pointers, leaf + (index - S.outer_starts[n]))
    return pointers


@triton.jit
def step_outer(state: tl.tuple, numbers: tl.tensor, gradients: tl.tensor, S: tl.constexpr) -> None:
    """For networks whose gradient took several programs, which all read these layers."""
    member, network, part = locate((S.outer_size + BLOCK - 1) // BLOCK, S)
    gradients += (member * S.networks + network) * S.outer_size
    own = state_of(state, member, network, S)
    step_outer_block(own, gradients, part * BLOCK, numbers, member, len(state) == 4, S)
