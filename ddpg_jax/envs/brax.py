"""Brax's environments."""

import functools
from typing import Any

import jax
from brax import envs

from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs import physics
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name

# What `brax.envs.create` gives every environment.
_EPISODE_LENGTH = 1000


def names() -> list[str]:
    """Those that run on MJX: `fast` has no physics, and `swimmer` refuses that back end."""
    return [name for name in envs._envs if name not in ("fast", "swimmer")]


@functools.cache
@as_libraries_expect()
def named(name: str) -> StaticEnv:
    if name not in names():
        raise unknown_name("Brax environment", name, names())
    with jax.ensure_compile_time_eval():
        env = envs.get_environment(name, backend="mjx")
    return adapt(env)


def adapt(env: Any) -> StaticEnv:
    if env.backend == "mjx":
        return physics.adapted(env, env.sys.mj_model, "sys", _EPISODE_LENGTH)
    if not hasattr(env.sys.mj_model, "geom_solmix"):
        raise InputError(
            f"Brax's {env.backend} back end reads fields that MuJoCo dropped in 4.1. Make the "
            f"environment with backend='mjx', or install an older MuJoCo."
        )
    return physics.adapted(env, env.sys.mj_model, None, _EPISODE_LENGTH)
