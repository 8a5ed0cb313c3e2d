"""Environments: our protocol, adapters to it, and what a user's `env` argument may be."""

from collections.abc import Mapping
from typing import Any

from ddpg_jax.envs.identity import StaticEnv
from ddpg_jax.envs.protocol import Environment, Step
from ddpg_jax.errors import InputError

__all__ = ["Environment", "StaticEnv", "Step", "by_name", "class_name", "resolve"]


def resolve(env: Any) -> StaticEnv:
    """Takes a gymnax name, a gymnax environment or an `Environment`."""
    if isinstance(env, StaticEnv):
        return env
    if isinstance(env, Environment):
        return StaticEnv.of(env)
    if isinstance(env, str) or (hasattr(env, "step_env") and not isinstance(env, type)):
        from ddpg_jax.envs.gymnax import adapt  # Slow to import.

        return adapt(env)
    raise InputError(
        f"env must be a gymnax name, a gymnax environment (the first of the two things that "
        f"`gymnax.make` returns) or an instance of `ddpg_jax.Environment`; got {env!r}."
    )


def by_name(env: Any) -> dict[str, Any]:
    """Takes one environment, a list of them or a dict that names them."""
    if isinstance(env, Mapping):
        pairs = list(env.items())
    else:
        pairs = [(_name(each), each) for each in (env if isinstance(env, list | tuple) else [env])]
    named: dict[str, Any] = {}
    for name, each in pairs:
        if not isinstance(name, str) or not name.isprintable() or not name:
            raise InputError(f"An environment's name must be printable text, got {name!r}.")
        if name in named:
            hint = "" if isinstance(each, str) else " Name them: {'first': ..., 'second': ...}."
            raise InputError(f"env lists {name} twice.{hint}")
        named[name] = each
    if not named:
        raise InputError("env must list at least one environment.")
    return named


def _name(env: Any) -> str:
    return env if isinstance(env, str) else class_name(resolve(env))


def class_name(env: StaticEnv) -> str:
    """Of the user's own object, rather than of our adapter around it."""
    is_adapter = type(env.env).__module__.startswith(__name__)
    return type(env.env.env if is_adapter else env.env).__name__  # type: ignore[attr-defined]
