"""Frame stacking and action repeat: how an agent's steps are made from its environment's."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from ddpg_jax.backends.types import AnyArray
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import BoundedArraySpec, SpecTree


@dataclasses.dataclass(frozen=True)
class Framing:
    """The two fields of `Config` that a policy needs in order to play as it was trained.

    A frame is one observation of the environment. In a stack, each array has a new first axis with
    the oldest frame first, and an episode begins with copies of its first frame. Gymnasium's
    `FrameStackObservation` does the same.
    """

    frame_stack: int = 1
    action_repeat: int = 1

    def stacked_spec(self, frame_spec: SpecTree) -> SpecTree:
        """Returns the spec of the agent's observation, given that of the environment's."""

        def stacked(spec: BoundedArraySpec) -> BoundedArraySpec:
            shape = self.frame_stack, *spec.shape
            return type(spec)(shape, spec.dtype, spec.minimum, spec.maximum, spec.name)

        return frame_spec if self.frame_stack == 1 else jax.tree.map(stacked, frame_spec)


def stack(
    packing: Packing, frames: Sequence[Float[AnyArray, "*batch frame"]]
) -> Float[AnyArray, "*batch obs"]:
    """Joins flat frames, oldest first, into a flat observation. `packing` is that of one frame."""
    if len(frames) == 1:
        return frames[0]
    pieces = [packing.pieces(frame) for frame in frames]
    in_order = [of_frame[part] for part in packing.parts for of_frame in pieces]
    return frames[0].__array_namespace__().concatenate(in_order, -1)


def unstack(
    packing: Packing, obs: Float[AnyArray, "*batch obs"]
) -> list[Float[AnyArray, "*batch frame"]]:
    """Inverts `stack`."""
    xp, count = obs.__array_namespace__(), obs.shape[-1] // packing.size
    if count == 1:
        return [obs]
    ends = np.cumsum([part.size for part in packing.parts for _ in range(count)])
    pieces = xp.split(obs, ends[:-1], -1)
    return [xp.concatenate(pieces[i::count], -1) for i in range(count)]


def pushed(
    packing: Packing, obs: Float[AnyArray, "*batch obs"], frame: Float[AnyArray, "*batch frame"]
) -> Float[AnyArray, "*batch obs"]:
    """Returns a stack with `frame` as its newest, and without its oldest."""
    return stack(packing, [*unstack(packing, obs)[1:], frame])
