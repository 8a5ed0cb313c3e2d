"""The adapter for Brax's environments."""

import functools

import jax
from brax import envs

from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs import physics
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name

# The time limit that `brax.envs.create` gives every environment.
_EPISODE_LENGTH = 1000


def names() -> list[str]:
    """Returns the names that run on MJX. `fast` has no physics, and `swimmer` refuses MJX."""
    return [name for name in envs._envs if name not in ("fast", "swimmer")]


@functools.cache
@as_libraries_expect()
def named(name: str) -> StaticEnv:
    """Makes the Brax environment of this name, on MJX."""
    if name not in names():
        raise unknown_name("Brax environment", name, names())
    with jax.ensure_compile_time_eval():
        env = envs.get_environment(name, backend="mjx")
    return adapt(env)


def adapt(env: envs.PipelineEnv) -> StaticEnv:
    """Adapts a Brax environment. Only one on MJX has physics parameters to vary."""
    if env.backend != "mjx" and not hasattr(env.sys.mj_model, "geom_solmix"):
        raise InputError(
            f"Brax's {env.backend} back end reads fields that MuJoCo dropped in 4.1. Make the "
            f"environment with backend='mjx', or install an older MuJoCo."
        )
    model_attr = "sys" if env.backend == "mjx" else None
    return physics.adapt(env, env.sys.mj_model, model_attr, _EPISODE_LENGTH)
