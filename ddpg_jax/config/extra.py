"""`Config.extra`: the hyperparameters of custom parts, of which some may be static."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import as_array

type _Names = tuple[str, ...]
type _Static = tuple[tuple[str, Hashable], ...]


@jax.tree_util.register_pytree_with_keys_class
class Extra(dict[str, Any]):
    """A dict whose static entries are part of its pytree structure, and so are never traced.

    Text and None are static. Numbers are leaves, but for the whole numbers that are named `static`.
    """

    def __init__(self, entries: Mapping[str, Any] = {}, static: Iterable[str] = ()) -> None:
        super().__init__(entries)
        self.static = frozenset([*static, *(name for name in self if _is_choice(self[name]))])
        self.update({name: _hashable(self[name]) for name in self.static})

    @property
    def whole_numbers(self) -> list[str]:
        """The names of the entries that may be counts: Python's integers, or lists of those."""
        return sorted(name for name, value in self.items() if _is_whole(value))

    def as_arrays(self) -> Self:
        """Returns it with a float32 array for each entry that is not static."""
        traced = {name: _as_float32(name, self[name]) for name in self.keys() - self.static}
        return type(self)(self | traced, self.static)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[_Names, _Static]]:
        traced = tuple(sorted(self.keys() - self.static))
        static = tuple((name, self[name]) for name in sorted(self.static))
        return [(jax.tree_util.DictKey(name), self[name]) for name in traced], (traced, static)

    @classmethod
    def tree_unflatten(cls, structure: tuple[_Names, _Static], values: Iterable[Any]) -> Self:
        traced, static = structure
        return cls(dict(zip(traced, values, strict=True)) | dict(static), dict(static))


def _is_choice(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_choice, value))
    return value is None or isinstance(value, str)


def _is_whole(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_whole, value))
    return isinstance(value, int)


def _hashable(value: Any) -> Hashable:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def _as_float32(name: str, value: object) -> np.ndarray | jax.Array:
    array = as_array(value)
    if array.dtype.kind not in "biuf" or (isinstance(array, np.ndarray) and np.isnan(array).any()):
        raise InputError(f"extra.{name} must be a number, an array, text or None; got {value!r}.")
    return array.astype(np.float32)
