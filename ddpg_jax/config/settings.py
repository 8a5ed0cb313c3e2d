"""Hyperparameters as plain Python values, for storing, comparing and printing them."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from ddpg_jax.config import parts
from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import is_sequence
from ddpg_jax.config.presets import PRESETS

# What a `Config` means in a sweep depends on its nearest preset, so a newer preset must not draw
# one away from these. It competes only for a `Config` with a `_family` that these all lack.
_FIRST_PRESETS = ("default", "plain", "paper", "td3", "d4pg", "sac", "large")


def as_plain(value: Any) -> Any:
    """Converts arrays and containers to numbers, tuples and dicts. A custom part stays as it is.

    A float32 becomes the float of its shortest decimal, so 0.1 stays 0.1.
    """
    if isinstance(value, Mapping):
        return {name: as_plain(item) for name, item in value.items()}
    if isinstance(value, jax.Array | np.ndarray):
        value = np.asarray(value)[()]
    if isinstance(value, np.ndarray) or (is_sequence(value) and not parts.is_part(value)):
        return tuple(map(as_plain, value))
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def identity(value: object) -> Hashable:
    """Returns a hashable key, which is equal for two values that give the same run."""
    if parts.is_part(value):
        return parts.Missing(parts.name_of(value))
    match value := as_plain(value):
        case dict():
            return frozenset((name, identity(item)) for name, item in value.items())
        case tuple():
            return tuple(map(identity, value))
        case float() if not value.is_integer():
            return float(np.float32(value))
    return value if isinstance(value, Hashable) else repr(value)


def shown(value: object) -> str:
    """Formats a hyperparameter's value for a message or a table."""
    if parts.is_part(value):
        return parts.name_of(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(shown, value))}]"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def nearest_preset(config: Config) -> tuple[str, dict[str, Any]]:
    """Returns the preset from which the fewest changes lead to `config`, and those changes."""

    def changes(preset: str) -> dict[str, Any]:
        settings, base = config.settings(), Config.preset(preset).settings()
        return {name: x for name, x in settings.items() if identity(x) != identity(base[name])}

    families = {name: _family(Config.preset(name)) for name in PRESETS}
    candidates = list(_FIRST_PRESETS)
    if _family(config) not in map(families.get, _FIRST_PRESETS):
        candidates += [name for name in PRESETS if families[name] == _family(config)]
    preset = min(candidates, key=lambda name: len(changes(name)))
    return preset, changes(preset)


def _family(config: Config) -> Hashable:
    """The choices that came into the package together with a preset."""
    return config.architecture, config.update_noise_clip is not None
