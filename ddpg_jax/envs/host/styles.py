"""Telling which style a host environment has, and wrapping it as a simulator."""

import inspect

from ddpg_jax.envs.host.simulators import (
    EnvFactory,
    GymnasiumSimulator,
    RawEnv,
    Simulator,
    TimeStepSimulator,
)
from ddpg_jax.envs.host.vector import VectorSimulator, is_vector
from ddpg_jax.envs.libraries import descends_from
from ddpg_jax.errors import InputError, SimulatorError


def simulator_class_by_base(env: object) -> type[Simulator] | None:
    """Returns the simulator class for an environment that has a library's base class, or None."""
    if descends_from(env, "gymnasium.vector.vector_env.VectorEnv"):
        return VectorSimulator
    if descends_from(env, "gymnasium.core.Env", "gym.core.Env"):
        return VectorSimulator if is_vector(env) else GymnasiumSimulator
    if descends_from(env, "dm_env._environment.Environment"):
        return TimeStepSimulator
    return None


def simulator_class(env: object) -> type[Simulator] | None:
    """Returns the simulator class for an environment, by its base class or else its methods."""
    if kind := simulator_class_by_base(env):
        return kind
    if hasattr(env, "action_space") and hasattr(env, "observation_space"):
        return VectorSimulator if is_vector(env) else GymnasiumSimulator
    if hasattr(env, "action_spec") and hasattr(env, "observation_spec"):
        return TimeStepSimulator
    return None


def wrap(env: RawEnv) -> Simulator:
    """Wraps a host environment of any style."""
    if (kind := simulator_class(env)) is None:
        raise InputError(
            f"The function must make an environment with `observation_space` and `action_space` "
            f"(Gymnasium) or with `observation_spec()` and `action_spec()` (dm_env, TF-Agents); "
            f"it made {env!r}."
        )
    return kind(env)


def call_factory(make: EnvFactory) -> RawEnv:
    """Calls the user's function without arguments, and explains any error that it raises."""
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        name = getattr(make, "__name__", make)
        raise InputError(f"{name} must make an environment without arguments: {error}.") from None
    try:
        return make()
    except InputError:
        raise
    except Exception as error:
        raise SimulatorError(f"Making the environment raised {error!r}.") from error
