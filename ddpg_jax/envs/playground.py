"""The adapter for MuJoCo Playground's environments, on MJX's JAX implementation."""

import functools

import jax
from mujoco_playground import MjxEnv, registry

from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs import physics
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name


def names() -> list[str]:
    """Returns the names of Playground's environments."""
    return list(registry.ALL_ENVS)


@functools.cache
@as_libraries_expect()
def named(name: str) -> StaticEnv:
    """Makes the Playground environment of this name."""
    if name not in names():
        raise unknown_name("Playground environment", name, names())
    with jax.ensure_compile_time_eval():
        env = registry.load(name, config_overrides={"impl": "jax"})
    return adapt(env)


def adapt(env: MjxEnv) -> StaticEnv:
    """Adapts a Playground environment, with the time limit and action repeat of its config."""
    # Warp's arrays are partly shared by a batch, so one episode of it cannot restart alone.
    if env.mjx_model.impl.value != "jax":
        raise InputError("Load a Playground environment with config_overrides={'impl': 'jax'}.")
    config = getattr(env.unwrapped, "_config", {})
    if config.get("episode_length") is None:
        raise InputError(
            f"{type(env.unwrapped).__name__} needs an `episode_length` in the config that it gives "
            f"MjxEnv: Playground's environments leave the time limit to the trainer."
        )
    model_attr = "_mjx_model" if hasattr(env, "_mjx_model") else None
    timing = config["episode_length"], config.get("action_repeat", 1)
    return physics.adapt(env, env.mj_model, model_attr, *timing)
