"""What a run folder records about an environment, to check later that it has not changed."""

from collections.abc import Iterator

import jax
import numpy as np

from ddpg_jax.backends import behaviour, digests
from ddpg_jax.backends.digests import Record
from ddpg_jax.config.settings import as_plain, identity
from ddpg_jax.envs import EnvLike, StaticEnv, class_name, is_registered, seeded_steps
from ddpg_jax.envs.host import provenance
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.params import Variation, flatten_params
from ddpg_jax.envs.task import with_variation


def describe(argument: EnvLike, env: StaticEnv, observed: Record | None) -> Record:
    """Returns the description of an environment, as JSON.

    Args:
        argument: What the user passed as `env`.
        env: What that resolved to.
        observed: The result of `observe`, if the environment has been run.
    """
    defaults = flatten_params(env.env.default_params)
    scalars = {
        name: as_plain(value)
        for name, value in defaults.items()
        if isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
        and np.ndim(value) == 0
        and np.isfinite(value)
    }
    arguments = {"arguments": env.env.arguments} if isinstance(env.env, HostEnvironment) else {}
    return {
        "registered_as": argument if is_registered(argument) else None,
        "class": class_name(env),
        "default_params": scalars,
        **(observed or {}),
        "programs": (observed or {}).get("programs", {}) | arguments,
    }


def observe(env: StaticEnv, variation: Variation, stored: Record | None = None) -> Record:
    """Runs the environment on fixed seeds, for the part of its description that needs that."""
    if isinstance(env.env, HostEnvironment):
        return seeded_steps.on_host(env, variation)
    return seeded_steps.on_device(with_variation(env, variation), variation, stored)


def differences(name: str, stored: Record, current: Record) -> Iterator[str]:
    """Yields a phrase for each way in which the environment differs from its stored description."""
    old, new = stored["default_params"], current["default_params"]
    changed = [key for key in old if key in new and identity(old[key]) != identity(new[key])]
    changes = _behaviour_changes(stored, current)
    if stored["class"] != current["class"]:
        yield f"environment {name} was a {stored['class']} and is now a {current['class']}"
    elif changed:
        for key in changed:
            yield f"{name}'s default {key} was {old[key]} and is now {new[key]}"
    elif changes or digests.differ(stored["programs"], current["programs"]):
        details = f": {', '.join(changes)}" if changes else ""
        yield f"the code or attributes of environment {name} have changed{details}"


def _behaviour_changes(stored: Record, current: Record) -> list[str]:
    if "behaviour" not in stored or "behaviour" not in current:
        return []
    series = behaviour.differences(stored["behaviour"], current["behaviour"])
    # Series are named like "rewards: episode 2". Only the first of each kind is reported.
    first = {name.partition(":")[0]: values for name, values in reversed(series.items())}
    changes = [f"its {name} differ ({values})" for name, values in reversed(first.items())]
    repeats = stored.get("repeats", True) and current.get("repeats", True)
    provenances = stored.get("provenance", {}), current.get("provenance", {})
    return changes + provenance.changes(*provenances, repeats)
