"""Comparing environments by value, so that an equal one reuses a compiled program."""

import copy
import dataclasses
import hashlib
import io
import pickle
import types
from typing import Any

import jax

from ddpg_jax.envs.protocol import Environment

_CODE = (type, types.ModuleType, types.FunctionType, jax.stages.Wrapped, jax.core.Tracer)


@dataclasses.dataclass(frozen=True)
class StaticEnv:
    """An environment, hashed by what it holds now: fit to be a static argument of `jit`."""

    env: Environment = dataclasses.field(compare=False)
    digest: bytes = dataclasses.field(repr=False)
    # Held so that no other object can take over an id that went into the digest.
    by_identity: list[Any] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, env: Environment, traits: Any = None) -> "StaticEnv":
        """`traits` stands for `env`, if programs depend on nothing else of it."""
        pickler = _Fingerprinter(buffer := io.BytesIO())
        with jax.ensure_compile_time_eval():
            pickler.dump((env if traits is None else traits, env.default_params))
        # A copy, so that what it caches while being traced does not count as a change.
        return cls(copy.copy(env), hashlib.sha256(buffer.getbuffer()).digest(), pickler.by_identity)

    def salted(self, version: object) -> "StaticEnv":
        """Unequal to itself with another `version`, so that nothing traced for that is reused."""
        return dataclasses.replace(self, digest=self.digest + repr(version).encode())


class _Fingerprinter(pickle.Pickler):
    """Writes data by value, and code or anything that cannot be pickled by identity."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_identity: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if not isinstance(value, _CODE):
            try:
                return value.__reduce_ex__(4)
            except (TypeError, pickle.PicklingError, RuntimeError, ValueError):
                pass
        self.by_identity.append(value)
        return int, (id(value),)
