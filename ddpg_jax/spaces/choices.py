"""Discrete values, as the one-hot vectors that networks and replay hold."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec

# Each is a column of replay and a row of weights.
MOST_CHOICES = 4096


@dataclasses.dataclass(frozen=True)
class Choices:
    """For each element of an integer array, its lowest value and how many it can take.

    Methods take JAX's arrays or NumPy's, with any leading axes.
    """

    minimums: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, path: str, spec: BoundedArraySpec) -> Self:
        if spec.is_traced:
            raise InputError(f"{path} is discrete, so env_params cannot change its bounds.")
        low, high = (
            list(map(int, np.broadcast_to(end, spec.shape).flat))
            for end in (spec.minimum, spec.maximum)
        )
        counts = tuple(most - least + 1 for least, most in zip(low, high, strict=True))
        if sum(counts) > MOST_CHOICES:
            raise InputError(
                f"{path} is discrete with {sum(counts):,} values, from {min(low)} to {max(high)}, "
                f"and at most {MOST_CHOICES:,} are supported. Narrow its minimum and maximum, or "
                f"make it a floating-point box."
            )
        if not -(2**31) <= min(low, default=0) <= max(high, default=0) < 2**31:
            raise InputError(f"{path} is discrete, so its bounds must fit in 32 bits.")
        return cls(tuple(low), counts)

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def most_entropy(self) -> float:
        return sum(map(math.log, self.counts))

    def one_hot(self, values: Any) -> Any:
        """From `[..., elements]` to `[..., size]`. A value out of bounds gives NaN, as unsound."""
        xp, runs = values.__array_namespace__(), self._runs
        places = values - np.array(self.minimums).astype(values.dtype).reshape(_along_last(values))
        pieces = _split(places, [elements for elements, _ in runs])
        hot = [
            xp.where(((x >= 0) & (x < count))[..., None], _is_at(x, count), np.float32(np.nan))
            for x, (_, count) in zip(pieces, runs, strict=True)
        ]
        return xp.concatenate([_merged(each) for each in hot], -1)

    def values(self, scores: Any, dtype: Any) -> Any:
        """Each element's value with the highest score: the inverse of `one_hot`."""
        xp = scores.__array_namespace__()
        places = xp.concatenate([group.argmax(-1) for group in self._groups(scores)], -1)
        minimums = np.array(self.minimums, places.dtype).reshape(_along_last(places))
        return (places + minimums).astype(dtype)

    def best(self, scores: jax.Array) -> jax.Array:
        """One-hot, at each element's highest score."""
        return self.each(lambda group: _is_at(group.argmax(-1), group.shape[-1]), scores)

    def each(self, function: Callable[[jax.Array], jax.Array], scores: jax.Array) -> jax.Array:
        """Applies a function of the last axis, such as a softmax, to each element's scores."""
        return jnp.concatenate([_merged(function(group)) for group in self._groups(scores)], -1)

    @property
    def changes(self) -> int:
        """In how many ways one element of a value can be changed."""
        return self.size - len(self.counts)

    def neighbours(self, hot: jax.Array, first: jax.Array, count: int) -> jax.Array:
        """`count` of each row's `changes`, from its `first` on: `[count, B, size]`, one-hot."""
        counts, minimums = np.array([self.counts, self.minimums], np.int32)[:, None, None]
        shifts = np.concatenate(
            [
                np.outer(np.arange(1, n), np.arange(len(self.counts)) == i)
                for i, n in enumerate(self.counts)
            ]
        )
        taken = (first[None] + np.arange(count, dtype=np.int32)[:, None]) % self.changes
        places = self.values(hot, np.int32)[None] - minimums
        return self.one_hot((places + jnp.asarray(shifts, jnp.int32)[taken]) % counts + minimums)

    @property
    def _runs(self) -> list[tuple[int, int]]:
        """Neighbours with one count share their operations: how many they are, and that count."""
        return [(len(list(run)), count) for count, run in itertools.groupby(self.counts)]

    def _groups(self, scores: Any) -> list[Any]:
        pieces = _split(scores, list(map(math.prod, self._runs)))
        return [x.reshape(*x.shape[:-1], *run) for x, run in zip(pieces, self._runs, strict=True)]


def _is_at(places: Any, count: int) -> Any:
    everywhere = np.arange(count).astype(places.dtype).reshape(_along_last(places[..., None]))
    return (places[..., None] == everywhere).astype(np.float32)


def _along_last(array: Any) -> tuple[int, ...]:
    return (*[1] * (array.ndim - 1), -1)


def _merged(groups: Any) -> Any:
    return groups.reshape(*groups.shape[:-2], groups.shape[-2] * groups.shape[-1])


def _split(array: Any, sizes: list[int]) -> list[Any]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [array[..., start:stop] for start, stop in ends]
