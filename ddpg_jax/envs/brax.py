"""The adapter for Brax's environments."""

import functools

import jax
from brax import envs

from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs import physics
from ddpg_jax.envs.libraries import checking_options
from ddpg_jax.envs.mjx_models import Randomizer
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name

# The time limit that `brax.envs.create` gives every environment.
_EPISODE_LENGTH = 1000


def names() -> list[str]:
    """Returns the names that run on MJX. `fast` has no physics, and `swimmer` refuses MJX."""
    return [name for name in envs._envs if name not in ("fast", "swimmer")]


@functools.cache
def named(name: str) -> StaticEnv:
    """Makes the Brax environment of this name, on MJX."""
    return load(name, None, {})


@as_libraries_expect()
def load(name: str, randomizer: Randomizer | None, options: dict[str, object]) -> StaticEnv:
    """Like `named`, with a randomiser and arguments for its constructor."""
    if name not in names():
        raise unknown_name("Brax environment", name, names())
    with jax.ensure_compile_time_eval(), checking_options(name, options):
        env = envs.get_environment(name, **{"backend": "mjx", **options})
    return adapt(env, randomizer)


def adapt(env: envs.PipelineEnv, randomizer: Randomizer | None = None) -> StaticEnv:
    """Adapts a Brax environment. Only one on MJX has physics parameters to vary."""
    if env.backend != "mjx" and not hasattr(env.sys.mj_model, "geom_solmix"):
        raise InputError(
            f"Brax's {env.backend} back end reads fields that MuJoCo dropped in 4.1. Make the "
            f"environment with backend='mjx', or install an older MuJoCo."
        )
    model_attr = "sys" if env.backend == "mjx" else None
    return physics.adapt(env, env.sys.mj_model, model_attr, _EPISODE_LENGTH, 1, randomizer)
