"""Environments: our protocol, adapters to it, and what a user's `env` argument may be."""

import difflib
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from ddpg_jax.backends.jax_internals import is_under_transformation
from ddpg_jax.envs.card_game import CardGame
from ddpg_jax.envs.host import simulators
from ddpg_jax.envs.host.closing import Opened
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.probe import numeric_defaults, probed
from ddpg_jax.envs.host.thread import SimulatorThread
from ddpg_jax.envs.libraries import GYMNAX, LIBRARIES, descends_from
from ddpg_jax.envs.protocol import Environment, Step
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name

__all__ = ["BUILT_IN", "Environment", "StaticEnv", "Step", "by_name", "class_name", "resolve"]

BUILT_IN = {"CardGame-v0": CardGame}


def resolve(env: Any) -> StaticEnv:
    """Takes a name, a JAX environment, or a function that makes an environment of any kind."""
    if isinstance(env, StaticEnv):
        return env
    if isinstance(env, str):
        return _named(env)
    if callable(env) and (isinstance(env, type) or not _on_device(env)):
        # A function may as well make a JAX environment, from tracers that are this thread's.
        with Opened(SimulatorThread(in_place=is_under_transformation())) as opened:
            with opened.noting_children():
                made = opened.home.call(simulators.made_by, env)
            return _on_device(made) or probed(env, made, opened, numeric_defaults(env, made))
    if static := _on_device(env):
        return static
    if simulators.kind_of(env):
        raise InputError(
            f"Training needs several of this {type(env).__name__}, so pass a function that makes "
            f"one, as in `lambda: gymnasium.make(...)`, rather than the environment itself."
        )
    raise InputError(
        f"env must be a name, a JAX environment (such as the first of the two things that "
        f"`gymnax.make` returns) or a function that makes a host environment; got {env!r}."
    )


def is_hosted(env: StaticEnv) -> bool:
    return isinstance(env.env, HostEnvironment)


def only_one_because(env: StaticEnv) -> str | None:
    """Why two of its instances cannot be open at once, if they cannot."""
    return env.env.only_one_because if isinstance(env.env, HostEnvironment) else None


def is_registered(env: Any) -> bool:
    """Whether it is a name that imports none of the user's code, so that a folder may hold it."""
    if not isinstance(env, str):
        return False
    prefix, _, rest = env.partition(":")
    return ":" not in (rest if prefix in LIBRARIES else env)


def by_name(env: Any) -> dict[str, Any]:
    """Takes one environment, a list of them or a dict that names them."""
    if isinstance(env, Mapping):
        pairs = list(env.items())
    else:
        pairs = list(map(_with_name, env if isinstance(env, list | tuple) else [env]))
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


def class_name(env: StaticEnv) -> str:
    """Of the user's own object, rather than of our adapter around it."""
    return getattr(env.env, "adapted_class", type(env.env).__name__)


def _with_name(env: Any) -> tuple[str, Any]:
    return (env, env) if isinstance(env, str) else (class_name(static := resolve(env)), static)


def _named(name: str) -> StaticEnv:
    prefix, colon, rest = name.partition(":")
    if name in BUILT_IN:
        return StaticEnv.of(BUILT_IN[name]())
    if prefix in LIBRARIES and colon:
        return LIBRARIES[prefix].adapter().named(rest)
    if colon:
        return resolve(_imported(name))
    if name in GYMNAX.adapter().names():
        return GYMNAX.adapter().named(name)
    error = unknown_name("environment", name, [*BUILT_IN, *GYMNAX.adapter().names()])
    raise InputError(f"{error} Other libraries' need a prefix: see `ddpg-jax envs`.")


def _imported(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if re.fullmatch(r"[\w.]+:[\w./-]+-v\d+", name) and not _is_misspelt_prefix(module):
        raise InputError(
            f"{name!r} is not MODULE:ATTRIBUTE. For an id that {module} registers with Gymnasium, "
            f"write 'gymnasium:{name}'."
        )
    if not all(word.isidentifier() for word in f"{module}.{attribute}".split(".")):
        raise InputError(_neither(name, "it is not MODULE:ATTRIBUTE"))
    try:
        found = pkgutil.resolve_name(f"{module}:")
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # From an import inside the user's module.
        raise InputError(_neither(name, f"there is no module {error.name}")) from None
    for word in attribute.split("."):
        if not hasattr(found, word):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise unknown_name(f"attribute of {module}", word, public)
        found = getattr(found, word)
    return found


def _is_misspelt_prefix(word: str) -> bool:
    return bool(difflib.get_close_matches(word, LIBRARIES, cutoff=0.8))


def _neither(name: str, cause: str) -> str:
    prefix = unknown_name("prefix", name.partition(":")[0], LIBRARIES)
    return f"Cannot import {name!r} as your own environment: {cause}. {prefix}"


def _on_device(env: Any) -> StaticEnv | None:
    if isinstance(env, Environment):
        return StaticEnv.of(env)
    if simulators.kind_by_type(env):
        return None
    # A wrapper need have no base class. gymnax's have no `unwrapped`, but forward `step_env`.
    forwarded = getattr(env, "step_env", None)
    layers = env, getattr(env, "unwrapped", None), getattr(forwarded, "__self__", None)
    for library in (GYMNAX, *LIBRARIES.values()):
        if library.base and any(descends_from(layer, library.base) for layer in layers):
            return library.adapter().adapt(env)
    return None
