"""Environments as static arguments of `jit`, compared by what they trace to.

An equal environment then reuses a compiled program, and an edited one is compiled again.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax

from ddpg_jax.backends import keys
from ddpg_jax.backends.fingerprints import Fingerprint, traced, tracing
from ddpg_jax.backends.types import PyTree
from ddpg_jax.config.config import Config
from ddpg_jax.envs.params import Overrides, override
from ddpg_jax.envs.protocol import Environment, EnvParams, EnvState, Specs, Step


@dataclasses.dataclass(frozen=True)
class StaticEnv:
    """An environment that is hashed by what it traces to, for use as a static argument of `jit`.

    Attributes:
        env: The environment itself, which takes no part in comparisons.
        fingerprints: The environment's own, then those of any custom parts traced with it.
        evaluation: Another environment with the same specs, on which to evaluate.
    """

    env: Environment = dataclasses.field(compare=False)
    fingerprints: tuple[Fingerprint, ...]
    evaluation: "StaticEnv | None" = None

    @classmethod
    def of(cls, env: Environment) -> "StaticEnv":
        """Wraps an environment, as it is at this moment."""
        try:
            fingerprint = _fingerprint(env)
        except Exception:  # `Task` meets the same error, and can say what is wrong.
            fingerprint = Fingerprint.unique()
        # A copy, so that later changes to its attributes do not reach a run that has begun.
        return cls(copy.copy(env), (fingerprint,))

    @property
    def for_evaluation(self) -> "StaticEnv":
        """The environment in which evaluation plays its episodes."""
        return self.evaluation or self

    def evaluation_config(self, config: Config) -> Config:
        """Returns the config for `for_evaluation`. A separate one keeps its own parameters."""
        return config.replace(env_params={}, env_ranges={}) if self.evaluation else config

    @property
    def all_fingerprints(self) -> tuple[Fingerprint, ...]:
        """Its `fingerprints`, and those of any environment for evaluation."""
        return self.fingerprints + (self.evaluation.fingerprints if self.evaluation else ())

    @property
    def has_tracers(self) -> bool:
        """Whether its code closes over values of an enclosing `jit` or `vmap`."""
        return any(fingerprint.has_tracers for fingerprint in self.all_fingerprints)

    def with_fingerprint(self, fingerprint: Fingerprint) -> "StaticEnv":
        """Returns a copy whose compiled programs are also keyed on `fingerprint`."""
        return dataclasses.replace(self, fingerprints=(*self.fingerprints, fingerprint))


def retrace_if_changed[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorates a function whose first argument is a `StaticEnv` that it traces.

    A `jit` inside the user's code caches its own trace. Under this decorator that cache is keyed
    on the fingerprints too, so that it is never stale.
    """

    @functools.wraps(function)
    def wrapper(env: StaticEnv, *args: object) -> PyTree:
        with tracing(tuple(x for x in env.all_fingerprints if x.has_inner_traces) or None):
            return function(env, *args)

    return cast(Function, wrapper)


def read_specs(env: Environment, overrides: Overrides) -> tuple[EnvParams, Specs]:
    """Returns an environment's parameters with `overrides` applied, and its specs under those."""
    with jax.ensure_compile_time_eval():  # So that bounds can be checked, even under `jit`.
        params = override(env.default_params, overrides)
        action_spec = env.action_spec(params)
        return params, (env.observation_spec(params), action_spec)


def _fingerprint(env: Environment) -> Fingerprint:
    """Fingerprints an environment's specs, `reset` and `step` under its default parameters."""
    params, specs = read_specs(env, {})
    action = jax.ShapeDtypeStruct(specs[1].shape, jax.dtypes.canonicalize_dtype(specs[1].dtype))
    leaves, structure = jax.tree.flatten(specs)
    declared = structure, [(type(spec), vars(spec)) for spec in leaves], env.costly_reset

    def trace() -> object:
        clone = copy.copy(env)  # Whatever it caches while it is traced is thrown away.

        def step(root: keys.KeyData, state: EnvState, action: jax.Array) -> PyTree:
            result = Step(*clone.step(keys.wrap(root), state, action, params))
            return result, clone.time_limit(params)

        reset_jaxpr, start = traced(lambda root: clone.reset(keys.wrap(root), params), keys.root(0))
        step_jaxpr, end = traced(step, keys.root(0), start[1], action)
        return declared, reset_jaxpr, step_jaxpr, jax.tree.structure((start, end))

    return Fingerprint.of(trace)
