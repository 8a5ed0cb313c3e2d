"""Comparing environments by value, so that an equal one reuses a compiled program."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from ddpg_jax.envs.protocol import Environment


@dataclasses.dataclass(frozen=True)
class StaticEnv:
    """An environment as it was when wrapped, fit to be a static argument of `jit`."""

    env: Environment = dataclasses.field(compare=False)
    fingerprint: Hashable = dataclasses.field(repr=False)

    @classmethod
    def of(cls, env: Environment) -> "StaticEnv":
        return cls(copy.copy(env), _fingerprint((env, env.default_params), frozenset()))


def _fingerprint(value: Any, enclosing: frozenset[int]) -> Any:
    if id(value) in enclosing or isinstance(value, jax.core.Tracer):
        return _Identity(value)
    enclosing |= {id(value)}
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, np.ndarray | jax.Array):
        return value.dtype, value.shape, np.asarray(value).tobytes()
    if isinstance(value, Mapping):
        return type(value), _fingerprint(list(value.items()), enclosing)
    if isinstance(value, list | tuple):
        return type(value), *(_fingerprint(item, enclosing) for item in value)
    # Functions, classes and the like have a __dict__ too, but it does not say what they do.
    is_plain_data = hasattr(value, "__dict__") and not callable(value)
    if is_plain_data and not isinstance(value, type(np)):
        return type(value), _fingerprint(vars(value), enclosing)
    return (type(value), value) if isinstance(value, Hashable) else _Identity(value)


class _Identity:
    """Equal only for the same object, which it keeps alive so that the id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)
