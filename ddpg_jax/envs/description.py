"""What a run folder records of an environment, to tell later whether another is the same."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ddpg_jax.backends import behaviour, digests
from ddpg_jax.backends.digests import Record
from ddpg_jax.config.settings import as_plain, identity
from ddpg_jax.envs import StaticEnv, class_name, is_registered, seeded_steps
from ddpg_jax.envs.host import provenance
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.params import Variation, flattened
from ddpg_jax.envs.varied import varied


def describe(given: Any, env: StaticEnv, observed: Record | None) -> Record:
    """As JSON. `given` is what the user passed, and `env` what that resolved to."""
    defaults = flattened(env.env.default_params)
    scalars = {
        name: as_plain(value)
        for name, value in defaults.items()
        if isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
        and np.ndim(value) == 0
        and np.isfinite(value)
    }
    arguments = {"arguments": env.env.arguments} if isinstance(env.env, HostEnvironment) else {}
    return {
        "registered_as": given if is_registered(given) else None,
        "class": class_name(env),
        "default_params": scalars,
        **(observed or {}),
        "programs": (observed or {}).get("programs", {}) | arguments,
    }


def observe(env: StaticEnv, variation: Variation, stored: Record | None = None) -> Record:
    """The part of a description for which the environment has to run."""
    if isinstance(env.env, HostEnvironment):
        return seeded_steps.on_host(env, variation)
    return seeded_steps.on_device(varied(env, variation), variation, stored)


def differences(name: str, stored: Record, now: Record) -> Iterator[str]:
    was, has = stored["default_params"], now["default_params"]
    changed = [key for key in was if key in has and identity(was[key]) != identity(has[key])]
    found = _in_behaviour(stored, now)
    if stored["class"] != now["class"]:
        yield f"environment {name} was a {stored['class']} and is now a {now['class']}"
    elif changed:
        for key in changed:
            yield f"{name}'s default {key} was {was[key]} and is now {has[key]}"
    elif found or digests.differ(stored["programs"], now["programs"]):
        details = f": {', '.join(found)}" if found else ""
        yield f"the code or attributes of environment {name} have changed{details}"


def _in_behaviour(stored: Record, now: Record) -> list[str]:
    if "behaviour" not in stored or "behaviour" not in now:
        return []
    series = behaviour.differences(stored["behaviour"], now["behaviour"])
    first = {name.partition(":")[0]: values for name, values in reversed(series.items())}
    found = [f"its {name} differ ({values})" for name, values in reversed(first.items())]
    repeats = stored.get("repeats", True) and now.get("repeats", True)
    made = stored.get("provenance", {}), now.get("provenance", {})
    return found + provenance.changes(*made, repeats)
