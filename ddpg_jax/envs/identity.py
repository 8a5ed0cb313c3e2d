"""Comparing environments by value, so that an equal one reuses a compiled program."""

import copy
import dataclasses
from collections.abc import Hashable
from typing import Any

import jax

from ddpg_jax.envs.protocol import Environment
from ddpg_jax.support.fingerprints import Fingerprint


@dataclasses.dataclass(frozen=True)
class StaticEnv:
    """An environment, hashed by what it holds now: fit to be a static argument of `jit`."""

    env: Environment = dataclasses.field(compare=False)
    version: Hashable

    @classmethod
    def of(cls, env: Environment, traits: Any = None) -> "StaticEnv":
        """`traits` stands for `env`, if programs depend on nothing else of it."""
        with jax.ensure_compile_time_eval():
            version = Fingerprint.of((env if traits is None else traits, env.default_params))
        # A copy, so that what it caches while being traced does not count as a change.
        return cls(copy.copy(env), version)

    def salted(self, version: Hashable) -> "StaticEnv":
        """Unequal to itself with another `version`, so that nothing traced for that is reused."""
        return dataclasses.replace(self, version=(self.version, version))
