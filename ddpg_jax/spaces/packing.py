"""Between an environment's arrays and the flat float32 vectors that networks see."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.errors import InputError
from ddpg_jax.spaces.choices import Choices
from ddpg_jax.spaces.specs import BoundedArraySpec, DiscreteSpec, check_action_spec, is_float

# MuJoCo Playground's key for what a simulator knows, and a real robot's sensors would not.
PRIVILEGED = "privileged_state"
EVERY_KEY = "*"


@dataclasses.dataclass(frozen=True)
class Part:
    """One array. A discrete one has `choices`, and is packed one-hot."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    choices: Choices | None = None

    @classmethod
    def of(cls, path: str, spec: BoundedArraySpec, is_discrete: bool) -> Self:
        return cls(path, spec.shape, spec.dtype, Choices.of(path, spec) if is_discrete else None)

    @property
    def size(self) -> int:
        return self.choices.size if self.choices else math.prod(self.shape)

    @property
    def read_as(self) -> Any:
        """A float32 would round a large minimum."""
        return np.int32 if self.choices else np.float32

    def check_shape(self, shape: tuple[int, ...], leading: tuple[int, ...] = ()) -> None:
        if shape != (*leading, *self.shape):
            axes = f" after the leading axes {leading}" if leading else ""
            raise InputError(
                f"{self.path} is declared with shape {self.shape}{axes}, but has shape {shape}."
            )

    def flat(self, array: Any, leading: tuple[int, ...]) -> Any:
        self.check_shape(array.shape, leading)
        flat = array.reshape(*leading, math.prod(self.shape))
        return self.choices.one_hot(flat) if self.choices else flat

    def unflat(self, flat: Any) -> Any:
        is_numpy = isinstance(flat, np.ndarray)
        dtype = self.dtype if is_numpy else jax.dtypes.canonicalize_dtype(self.dtype)
        values = self.choices.values(flat, dtype) if self.choices else flat.astype(dtype)
        return values.reshape((*flat.shape[:-1], *self.shape))

    def entries(self, array: np.ndarray) -> np.ndarray:
        """`[..., elements]` in float64, with NaN for a discrete value that is out of bounds."""
        leading = array.shape[: array.ndim - len(self.shape)]
        flat = array.reshape(*leading, math.prod(self.shape)).astype(np.float64)
        if not self.choices:
            return flat
        places = flat - self.choices.minimums
        return np.where((places >= 0) & (places < self.choices.counts), places, np.nan)

    def __str__(self) -> str:
        values = f" with {self.choices.size} values" if self.choices else ""
        return f"{self.path} of shape {self.shape}{values}"


@dataclasses.dataclass(frozen=True)
class Packing:
    """Finds each array of a pytree by its path, so that a stored one needs no user's class."""

    name: str
    parts: tuple[Part, ...]

    @classmethod
    def of_observation(cls, specs: Any) -> Self:
        """For a spec, or a pytree of specs."""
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
        check_action_spec(spec)
        return cls("action", (Part.of("action", spec, not is_float(spec.dtype)),))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def choices(self) -> Choices | None:
        """Of a lone array, as an action is."""
        (part,) = self.parts
        return part.choices

    def __str__(self) -> str:
        return ", ".join(map(str, self.parts))

    def fits(self, other: Self) -> bool:
        """Whether their vectors mean the same."""
        return self.covers(other) and other.covers(self)

    def covers(self, other: Self) -> bool:
        """Whether each of the other's parts is here, and means the same."""
        own, theirs = ({(p.path, p.shape, p.choices) for p in x.parts} for x in (self, other))
        return own >= theirs

    def under(self, key: str) -> tuple[Part, ...]:
        """The parts under one key of a dict."""
        return tuple(part for part in self.parts if part.path.startswith(f"{self.name}[{key!r}]"))

    def for_actor(self, keys: Sequence[str] | None) -> Self:
        """The parts that `Config.actor_observation` selects."""
        if keys is None:
            chosen = set(self.parts) - set(self.under(PRIVILEGED))
        elif EVERY_KEY in keys:
            chosen = set(self.parts)
        elif missing := [key for key in keys if not self.under(key)]:
            raise InputError(f"actor_observation names {missing[0]!r}, but there is only {self}.")
        else:
            chosen = {part for key in keys for part in self.under(key)}
        if not any(part.size for part in chosen):
            raise InputError(f"The actor would see nothing of {self}. Set actor_observation.")
        return dataclasses.replace(self, parts=tuple(x for x in self.parts if x in chosen))

    def select(self, flat: Any, subset: Self) -> Any:
        """From vectors `[..., size]` to those of a packing that this one `covers`."""
        paths, wanted = ([part.path for part in x.parts] for x in (self, subset))
        if paths == wanted:
            return flat
        pieces = jnp.split(flat, np.cumsum([part.size for part in self.parts])[:-1], -1)
        return jnp.concatenate([pieces[paths.index(path)] for path in wanted], -1)

    def pack(self, tree: Any, *, batched: bool = False) -> jax.Array:
        """Returns `[size]`, or `[..., size]` if leading axes are allowed by `batched`."""
        arrays = self.arrays(tree)
        axes = arrays[0].ndim - len(self.parts[0].shape) if batched else 0
        return self.join(arrays, arrays[0].shape[:axes])

    def join(self, arrays: Sequence[Any], leading: tuple[Any, ...]) -> Any:
        """From an array for each part, JAX's or NumPy's, of the dtype that it is `read_as`."""
        flat = [part.flat(x, leading) for part, x in zip(self.parts, arrays, strict=True)]
        return flat[0].__array_namespace__().concatenate(flat, -1)

    def unpack(self, flat: Any) -> Any:
        """The inverse of `pack` for a lone array, with its declared dtype and any leading axes.

        JAX's arrays get that dtype as JAX has it, which by default is 32 bits wide at most.
        """
        (part,) = self.parts
        return part.unflat(flat)

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        """The inverse of `join`."""
        pieces = np.split(flat, np.cumsum([part.size for part in self.parts])[:-1], -1)
        return [part.unflat(x) for part, x in zip(self.parts, pieces, strict=True)]

    def entries(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Every element of an array for each part, side by side and unrounded."""
        pairs = zip(self.parts, arrays, strict=True)
        return np.concatenate([part.entries(x) for part, x in pairs], -1)

    def entry_name(self, index: int) -> str:
        """Of one of `entries`, as in `observation['lidar'][3]`."""
        places = ((part.path, place) for part in self.parts for place in np.ndindex(part.shape))
        path, place = next(itertools.islice(places, index, None))
        return f"{path}{list(place)}" if place else path

    def leaves(self, tree: Any) -> list[Any]:
        """What `tree` holds for each part. Whatever else it holds is left out."""
        paths = [part.path for part in self.parts]

        def named(path: Any) -> str:
            return self.name + jax.tree_util.keystr(path)

        leaves = jax.tree.leaves_with_path(
            tree, lambda path, _: named(path) in paths, is_leaf_takes_path=True
        )
        found = {named(path): leaf for path, leaf in leaves}
        if not found.keys() >= set(paths):
            raise self._mismatch(tree, "the parts differ")
        return [found[path] for path in paths]

    def arrays(self, tree: Any) -> list[jax.Array]:
        pairs = zip(self.leaves(tree), self.parts, strict=True)
        try:
            return [jnp.asarray(leaf, part.read_as) for leaf, part in pairs]
        except (TypeError, ValueError) as error:
            raise self._mismatch(tree, error) from None

    def _mismatch(self, tree: Any, cause: object) -> InputError:
        paths = ", ".join(part.path for part in self.parts)
        return InputError(
            f"The {self.name} is declared as {paths}, but is {jax.tree.structure(tree)}: {cause}"
        )
