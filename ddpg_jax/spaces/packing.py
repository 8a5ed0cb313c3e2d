"""Converting between an environment's arrays and the flat float32 vectors that networks see."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Real

from ddpg_jax.backends.types import AnyArray, PyTree
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.choices import Choices
from ddpg_jax.spaces.specs import BoundedArraySpec, DiscreteSpec, SpecTree, is_float, raveled_bounds

# MuJoCo Playground's key for what a simulator knows, and a real robot's sensors would not.
PRIVILEGED = "privileged_state"
EVERY_KEY = "*"
# The encoder's convolutions leave nothing of a smaller one.
SMALLEST_IMAGE = 16
# Libraries write "unbounded" as float32's largest value, or as a half or so of it.
_LARGEST_BOUND = 1e30
# MuJoCo's mjMAXVAL, which dm_control gives an actuator that has no control range.
_MUJOCO_UNBOUNDED = 1e10


@dataclasses.dataclass(frozen=True)
class Part:
    """One array of an observation or an action.

    Attributes:
        path: Where it is in the pytree, as in `observation['lidar']`.
        shape: Its declared shape.
        dtype: Its declared dtype.
        choices: The values of a discrete array, which is packed one-hot. None for any other.
    """

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    choices: Choices | None = None

    @classmethod
    def of(cls, path: str, spec: BoundedArraySpec, is_discrete: bool) -> Self:
        """Describes the array that a spec declares at `path`."""
        return cls(path, spec.shape, spec.dtype, Choices.of(path, spec) if is_discrete else None)

    @property
    def size(self) -> int:
        """The length of its flat vector."""
        return self.choices.size if self.choices else math.prod(self.shape)

    @property
    def image_axes(self) -> tuple[int, int] | None:
        """The axes of its height and width, if it is an image: bytes with two long axes in a row.

        Any other axes, such as those of colours and of stacked frames, are channels.
        """
        sides = {axis: min(pair) for axis, pair in enumerate(itertools.pairwise(self.shape))}
        if (
            self.dtype != np.uint8
            or self.choices
            or max(sides.values(), default=0) < SMALLEST_IMAGE
        ):
            return None
        first = max(sides, key=sides.__getitem__)
        return first, first + 1

    @property
    def read_as(self) -> DTypeLike:
        """The dtype to convert it to before packing. Float32 would round a large discrete value."""
        return np.int32 if self.choices else np.float32

    def check_shape(self, shape: tuple[int, ...], leading: tuple[int, ...] = ()) -> None:
        """Raises an `InputError` unless `shape` is the declared one, after the `leading` axes."""
        if shape != (*leading, *self.shape):
            axes = f" after the leading axes {leading}" if leading else ""
            raise InputError(
                f"{self.path} is declared with shape {self.shape}{axes}, but has shape {shape}."
            )

    def flat(self, array: AnyArray, leading: tuple[int, ...]) -> Real[AnyArray, "*batch size"]:
        """Flattens an array whose batch axes have the shape `leading`, one-hot if discrete."""
        self.check_shape(array.shape, leading)
        flat = array.reshape(*leading, math.prod(self.shape))
        return self.choices.one_hot(flat) if self.choices else flat

    def unflat(self, flat: Float[AnyArray, "*batch size"]) -> AnyArray:
        """Inverts `flat`, restoring the declared shape and dtype."""
        is_numpy = isinstance(flat, np.ndarray)
        dtype = self.dtype if is_numpy else jax.dtypes.canonicalize_dtype(self.dtype)
        values = self.choices.values(flat, dtype) if self.choices else flat.astype(dtype)
        return values.reshape((*flat.shape[:-1], *self.shape))

    def entries(self, array: np.ndarray) -> Float[np.ndarray, "*batch elements"]:
        """Flattens to float64 without one-hot encoding. A discrete value out of bounds is NaN."""
        leading = array.shape[: array.ndim - len(self.shape)]
        flat = array.reshape(*leading, math.prod(self.shape)).astype(np.float64)
        if not self.choices:
            return flat
        indices = flat - self.choices.minimums
        return np.where((indices >= 0) & (indices < self.choices.counts), indices, np.nan)

    def __str__(self) -> str:
        values = f" with {self.choices.size} values" if self.choices else ""
        return f"{self.path} of shape {self.shape}{values}"


@dataclasses.dataclass(frozen=True)
class Packing:
    """The layout of an observation or an action in a flat vector.

    It finds each array of a pytree by its path, so a stored packing needs none of the user's
    classes.

    Attributes:
        name: Either "observation" or "action".
        parts: The arrays, in the order in which they are concatenated.
    """

    name: str
    parts: tuple[Part, ...]

    @classmethod
    def of_observation(cls, specs: SpecTree) -> Self:
        """Builds the packing of an observation, in which only a `DiscreteSpec` is one-hot."""
        parts = []
        for path, spec in jax.tree.leaves_with_path(specs):
            if not isinstance(spec, BoundedArraySpec):
                raise InputError(
                    f"The observation must be described by BoundedArraySpecs, got {specs!r}."
                )
            name = "observation" + jax.tree_util.keystr(path)
            parts.append(Part.of(name, spec, isinstance(spec, DiscreteSpec)))
        return cls("observation", tuple(parts))

    @classmethod
    def of_action(cls, spec: BoundedArraySpec) -> Self:
        """Builds the packing of an action, which is discrete unless its dtype is a float."""
        _check_action_spec(spec)
        return cls("action", (Part.of("action", spec, not is_float(spec.dtype)),))

    @property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(part.size for part in self.parts)

    @property
    def choices(self) -> Choices | None:
        """The choices of a packing that has one part, as an action has, or None if continuous."""
        (part,) = self.parts
        return part.choices

    @property
    def images(self) -> tuple[Part, ...]:
        """The parts that are images."""
        return tuple(part for part in self.parts if part.image_axes)

    @property
    def vectors(self) -> Self:
        """The packing of the parts that are not images."""
        return self.only(set(self.parts) - set(self.images))

    def __str__(self) -> str:
        return ", ".join(map(str, self.parts))

    def only(self, parts: Collection[Part]) -> Self:
        """Returns the packing of some of its parts, in their order here."""
        return dataclasses.replace(self, parts=tuple(x for x in self.parts if x in parts))

    def matches(self, other: Self) -> bool:
        """Whether both have the same parts."""
        return self.covers(other) and other.covers(self)

    def covers(self, other: Self) -> bool:
        """Whether each part of `other` is here too, with the same shape and choices."""
        ours, theirs = ({(p.path, p.shape, p.choices) for p in x.parts} for x in (self, other))
        return ours >= theirs

    def under(self, key: str) -> tuple[Part, ...]:
        """Returns the parts under one key of a dict observation."""
        return tuple(part for part in self.parts if part.path.startswith(f"{self.name}[{key!r}]"))

    def for_actor(self, keys: Sequence[str] | None) -> Self:
        """Returns the packing of what the actor sees, given `Config.actor_observation`."""
        unprivileged = self.only(set(self.parts) - set(self.under(PRIVILEGED)))
        return self._seen_by("actor", keys, unprivileged)

    def for_critic(self, keys: Sequence[str] | None) -> Self:
        """Returns the packing of what the critics see, given `Config.critic_observation`."""
        return self._seen_by("critic", keys, self)

    def _seen_by(self, network: str, keys: Sequence[str] | None, default: Self) -> Self:
        if keys is None:
            seen = default
        elif EVERY_KEY in keys:
            seen = self
        elif missing := [key for key in keys if not self.under(key)]:
            raise InputError(
                f"{network}_observation names {missing[0]!r}, but there is only {self}."
            )
        else:
            seen = self.only({part for key in keys for part in self.under(key)})
        if not seen.size:
            raise InputError(
                f"The {network} would see nothing of {self}. Set {network}_observation."
            )
        return seen

    def select(self, flat: Float[Array, "*batch size"], subset: Self) -> Float[Array, "*batch _"]:
        """Takes from flat vectors the parts of a packing that this one `covers`."""
        paths, wanted = ([part.path for part in x.parts] for x in (self, subset))
        if paths == wanted:
            return flat
        by_path = {part.path: piece for part, piece in self.pieces(flat).items()}
        return jnp.concatenate([by_path[path] for path in wanted] or [flat[..., :0]], -1)

    def pieces(self, flat: Float[AnyArray, "*batch size"]) -> dict[Part, AnyArray]:
        """Cuts flat vectors into those of each part."""
        ends = np.cumsum([part.size for part in self.parts])
        pieces = flat.__array_namespace__().split(flat, ends[:-1], -1)
        return dict(zip(self.parts, pieces, strict=True))

    def pack(self, tree: PyTree, *, batched: bool = False) -> Float[Array, "*batch size"]:
        """Flattens a pytree into a vector. It may have leading batch axes only if `batched`."""
        pairs = zip(self.leaves(tree), self.parts, strict=True)
        try:
            arrays = [jnp.asarray(leaf, part.read_as) for leaf, part in pairs]
        except (TypeError, ValueError) as error:
            raise self._mismatch(tree, error) from None
        axes = arrays[0].ndim - len(self.parts[0].shape) if batched else 0
        return self.join(arrays, arrays[0].shape[:axes])

    def join(self, arrays: Sequence[AnyArray], leading: tuple[int, ...]) -> AnyArray:
        """Flattens and concatenates an array for each part, to the shape `(*leading, size)`.

        Each array must have the dtype that its part is `read_as`.
        """
        flat = [part.flat(x, leading) for part, x in zip(self.parts, arrays, strict=True)]
        return flat[0].__array_namespace__().concatenate(flat, -1)

    def unpack(self, flat: Float[AnyArray, "*batch size"]) -> AnyArray:
        """Inverts `pack` for a packing that has one part, restoring its shape and dtype.

        A JAX array gets JAX's version of that dtype, which by default is at most 32 bits wide.
        """
        (part,) = self.parts
        return part.unflat(flat)

    def split(self, flat: Float[np.ndarray, "*batch size"]) -> list[np.ndarray]:
        """Inverts `join`, giving an array for each part."""
        return [part.unflat(piece) for part, piece in self.pieces(flat).items()]

    def entries(self, arrays: Sequence[np.ndarray]) -> Float[np.ndarray, "*batch entries"]:
        """Like `join`, but in float64 and without one-hot encoding, for checking the values."""
        pairs = zip(self.parts, arrays, strict=True)
        return np.concatenate([part.entries(x) for part, x in pairs], -1)

    def entry_name(self, index: int) -> str:
        """Names a column of `entries`, as in `observation['lidar'][3]`."""
        places = ((part.path, place) for part in self.parts for place in np.ndindex(part.shape))
        path, place = next(itertools.islice(places, index, None))
        return f"{path}{list(place)}" if place else path

    def leaves(self, tree: PyTree) -> list[AnyArray]:
        """Returns what `tree` holds for each part, and ignores anything else in it."""
        paths = [part.path for part in self.parts]

        def name_of(path: KeyPath) -> str:
            return self.name + jax.tree_util.keystr(path)

        leaves = jax.tree.leaves_with_path(
            tree, lambda path, _: name_of(path) in paths, is_leaf_takes_path=True
        )
        by_path = {name_of(path): leaf for path, leaf in leaves}
        if not by_path.keys() >= set(paths):
            raise self._mismatch(tree, "the parts differ")
        return [by_path[path] for path in paths]

    def _mismatch(self, tree: PyTree, cause: object) -> InputError:
        paths = ", ".join(part.path for part in self.parts)
        return InputError(
            f"The {self.name} is declared as {paths}, but is {jax.tree.structure(tree)}: {cause}"
        )


def _check_action_spec(spec: object) -> None:
    """Raises an `InputError` unless the action is one array with finite bounds."""
    if not isinstance(spec, BoundedArraySpec):
        raise InputError(
            f"The action must be one array, of floats or of integers, but is {spec}. "
            f"Join its parts into one."
        )
    if spec.is_traced or not is_float(spec.dtype):
        return
    low, high = raveled_bounds(spec)
    reach = np.maximum(abs(low), abs(high)).astype(np.float64)
    for dimension in np.flatnonzero((reach > _LARGEST_BOUND) | (reach == _MUJOCO_UNBOUNDED)):
        raise InputError(
            f"Action dimension {dimension} is unbounded: [{low[dimension]}, {high[dimension]}]. "
            f"The actor reaches its bounds through tanh, so give that dimension a finite "
            f"minimum and maximum in the environment's action space."
        )
