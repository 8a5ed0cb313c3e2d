"""Turning a sweep's `space` and `seeds` into configurations and seeds."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ddpg_jax.config import Config, whole_number
from ddpg_jax.errors import InputError

MOST_MEMBERS = 1_000_000
_ENV_PARAM = "env_params."


def expand(config: Config, space: Any, seeds: Any) -> tuple[list[Config], list[int]]:
    """Every combination of the values in `space`, the last axis changing fastest, and the seeds."""
    if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
        raise InputError(f"space must be a dict such as {{'tau': [0.01, 0.02]}}, got {space!r}.")
    axes = {name: _axis(f"space[{name!r}]", values) for name, values in space.items()}
    if not isinstance(seeds, range) and np.ndim(seeds) == 0:  # NumPy would expand a range.
        seeds = range(whole_number("seeds", seeds, 1, MOST_MEMBERS))
    seeds = _axis("seeds", seeds)
    members = len(seeds) * math.prod(map(len, axes.values()))
    if members > MOST_MEMBERS:
        raise InputError(f"A sweep has at most {MOST_MEMBERS:,} members; this has {members:,}.")
    seeds = [whole_number("A seed", seed, 0, 2**32 - 1) for seed in seeds]
    _refuse_repeats("seeds", seeds)
    for name, values in axes.items():
        _refuse_repeats(f"space[{name!r}]", values)
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [_configured(config, point) for point in points], seeds


def setting(config: Config, name: str) -> Any:
    """The value in `config` of a field as `space` names it."""
    if name.startswith(_ENV_PARAM):
        return config.env_params[name.removeprefix(_ENV_PARAM)]
    return getattr(config, name)


def _configured(config: Config, point: Mapping[str, Any]) -> Config:
    fields = {name: value for name, value in point.items() if not name.startswith(_ENV_PARAM)}
    config = config.replace(**fields)
    overrides = {name.removeprefix(_ENV_PARAM): point[name] for name in point if name not in fields}
    return config.replace(env_params=config.env_params | overrides) if overrides else config


def _axis(name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, np.ndarray | jax.Array):
        values = values.tolist()
    if not isinstance(values, list | tuple | range) or len(values) == 0:
        raise InputError(f"{name} must be a list with at least one value, got {values!r}.")
    return values


def _refuse_repeats(name: str, values: Sequence[Any]) -> None:
    """A repeat would be the same run again, and be counted as new evidence."""
    seen = set()
    for value in values:
        key = value if isinstance(value, int | float) else repr(np.asarray(value).tolist())
        if key in seen:
            raise InputError(f"{name} lists {value!r} twice.")
        seen.add(key)
