"""Statistics over seeds. A failed run scores minus infinity."""

import numpy as np

# With fewer seeds than this, a bootstrap interval is much too narrow to mean what it says.
FEWEST_SEEDS_FOR_INTERVAL = 5
_RESAMPLES = 2000


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean over the last axis, without its lowest and highest quarters (rounded down)."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def interval(scores: np.ndarray) -> tuple[float, float]:
    """A 95% percentile-bootstrap interval for the interquartile mean; NaN with too few seeds."""
    if len(scores) < FEWEST_SEEDS_FOR_INTERVAL:
        return np.nan, np.nan
    rng = np.random.default_rng(0)
    batches = np.array_split(np.arange(_RESAMPLES), min(1 + len(scores) // 1000, _RESAMPLES))
    means = [interquartile_mean(rng.choice(scores, (len(rows), len(scores)))) for rows in batches]
    # No interpolation, which would turn an infinite end into NaN.
    low, high = np.quantile(np.concatenate(means), [0.025, 0.975], method="inverted_cdf")
    return low, high
