"""`Config.extra`: the hyperparameters of custom parts, of which some may be static."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NoReturn, Self

import jax
import numpy as np

from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.spaces.specs import as_array

type _Names = tuple[str, ...]
type _Static = tuple[tuple[str, Hashable], ...]


class MissingExtraError(InputError, KeyError):
    """A custom part asked for an entry that `extra` lacks."""

    __str__ = BaseException.__str__  # A `KeyError` would quote the message.


@jax.tree_util.register_pytree_with_keys_class
class Extra(dict[str, Any]):
    """A dict whose static entries are part of its pytree structure, and so are never traced.

    Text and None are static. Numbers are leaves, but for the whole numbers that are named `static`.
    """

    def __init__(self, entries: Mapping[str, Any] = {}, static: Iterable[str] = ()) -> None:
        super().__init__(entries)
        self.static = frozenset(static)

    @classmethod
    def of(cls, entries: Mapping[str, Any], static: Iterable[str] = ()) -> Self:
        """Makes text and None static, and the entries that are named."""
        static = {*static, *(name for name, value in entries.items() if _is_choice(value))}
        return cls({**entries, **{name: _hashable(entries[name]) for name in static}}, static)

    def __missing__(self, name: str) -> NoReturn:
        raise MissingExtraError(*unknown_name("entry of config.extra", name, self).args)

    @property
    def whole_numbers(self) -> list[str]:
        """The names of the entries that may be counts: integers, or lists of those."""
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
    return isinstance(value, int | np.integer | np.bool)


def _hashable(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value.item() if isinstance(value, np.generic) else value


def _as_float32(name: str, value: object) -> np.ndarray | jax.Array:
    array = as_array(value)
    if array.dtype.kind not in "biuf" or (isinstance(array, np.ndarray) and np.isnan(array).any()):
        raise InputError(f"extra.{name} must be a number, an array, text or None; got {value!r}.")
    return array.astype(np.float32)
