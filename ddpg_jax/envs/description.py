"""What a run folder records of an environment, to tell later whether another is the same."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax import keys
from ddpg_jax.config import as_plain, identity
from ddpg_jax.envs import StaticEnv, class_name
from ddpg_jax.envs.params import flattened
from ddpg_jax.envs.task import Task


def describe(given: Any, env: StaticEnv, overrides: dict[str, Any]) -> dict[str, Any]:
    """As JSON. `given` is what the user passed, and `env` what that resolved to."""
    defaults = flattened(env.env.default_params)
    scalars = {
        name: as_plain(value)
        for name, value in defaults.items()
        if isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
        and np.ndim(value) == 0
        and np.isfinite(value)
    }
    return {
        "registered_as": given if isinstance(given, str) else None,
        "class": class_name(env),
        "default_params": scalars,
        "programs": {_tracer(): _program_digest(env, overrides)},
    }


def differences(name: str, stored: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    was, has = stored["default_params"], now["default_params"]
    changed = [key for key in was if key in has and identity(was[key]) != identity(has[key])]
    if stored["class"] != now["class"]:
        yield f"environment {name} was a {stored['class']} and is now a {now['class']}"
    elif changed:
        for key in changed:
            yield f"{name}'s default {key} was {was[key]} and is now {has[key]}"
    elif any(stored["programs"].get(key, new) != new for key, new in now["programs"].items()):
        yield f"the code or attributes of environment {name} have changed"


def _tracer() -> str:
    """Digests are comparable only within one of these."""
    return f"jax {jax.__version__} on {jax.default_backend()}"


def _program_digest(env: StaticEnv, overrides: dict[str, Any]) -> str:
    """Of the traced computation, which covers code, attributes and globals but not comments."""

    def first_step(root: jax.Array, overrides: dict[str, Any]) -> Any:
        task, key = Task(env.env, overrides), keys.wrap(root)
        episode, bounds = task.reset(key), task.bounds
        action = jax.random.normal(key, bounds.low.shape, jnp.float32)
        return episode, bounds, task.step(key, episode, action)

    text = jax.jit(first_step).lower(keys.root(0), overrides).as_text()
    return hashlib.sha256(text.encode()).hexdigest()
