"""Checks that an environment's first steps give valid data to learn from."""

import math

import numpy as np
from jaxtyping import Float

from ddpg_jax.buffers.layout import ROUNDING, narrow_parts
from ddpg_jax.buffers.transitions import is_valid
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import is_float

# A problem must persist for this many steps, so that a rare bad step is never mistaken for one.
STEPS = 32
# Below this, float32 keeps two decimals, and a change that it loses is a solver's rounding noise.
_LARGE = 2.0**17


type _Entries = Float[np.ndarray, "steps entries"]


def diagnose(packing: Packing, obs: _Entries, next_obs: _Entries, reward: np.ndarray) -> str | None:
    """Returns why training could not learn from steps like these, or None if it could.

    The observations are in float64, as `Packing.entries` gives them.
    """
    is_invalid = ~(is_valid(obs) & is_valid(next_obs))
    is_dropped = is_invalid.any(1) | ~is_valid(reward)
    if not is_dropped.all():
        obs, next_obs = obs[~is_dropped], next_obs[~is_dropped]
        return _lost_in_float32(packing, obs, next_obs) or _lost_in_replay(packing, next_obs)
    # Name the reward or the entry of the observation that is invalid most often.
    entry = int(is_invalid.sum(0).argmax())
    name = packing.entry_name(entry)
    values = np.where(is_valid(obs[:, entry]), next_obs[:, entry], obs[:, entry])
    if (~is_valid(reward)).sum() > is_invalid[:, entry].sum():
        name, values = "the reward", reward
    bad = values[~is_valid(values)]
    return (
        f"Training would drop every step: {name} was {bad[0]:g} in {len(bad)} of the first "
        f"{len(values)}. Observations and rewards must be finite and below 1e16, and a discrete "
        f"value within its bounds. Clip it in the environment, for example to a sensor's range."
    )


def _lost_in_replay(packing: Packing, obs: _Entries) -> str | None:
    """Names an array whose values its declared dtype, in which replay stores it, cannot hold."""
    ends = np.cumsum([math.prod(part.shape) for part in packing.parts])
    by_part = dict(zip(packing.parts, np.split(obs, ends[:-1], 1), strict=True))
    for part in narrow_parts(packing):
        values, rounding = by_part[part], ROUNDING if is_float(part.dtype) else 0
        with np.errstate(invalid="ignore", over="ignore"):
            stored = values.astype(part.dtype).astype(np.float64)
        if not part.choices and (is_lost := ~np.isclose(stored, values, rounding, rounding)).any():
            return (
                f"{part.path} is declared as {part.dtype}, in which replay stores it, but has the "
                f"value {values[is_lost][0]:g}. Declare the dtype that it has."
            )
    return None


def _lost_in_float32(packing: Packing, obs: _Entries, next_obs: _Entries) -> str | None:
    """Names an entry of the observation whose changes are too small for float32 to represent."""
    # An entry that is constant in a step may still differ between episodes.
    change = abs(np.where(next_obs != obs, next_obs, np.roll(obs, 1, 0)) - obs)
    resolution = np.spacing(abs(obs).astype(np.float32))
    has_changed = change > 4 * np.spacing(abs(obs))
    is_lost = has_changed & (change < resolution / 2) & (abs(obs) >= _LARGE)
    for entry in np.flatnonzero(2 * is_lost.sum(0) > has_changed.sum(0)).tolist():
        row = is_lost[:, entry].argmax()
        return (
            f"{packing.entry_name(entry)} is about {obs[row, entry]:.3g} and changes by "
            f"{change[row, entry]:.3g}, but networks and replay hold float32, whose values are "
            f"{resolution[row, entry]:.3g} apart there. Subtract its offset in the environment."
        )
    return None
