"""Environments: the protocol, adapters for other libraries, and resolving an `env` argument."""

import difflib
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from ddpg_jax.backends.jax_internals import is_under_transformation
from ddpg_jax.envs.card_game import CardGame
from ddpg_jax.envs.host import styles, vector
from ddpg_jax.envs.host.closing import OpenEnvs, SimulatorThread
from ddpg_jax.envs.host.environment import HostEnvironment, numeric_defaults, probe, probe_vector
from ddpg_jax.envs.libraries import GYMNAX, LIBRARIES, descends_from
from ddpg_jax.envs.protocol import Environment, Step
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name

__all__ = ["BUILT_IN", "Environment", "StaticEnv", "Step", "by_name", "class_name", "resolve"]

BUILT_IN = {"CardGame-v0": CardGame}

# What a user may pass as `env`: a name, a JAX environment of any supported library, or a function
# that makes an environment. Those libraries share no base class.
type EnvLike = Any


def resolve(env: EnvLike) -> StaticEnv:
    """Converts a name, a JAX environment or a function that makes any kind to a `StaticEnv`."""
    if isinstance(env, StaticEnv):
        return env
    if isinstance(env, str):
        return _resolve_name(env)
    if callable(env) and (isinstance(env, type) or not _as_jax_env(env)):
        # The function may make a JAX environment from tracers, which belong to this thread.
        with OpenEnvs(SimulatorThread(in_place=is_under_transformation())) as open_envs:
            with open_envs.tracking_children():
                instance = open_envs.thread.call(styles.call_factory, env)
            if static := _as_jax_env(instance):
                return static
            return probe(env, instance, open_envs, numeric_defaults(env, instance))
    if static := _as_jax_env(env):
        return static
    if vector.is_vector(env):
        return probe_vector(env)
    if styles.simulator_class(env):
        raise InputError(
            f"Training needs several of this {type(env).__name__}, so pass a function that makes "
            f"one, as in `lambda: gymnasium.make(...)`, rather than the environment itself."
        )
    raise InputError(
        f"env must be a name, a JAX environment (such as the first of the two things that "
        f"`gymnax.make` returns) or a function that makes a host environment; got {env!r}."
    )


def is_hosted(env: StaticEnv) -> bool:
    """Whether the environment is stepped in Python, and not inside the compiled program."""
    return isinstance(env.env, HostEnvironment)


def single_instance_reason(env: StaticEnv) -> str | None:
    """Returns why the environment or its evaluation's allows only one open instance, or None."""
    hosts = (x.env for x in (env, env.for_evaluation) if isinstance(x.env, HostEnvironment))
    return next(filter(None, (host.single_instance_reason for host in hosts)), None)


def is_registered(env: EnvLike) -> bool:
    """Whether `env` is a name that imports no user code, so that a run folder may store it."""
    if not isinstance(env, str):
        return False
    prefix, _, rest = env.partition(":")
    return ":" not in (rest if prefix in LIBRARIES else env)


def by_name(env: EnvLike) -> dict[str, EnvLike]:
    """Returns a dict from names to environments, given one, a list of them or such a dict."""
    if isinstance(env, Mapping):
        pairs = list(env.items())
    else:
        pairs = list(map(_with_name, env if isinstance(env, list | tuple) else [env]))
    named: dict[str, EnvLike] = {}
    for name, entry in pairs:
        if not isinstance(name, str) or not name.isprintable() or not name:
            raise InputError(f"An environment's name must be printable text, got {name!r}.")
        if name in named:
            hint = "" if isinstance(entry, str) else " Name them: {'first': ..., 'second': ...}."
            raise InputError(f"env lists {name} twice.{hint}")
        named[name] = entry
    if not named:
        raise InputError("env must list at least one environment.")
    return named


def class_name(env: StaticEnv) -> str:
    """Returns the class name of the user's environment, and not that of the adapter around it."""
    return getattr(env.env, "adapted_class", type(env.env).__name__)


def _with_name(env: EnvLike) -> tuple[str, EnvLike]:
    return (env, env) if isinstance(env, str) else (class_name(static := resolve(env)), static)


def _resolve_name(name: str) -> StaticEnv:
    prefix, colon, rest = name.partition(":")
    if name in BUILT_IN:
        return StaticEnv.of(BUILT_IN[name]())
    if prefix in LIBRARIES and colon:
        return LIBRARIES[prefix].adapter().named(rest)
    if colon:
        return resolve(_import_object(name))
    if name in GYMNAX.adapter().names():
        return GYMNAX.adapter().named(name)
    error = unknown_name("environment", name, [*BUILT_IN, *GYMNAX.adapter().names()])
    raise InputError(f"{error} Names from other libraries need a prefix: see `ddpg-jax envs`.")


def _import_object(name: str) -> EnvLike:
    """Imports the object that a name of the form `MODULE:ATTRIBUTE` refers to."""
    module, _, attribute = name.partition(":")

    def cannot_import(cause: str) -> InputError:
        hint = unknown_name("prefix", module, LIBRARIES)
        return InputError(f"Cannot import {name!r} as your own environment: {cause}. {hint}")

    is_misspelt_prefix = difflib.get_close_matches(module, LIBRARIES, cutoff=0.8)
    if re.fullmatch(r"[\w.]+:[\w./-]+-v\d+", name) and not is_misspelt_prefix:
        raise InputError(
            f"{name!r} is not MODULE:ATTRIBUTE. For an id that {module} registers with Gymnasium, "
            f"write 'gymnasium:{name}'."
        )
    if not all(word.isidentifier() for word in f"{module}.{attribute}".split(".")):
        raise cannot_import("it is not MODULE:ATTRIBUTE")
    try:
        target = pkgutil.resolve_name(f"{module}:")
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # It came from an import inside the user's module.
        raise cannot_import(f"there is no module {error.name}") from None
    for word in attribute.split("."):
        if not hasattr(target, word):
            public = [member for member in dir(target) if not member.startswith("_")]
            raise unknown_name(f"attribute of {module}", word, public)
        target = getattr(target, word)
    return target


def _as_jax_env(env: object) -> StaticEnv | None:
    """Adapts a pure JAX environment of any supported library. Returns None for anything else."""
    if isinstance(env, Environment):
        return StaticEnv.of(env)
    if styles.simulator_class_by_base(env):
        return None
    # A wrapper need have no base class. gymnax's have no `unwrapped`, but forward `step_env`.
    forwarded = getattr(env, "step_env", None)
    layers = env, getattr(env, "unwrapped", None), getattr(forwarded, "__self__", None)
    for library in (GYMNAX, *LIBRARIES.values()):
        if library.base and any(descends_from(layer, library.base) for layer in layers):
            return library.adapter().adapt(env)
    return None
