"""Checks that an environment's first steps give valid data to learn from."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddpg_jax.buffers.transitions import is_valid
from ddpg_jax.spaces.packing import Packing

# A problem must persist for this many steps, so that a rare bad step is never mistaken for one.
STEPS = 32
# Below this, float32 keeps two decimals, and a change that it loses is a solver's rounding noise.
_LARGE = 2.0**17


class Steps(NamedTuple):
    """Some transitions, whose observations are in float64, as `Packing.entries` gives them."""

    obs: Float[np.ndarray, "steps entries"]
    next_obs: Float[np.ndarray, "steps entries"]
    reward: Float[np.ndarray, " steps"]


def diagnose(packing: Packing, steps: Steps) -> str | None:
    """Returns why training could not learn from steps like these, or None if it could."""
    is_invalid = ~(is_valid(steps.obs) & is_valid(steps.next_obs))
    is_dropped = is_invalid.any(1) | ~is_valid(steps.reward)
    if is_dropped.all():
        return _always_dropped(packing, steps, is_invalid)
    return _lost_in_float32(packing, steps.obs[~is_dropped], steps.next_obs[~is_dropped])


def _always_dropped(packing: Packing, steps: Steps, is_invalid: np.ndarray) -> str:
    """Names the reward or the entry of the observation that is invalid most often."""
    entry = int(is_invalid.sum(0).argmax())
    name = packing.entry_name(entry)
    values = np.where(is_valid(steps.obs[:, entry]), steps.next_obs[:, entry], steps.obs[:, entry])
    if (~is_valid(steps.reward)).sum() > is_invalid[:, entry].sum():
        name, values = "the reward", steps.reward
    bad = values[~is_valid(values)]
    return (
        f"Training would drop every step: {name} was {bad[0]:g} in {len(bad)} of the first "
        f"{len(values)}. Observations and rewards must be finite and below 1e16, and a discrete "
        f"value within its bounds. Clip it in the environment, for example to a sensor's range."
    )


def _lost_in_float32(packing: Packing, obs: np.ndarray, next_obs: np.ndarray) -> str | None:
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
