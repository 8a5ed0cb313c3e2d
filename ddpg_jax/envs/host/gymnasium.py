"""Gymnasium's environments by name. Their parameters are their constructors' numeric arguments."""

import functools
import importlib.util
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ddpg_jax.envs.host.closing import Opened
from ddpg_jax.envs.host.probe import numeric_defaults, probed
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, missing_extra, unknown_name

# Gymnasium registers these families whether or not they can run.
_NEEDS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "Box2D"}
# It refuses every MuJoCo that the extra installs.
_BEFORE_MUJOCO_3 = "gymnasium.envs.mujoco.pusher_v4:PusherEnv"


def names() -> list[str]:
    """Without those that Gymnasium registers only to say that they have moved or cannot run."""
    return [
        name
        for name, spec in gymnasium.registry.items()
        if not _lacks(spec)
        and getattr(spec.entry_point, "__module__", "") != "gymnasium.envs"
        and spec.entry_point != _BEFORE_MUJOCO_3
    ]


def named(name: str) -> StaticEnv:
    if name in gymnasium.registry and _lacks(gymnasium.registry[name]) == "mujoco":
        raise missing_extra(f"gymnasium:{name}", "gymnasium")
    make = functools.partial(gymnasium.make, name, disable_env_checker=True)
    with Opened() as opened:
        try:
            with opened.noting_children():
                env = opened.home.call(make)
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
            raise unknown_name("Gymnasium environment", name, names()) from None
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Gymnasium cannot make {name}: {error}") from None
        return probed(make, env, opened, _defaults(env), render_mode="rgb_array")


def _defaults(env: Any) -> dict[str, Any]:
    spec, entry = env.spec, env.spec.entry_point
    defaults = numeric_defaults(entry if callable(entry) else load_env_creator(entry), env)
    given = {key: value for key, value in spec.kwargs.items() if isinstance(value, int | float)}
    return defaults | given | {"max_episode_steps": spec.max_episode_steps}


def _lacks(spec: Any) -> str | None:
    """A package that the environment needs and that is not installed."""
    for family, package in _NEEDS.items():
        if str(spec.entry_point).startswith(family) and not importlib.util.find_spec(package):
            return package
    return None
