"""Discrete values, and the one-hot vectors that stand for them in networks and in replay."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Real, Shaped

from ddpg_jax.backends.types import AnyArray
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec, raveled_bounds

# Each choice costs a column of replay and a row of weights.
MAX_CHOICES = 4096


@dataclasses.dataclass(frozen=True)
class Choices:
    """The values that each element of a discrete array can take.

    The array is encoded as its elements' one-hot vectors, concatenated to a length of `size`.

    Attributes:
        minimums: The lowest value of each element.
        counts: The number of values of each element.
    """

    minimums: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, path: str, spec: BoundedArraySpec) -> Self:
        """Reads the choices from a spec's bounds. `path` names the array in error messages."""
        if spec.is_traced:
            raise InputError(f"{path} is discrete, so env_params cannot change its bounds.")
        low, high = (list(map(int, end)) for end in raveled_bounds(spec))
        counts = tuple(most - least + 1 for least, most in zip(low, high, strict=True))
        if sum(counts) > MAX_CHOICES:
            raise InputError(
                f"{path} is discrete with {sum(counts):,} values, from {min(low)} to {max(high)}, "
                f"and at most {MAX_CHOICES:,} are supported. Narrow its minimum and maximum, or "
                f"make it a floating-point box."
            )
        if not -(2**31) <= min(low, default=0) <= max(high, default=0) < 2**31:
            raise InputError(f"{path} is discrete, so its bounds must fit in 32 bits.")
        return cls(tuple(low), counts)

    @property
    def size(self) -> int:
        """The length of the one-hot encoding."""
        return sum(self.counts)

    @property
    def max_entropy(self) -> float:
        """The entropy of the uniform distribution over all values, in nats."""
        return sum(map(math.log, self.counts))

    def one_hot(self, values: Real[AnyArray, "*batch elements"]) -> Float[AnyArray, "*batch size"]:
        """Encodes values. One that is out of bounds gives NaN, which marks its step as invalid."""
        xp, runs = values.__array_namespace__(), self._runs
        indices = values - np.array(self.minimums).astype(values.dtype).reshape(_along_last(values))
        pieces = _split(indices, [elements for elements, _ in runs])
        hot = [
            xp.where(((x >= 0) & (x < count))[..., None], _one_hot(x, count), np.float32(np.nan))
            for x, (_, count) in zip(pieces, runs, strict=True)
        ]
        return xp.concatenate([_merge_last_axes(run) for run in hot], -1)

    def values(self, scores: Float[AnyArray, "*batch size"], dtype: DTypeLike) -> AnyArray:
        """Returns each element's value with the highest score. This inverts `one_hot`."""
        xp = scores.__array_namespace__()
        indices = xp.concatenate([run.argmax(-1) for run in self._split_runs(scores)], -1)
        minimums = np.array(self.minimums, indices.dtype).reshape(_along_last(indices))
        return (indices + minimums).astype(dtype)

    def one_hot_argmax(self, scores: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """Returns the one-hot encoding of each element's value with the highest score."""
        return self.per_element(lambda run: _one_hot(run.argmax(-1), run.shape[-1]), scores)

    def per_element(
        self, function: Callable[[Array], Array], scores: Float[Array, "*batch size"]
    ) -> Shaped[Array, "*batch _"]:
        """Applies a function of the last axis, such as a softmax, to each element's scores."""
        results = [_merge_last_axes(function(run)) for run in self._split_runs(scores)]
        return jnp.concatenate(results, -1)

    @property
    def num_neighbours(self) -> int:
        """The number of values that differ from any given value in exactly one element."""
        return self.size - len(self.counts)

    def neighbours(
        self, hot: Float[Array, "batch size"], first: Int[Array, " batch"], count: int
    ) -> Float[Array, "count batch size"]:
        """Returns `count` one-hot neighbours of each one-hot row.

        A row's neighbours are numbered cyclically, and those from number `first` on are taken.
        """
        counts, minimums = np.array([self.counts, self.minimums], np.int32)[:, None, None]
        units = zip(self.counts, np.eye(len(self.counts), dtype=bool), strict=True)
        shifts = np.concatenate([np.outer(np.arange(1, n), unit) for n, unit in units])
        taken = (first[None] + np.arange(count, dtype=np.int32)[:, None]) % self.num_neighbours
        indices = self.values(hot, np.int32)[None] - minimums
        return self.one_hot((indices + jnp.asarray(shifts, jnp.int32)[taken]) % counts + minimums)

    @property
    def _runs(self) -> list[tuple[int, int]]:
        """`(elements, count)` for each run of adjacent elements that have the same count.

        The elements of a run are handled by one array operation.
        """
        return [(len(list(run)), count) for count, run in itertools.groupby(self.counts)]

    def _split_runs(self, scores: AnyArray) -> list[AnyArray]:
        """Splits scores into an array of shape `(*batch, elements, count)` for each run."""
        pieces = _split(scores, list(map(math.prod, self._runs)))
        return [x.reshape(*x.shape[:-1], *run) for x, run in zip(pieces, self._runs, strict=True)]


def _one_hot(indices: Real[AnyArray, " *batch"], count: int) -> Float[AnyArray, "*batch count"]:
    classes = np.arange(count).astype(indices.dtype).reshape(_along_last(indices[..., None]))
    return (indices[..., None] == classes).astype(np.float32)


def _along_last(array: AnyArray) -> tuple[int, ...]:
    """Returns the shape in which a vector broadcasts along the last axis without rank promotion."""
    return (*[1] * (array.ndim - 1), -1)


def _merge_last_axes(x: AnyArray) -> AnyArray:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _split(array: AnyArray, sizes: list[int]) -> list[AnyArray]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [array[..., start:stop] for start, stop in ends]
