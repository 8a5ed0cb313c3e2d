"""Environments: our protocol, adapters to it, and what a user's `env` argument may be."""

from typing import Any

from ddpg_jax.envs.identity import StaticEnv
from ddpg_jax.envs.protocol import Environment, Step
from ddpg_jax.errors import InputError

__all__ = ["Environment", "StaticEnv", "Step", "resolve"]


def resolve(env: Any) -> StaticEnv:
    """Takes a gymnax name, a gymnax environment or an `Environment`."""
    if isinstance(env, Environment):
        return StaticEnv.of(env)
    if isinstance(env, str) or (hasattr(env, "step_env") and not isinstance(env, type)):
        from ddpg_jax.envs.gymnax import adapt  # Slow to import.

        return adapt(env)
    raise InputError(
        f"env must be a gymnax name, a gymnax environment (the first of the two things that "
        f"`gymnax.make` returns) or an instance of `ddpg_jax.Environment`; got {env!r}."
    )
