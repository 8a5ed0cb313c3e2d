"""Comparing environments by what they trace to, so that an equal one reuses a compiled program."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from ddpg_jax.backends import fingerprints, keys
from ddpg_jax.backends.fingerprints import Fingerprint, traced
from ddpg_jax.envs.protocol import Environment, Step

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class StaticEnv:
    """An environment, hashed by what it traces to now: fit to be a static argument of `jit`.

    Attributes:
        versions: Its own, and that of any custom parts that are traced with it.
    """

    env: Environment = dataclasses.field(compare=False)
    versions: tuple[Fingerprint, ...]

    @classmethod
    def of(cls, env: Environment) -> "StaticEnv":
        try:
            version = _fingerprint(env)
        except Exception:  # `Task` meets the same fault, and can say what is wrong.
            version = Fingerprint.unique()
        # A copy, so that later changes to its attributes do not reach a run that has begun.
        return cls(copy.copy(env), (version,))

    @property
    def has_tracers(self) -> bool:
        return any(version.has_tracers for version in self.versions)

    def with_version(self, version: Fingerprint) -> "StaticEnv":
        return dataclasses.replace(self, versions=(*self.versions, version))


def up_to_date(function: Function) -> Function:
    """For one that traces a `StaticEnv`, its first argument: no `jit` in there is out of date."""

    @functools.wraps(function)
    def with_versions(env: StaticEnv, *args: Any) -> Any:
        with fingerprints.tracing(tuple(x for x in env.versions if x.has_inner_traces) or None):
            return function(env, *args)

    return cast(Function, with_versions)


def _fingerprint(env: Environment) -> Fingerprint:
    with jax.ensure_compile_time_eval():
        params = env.default_params
        specs = env.observation_spec(params), env.action_spec(params)
    action = jax.ShapeDtypeStruct(specs[1].shape, jax.dtypes.canonicalize_dtype(specs[1].dtype))
    leaves, structure = jax.tree.flatten(specs)
    declared = structure, [(type(spec), vars(spec)) for spec in leaves], env.costly_reset

    def trace() -> Any:
        own = copy.copy(env)  # Whatever it caches while it is traced is thrown away.

        def step(root: jax.Array, state: Any, action: jax.Array) -> Any:
            return Step(*own.step(keys.wrap(root), state, action, params)), own.time_limit(params)

        reset, start = traced(lambda root: own.reset(keys.wrap(root), params), keys.root(0))
        stepped, end = traced(step, keys.root(0), start[1], action)
        return declared, reset, stepped, jax.tree.structure((start, end))

    return Fingerprint.of(trace)
