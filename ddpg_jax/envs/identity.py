"""Comparing environments by value, so that an equal one reuses a compiled program."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

import jax

from ddpg_jax.envs.protocol import Environment
from ddpg_jax.support import fingerprints
from ddpg_jax.support.fingerprints import Fingerprint

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class StaticEnv:
    """An environment, hashed by what it holds now: fit to be a static argument of `jit`.

    Attributes:
        versions: Its own, and that of any parts of the user's that are traced with it.
    """

    env: Environment = dataclasses.field(compare=False)
    versions: tuple[Fingerprint, ...]
    salts: tuple[Hashable, ...] = ()

    @classmethod
    def of(cls, env: Environment, traits: Any = None) -> "StaticEnv":
        """`traits` stands for `env`, if programs depend on nothing else of it."""
        with jax.ensure_compile_time_eval():
            version = Fingerprint.of((env if traits is None else traits, env.default_params))
        # A copy, so that what it caches while being traced does not count as a change.
        return cls(copy.copy(env), (version,))

    def with_parts(self, parts: Mapping[str, Any]) -> "StaticEnv":
        more = (Fingerprint.of(parts),) if parts else ()
        return dataclasses.replace(self, versions=self.versions + more)

    def salted(self, salt: Hashable) -> "StaticEnv":
        """Unequal to itself with another `salt`, so that no program for that is reused."""
        return dataclasses.replace(self, salts=(*self.salts, salt))


def up_to_date(function: Function) -> Function:
    """For one that traces a `StaticEnv`, its first argument: no `jit` in there is out of date."""

    @functools.wraps(function)
    def traced(env: StaticEnv, *args: Any) -> Any:
        with fingerprints.tracing(tuple(x for x in env.versions if x.has_users_code) or None):
            return function(env, *args)

    return cast(Function, traced)
