"""The adapter for Gymnasium's environments by name.

Their parameters are the numeric arguments of their constructors.
"""

import functools
import importlib.util

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ddpg_jax.envs.host.closing import OpenEnvs
from ddpg_jax.envs.host.environment import numeric_defaults, probe
from ddpg_jax.envs.host.simulators import RawEnv
from ddpg_jax.envs.params import Overrides
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, require_extra, unknown_name

# Gymnasium registers these families whether or not they can run.
_REQUIRED_PACKAGES = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "Box2D"}
# This environment refuses every MuJoCo that the extra installs.
_BEFORE_MUJOCO_3 = "gymnasium.envs.mujoco.pusher_v4:PusherEnv"


def names() -> list[str]:
    """Returns the registered names, without those that have moved or cannot run here."""
    return [
        name
        for name, spec in gymnasium.registry.items()
        if not _missing_package(spec)
        and getattr(spec.entry_point, "__module__", "") != "gymnasium.envs"
        and spec.entry_point != _BEFORE_MUJOCO_3
    ]


def named(name: str) -> StaticEnv:
    """Makes and probes the Gymnasium environment of this name."""
    if name in gymnasium.registry and _missing_package(gymnasium.registry[name]) == "mujoco":
        require_extra("mujoco", f"gymnasium:{name}", "gymnasium")
    make = functools.partial(gymnasium.make, name, disable_env_checker=True)
    with OpenEnvs() as open_envs:
        try:
            with open_envs.tracking_children():
                env = open_envs.thread.call(make)
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
            raise unknown_name("Gymnasium environment", name, names()) from None
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Gymnasium cannot make {name}: {error}") from None
        return probe(make, env, open_envs, _defaults(env), render_mode="rgb_array")


def _defaults(env: RawEnv) -> Overrides:
    """Returns the constructor's numeric defaults, updated by those of the registry."""
    spec, entry = env.spec, env.spec.entry_point
    defaults = numeric_defaults(entry if callable(entry) else load_env_creator(entry), env)
    registered = {
        key: value for key, value in spec.kwargs.items() if isinstance(value, int | float)
    }
    return defaults | registered | {"max_episode_steps": spec.max_episode_steps}


def _missing_package(spec: EnvSpec) -> str | None:
    """Returns a package that the environment needs and that is not installed, if there is one."""
    for family, package in _REQUIRED_PACKAGES.items():
        if str(spec.entry_point).startswith(family) and not importlib.util.find_spec(package):
            return package
    return None
