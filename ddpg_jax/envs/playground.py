"""The adapter for MuJoCo Playground's environments, on either implementation of MJX."""

import contextlib
import functools
import io

import jax
from mujoco_playground import MjxEnv, registry

from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs import physics
from ddpg_jax.envs.libraries import checking_options
from ddpg_jax.envs.mjx_models import Randomizer
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name

_IMPLEMENTATIONS = ("jax", "warp")
# What may follow a name, as in "Go1Getup+warp", for where only text can be given.
_SUFFIXES = ("warp", "randomize")


def names() -> list[str]:
    """Returns the names of Playground's environments."""
    return list(registry.ALL_ENVS)


@functools.cache
def named(name: str) -> StaticEnv:
    """Makes the Playground environment of this name."""
    return load(name, False, {})


@as_libraries_expect()
def load(name: str, randomize: Randomizer | bool, options: dict[str, object]) -> StaticEnv:
    """Like `named`, with a randomiser (its own, if True) and overrides of its config."""
    name, *suffixes = name.split("+")
    if name not in names():
        raise unknown_name("Playground environment", name, names())
    for suffix in set(suffixes) - set(_SUFFIXES):
        raise unknown_name("suffix of a Playground name", suffix, _SUFFIXES)
    # The same on every device, so that a run folder resumes on any of them.
    impl = options.get("impl", "warp" if "warp" in suffixes else "jax")
    if impl not in _IMPLEMENTATIONS:
        raise unknown_name("impl", str(impl), _IMPLEMENTATIONS)
    if impl != "jax" or "impl" in registry.get_default_config(name):  # One task has no choice.
        options = {**options, "impl": impl}
    randomize = randomize or "randomize" in suffixes
    randomizer = _own_randomizer(name) if randomize is True else randomize or None
    with jax.ensure_compile_time_eval(), checking_options(name, options):
        env = registry.load(name, config_overrides=options)
    return adapt(env, randomizer)


def adapt(env: MjxEnv, randomizer: Randomizer | None = None) -> StaticEnv:
    """Adapts a Playground environment, with the time limit and action repeat of its config."""
    name, config = type(env.unwrapped).__name__, getattr(env.unwrapped, "_config", {})
    if config.get("vision"):
        raise InputError(
            f"{name} has `vision` on, and Playground's renderer is made for one fixed batch of "
            f"worlds, which a trainer that evaluates and resets in other batches cannot use."
        )
    if config.get("episode_length") is None:
        raise InputError(
            f"{name} needs an `episode_length` in the config that it gives MjxEnv: Playground's "
            f"environments leave the time limit to the trainer."
        )
    model_attr = "_mjx_model" if hasattr(env.unwrapped, "_mjx_model") else None
    timing = config["episode_length"], config.get("action_repeat", 1)
    return physics.adapt(env, env.mj_model, model_attr, *timing, randomizer)


def _own_randomizer(name: str) -> Randomizer:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a line for each that has none.
        own = {each: x for each in names() if (x := registry.get_domain_randomizer(each))}
    if name not in own:
        raise InputError(
            f"Playground has no domain randomiser for {name}. Pass a function as `randomize`, or "
            f"set `env_ranges`. These have one: {', '.join(own)}."
        )
    return own[name]
