"""What a run folder records of an environment, to tell later whether another is the same."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.configuration.settings import as_plain, identity
from ddpg_jax.envs import StaticEnv, class_name, is_registered
from ddpg_jax.envs.host import HostEnvironment
from ddpg_jax.envs.identity import up_to_date
from ddpg_jax.envs.params import Variation, flattened
from ddpg_jax.envs.task import Task
from ddpg_jax.support import digests, keys


def describe(given: Any, env: StaticEnv, variation: Variation) -> dict[str, Any]:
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
        "registered_as": given if is_registered(given) else None,
        "class": class_name(env),
        "default_params": scalars,
        "programs": _digests(env, variation) | _arguments(env),
    }


def differences(name: str, stored: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    was, has = stored["default_params"], now["default_params"]
    changed = [key for key in was if key in has and identity(was[key]) != identity(has[key])]
    if stored["class"] != now["class"]:
        yield f"environment {name} was a {stored['class']} and is now a {now['class']}"
    elif changed:
        for key in changed:
            yield f"{name}'s default {key} was {was[key]} and is now {has[key]}"
    elif digests.differ(stored["programs"], now["programs"]):
        yield f"the code or attributes of environment {name} have changed"


def _arguments(env: StaticEnv) -> dict[str, str]:
    return {"arguments": env.env.arguments} if isinstance(env.env, HostEnvironment) else {}


@up_to_date
def _digests(env: StaticEnv, variation: Variation) -> dict[str, str]:
    def first_step(root: jax.Array, variation: Variation) -> Any:
        task, key = Task(env.env, variation), keys.wrap(root)
        episode, bounds = task.reset(key), task.bounds
        action = jax.random.normal(key, bounds.low.shape, jnp.float32)
        return episode, bounds, task.step(key, episode, action)

    return digests.of(first_step, keys.root(0), variation)
