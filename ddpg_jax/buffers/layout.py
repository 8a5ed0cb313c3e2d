"""How a replay buffer stores observations: whole in each row, or each once in its own dtype."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from ddpg_jax.config.config import Config
from ddpg_jax.spaces.packing import Packing, Part

# Frames as they are stored: the array `FLOATS`, and one for each narrow part, by its path.
type Stored = dict[str, Shaped[Array, "*batch _"]]
FLOATS = "floats"
# The relative error of bfloat16, with a margin.
ROUNDING = 0.01

# Up to this many numbers, one wide row is faster to read than two, and its memory matters little.
_LARGEST_PACKED = 16
# Final observations then add a sixteenth to the memory of the others.
_USUAL_EPISODE_LENGTH = 16
# So that a small buffer keeps every final observation.
_FEWEST_EPISODES = 256
# A row names its episode's slot with a float32.
_MOST_SLOTS = 2**24


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static description of a replay buffer.

    Attributes:
        observations: The packing of the agent's observation.
        frames: The packing of one of its frames.
        action_size: The length of a flat action.
        episode_length: There is room for the ends of episodes that are this long on average.
        is_packed: Whether a row holds both its observation and the next, in float32.
        has_hindsight: Whether samples need to find the ends of their episodes.
    """

    observations: Packing
    frames: Packing
    action_size: int
    episode_length: int = 1
    is_packed: bool = True
    has_hindsight: bool = False

    @classmethod
    def of(
        cls, config: Config, observations: Packing, frames: Packing, actions: Packing, limit: int
    ) -> Self:
        """Chooses the layout for a run, whose episodes last at most `limit` steps."""
        # The built-in losses never use the observation after a termination, but these may.
        custom = config.actor_loss, config.critic_loss, config.update, config.after_update
        has_hindsight, length = config.hindsight is not None, min(_USUAL_EPISODE_LENGTH, limit)
        is_small = frames.size <= _LARGEST_PACKED
        if is_small or ((any(custom) or has_hindsight) and not frames.images):
            length = 1
        length = config.mean_episode_length or length
        saves_nothing = length == 1 and not narrow_parts(frames)
        is_packed = observations == frames and (is_small or saves_nothing)
        return cls(observations, frames, actions.size, length, is_packed, has_hindsight)

    @classmethod
    def for_any_transitions(cls, config: Config, observations: Packing, actions: Packing) -> Self:
        """Returns a layout that has room for every final observation, and knows of no frames."""
        is_packed, has_hindsight = not observations.images, config.hindsight is not None
        return cls(observations, observations, actions.size, 1, is_packed, has_hindsight)

    @property
    def frame_stack(self) -> int:
        return self.observations.size // self.frames.size

    def as_packed(self) -> Self:
        """Returns the layout of packed rows, and nothing else, for the same transitions."""
        return type(self)(self.observations, self.observations, self.action_size)

    @property
    def has_episodes(self) -> bool:
        """Whether the buffer has a table of its episodes' ends."""
        return self.has_hindsight or not self.is_packed

    @functools.cached_property
    def columns(self) -> dict[str, slice]:
        """Where each field lies in a float32 row."""
        floats = sum(part.size for part in self.frames.parts if part not in self._narrow_parts)
        widths = {"obs": floats, "action": self.action_size, "reward": 1, "outcome": 1}
        if self.is_packed:
            widths["next_obs"] = floats
        if self.has_episodes:
            widths["slot"] = 1
        if self.frame_stack > 1:
            widths["earlier_frames"] = 1
        ends = np.cumsum(list(widths.values())).tolist()
        return {k: slice(end - widths[k], end) for k, end in zip(widths, ends, strict=True)}

    def rows(self, fields: Mapping[str, Array]) -> Float[Array, "rows width"]:
        """Joins fields, by the names of `columns`, into float32 rows."""
        columns = [jnp.float32(fields[name]) for name in self.columns]
        return jnp.concatenate([x[:, None] if x.ndim == 1 else x for x in columns], 1)

    def slots(self, capacity: int, num_envs: int) -> int:
        """Returns how many of each environment's latest episodes the table has room for."""
        steps = capacity // num_envs
        wanted = max(-(-steps // self.episode_length), _FEWEST_EPISODES // num_envs)
        # The frames of one stack must never span two episodes that have the same slot.
        return min(max(min(wanted, steps), self.frame_stack) + 1, _MOST_SLOTS)

    def stored(self, frame: Float[Array, "*batch frame"]) -> Stored:
        """Converts flat frames to the dtypes that they are stored in."""
        if not self._narrow_parts:
            return {FLOATS: frame}
        pieces, stored = self.frames.pieces(frame), {}
        for part in self._narrow_parts:
            values = part.unflat(pieces.pop(part))
            stored[part.path] = values.reshape(*frame.shape[:-1], math.prod(part.shape))
        return stored | {FLOATS: jnp.concatenate([frame[..., :0], *pieces.values()], -1)}

    def restored(self, stored: Stored) -> Float[Array, "*batch frame"]:
        """Inverts `stored`."""
        if not self._narrow_parts:
            return stored[FLOATS]
        wide = [part for part in self.frames.parts if part not in self._narrow_parts]
        pieces = self.frames.only(wide).pieces(stored[FLOATS]) if wide else {}
        for part in self._narrow_parts:
            values = stored[part.path].astype(part.read_as)
            pieces[part] = part.choices.one_hot(values) if part.choices else values
        return jnp.concatenate([pieces[part] for part in self.frames.parts], -1)

    def can_store(self, frame: Float[Array, "*batch frame"]) -> Bool[Array, "*batch"]:
        """Whether frames have only values that their declared dtypes can hold, up to rounding."""
        error = abs(self.restored(self.stored(frame)) - frame)
        return (error <= ROUNDING * (1 + abs(frame))).all(-1)

    def zeros(self, count: int) -> Stored:
        """Allocates room for `count` frames."""
        frames = jax.ShapeDtypeStruct((count, self.frames.size), jnp.float32)
        shapes = jax.eval_shape(self.stored, frames)
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()}

    @functools.cached_property
    def _narrow_parts(self) -> tuple[Part, ...]:
        return () if self.is_packed else narrow_parts(self.frames)


def narrow_parts(frames: Packing) -> tuple[Part, ...]:
    """Returns the parts of a large observation that take less room in their own dtype."""
    parts = frames.parts if frames.size > _LARGEST_PACKED else ()
    return tuple(part for part in parts if part.choices or part.dtype.itemsize < 4)
