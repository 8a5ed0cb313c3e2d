"""Statistics over seeds. A failed run scores minus infinity, and one still to come is NaN."""

import functools
import math
from typing import Any

import numpy as np

# Below this, even the range of the scores holds their median less than 93% of the time.
FEWEST_SEEDS_FOR_INTERVAL = 5
_RESAMPLES = 2000
_NUMBERS_AT_ONCE = 2**21


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean over the last axis, without its lowest and highest quarters (rounded down)."""
    count, rank = (~np.isnan(scores)).sum(-1, keepdims=True), np.arange(scores.shape[-1])
    kept = (rank >= count // 4) & (rank < count - count // 4)
    with np.errstate(invalid="ignore"):
        return np.sort(scores).sum(-1, where=kept) / kept.sum(-1)


def interval(scores: np.ndarray) -> tuple[float, float]:
    """A 95% bootstrap interval for the interquartile mean of `[environments, seeds]` scores.

    Seeds are resampled within each environment. NaN with too few seeds.
    """
    strata, seeds = scores.shape
    if seeds < FEWEST_SEEDS_FOR_INTERVAL:
        return np.nan, np.nan
    rows, cut = min(max(_NUMBERS_AT_ONCE // scores.size, 1), _RESAMPLES), scores.size // 4
    means = []
    for start in range(0, _RESAMPLES, rows):
        resamples = np.sort(scores.ravel()[_picks(strata, seeds, start, rows)])
        means.append(resamples[:, cut : scores.size - cut].mean(1))
    ordered = np.sort(np.concatenate(means))
    # No interpolation, which would turn an infinite end into NaN.
    outside = int(_tail(strata, seeds) * len(ordered))
    return ordered[outside], ordered[-1 - outside]


def pooled_iqm(scores: np.ndarray) -> np.ndarray:
    """From `[configurations, environments, seeds]` to `[configurations]`."""
    return interquartile_mean(scores.reshape(len(scores), scores.shape[1] * scores.shape[2]))


def merit(scores: np.ndarray) -> np.ndarray:
    """What `[configurations, environments, seeds]` are ranked by, which a failure never raises.

    It is the IQM of a configuration without failures. The IQM would trim a few failures away, so
    one that has any is credited only with the lower confidence limit of its median, less that
    limit's size times its failure rate. It is minus infinity if any environment's IQM is.
    """
    pooled = np.sort(scores.reshape(len(scores), scores.shape[1] * scores.shape[2]))
    count, failures = (~np.isnan(pooled)).sum(1), np.isneginf(pooled).sum(1)
    # The order statistic of a 95% sign test, but no lower than any that the IQM keeps.
    place = np.maximum(count // 4, count / 2 - np.sqrt(count)).astype(int)
    iqm = interquartile_mean(pooled)
    limit = np.minimum(pooled[np.arange(len(pooled)), place], iqm)
    with np.errstate(invalid="ignore"):
        merits = np.where(failures > 0, limit - abs(limit) * failures / count, iqm)
    return np.where(np.isneginf(interquartile_mean(scores)).any(1), -np.inf, merits)


def ranking(scores: np.ndarray) -> np.ndarray:
    """The configurations that have a score, in order of `merit`.

    Last come those without any merit, and before them those with so few seeds finished that one
    lucky seed could lead.
    """
    seeds, failures = (~np.isnan(scores[:, 0])).sum(1), np.isneginf(scores).sum((1, 2))
    is_early = seeds < min(seeds.max(), FEWEST_SEEDS_FOR_INTERVAL)
    merits, of_sound = merit(scores), pooled_iqm(np.where(np.isfinite(scores), scores, np.nan))
    order = np.lexsort([-of_sound, failures, -merits, is_early, np.isneginf(merits)])
    return order[seeds[order] > 0]


def normalized(scores: np.ndarray, ends: Any = None) -> np.ndarray:
    """`[configurations, environments, seeds]` on one scale, given each environment's 0 and 1.

    By default those are its `usual_range`, and a lone environment stays as it is. Each environment
    that has begun keeps equally many seeds.
    """
    if ends is None and scores.shape[1] == 1:
        return scores
    lows, highs = np.transpose(ends or [usual_range(each) for each in scores.swapaxes(0, 1)])
    scores = (scores - lows[:, None]) / (highs - lows)[:, None]
    if (begun := ~np.isnan(scores).all((0, 2))).any():
        scores = scores[:, begun]
    known = ~np.isnan(scores)
    return np.where(known.cumsum(2) <= known.sum(2).min(1)[:, None, None], scores, np.nan)


def chances_of_best(scores: np.ndarray) -> np.ndarray:
    """For each of `[configurations, environments, seeds]`, that its true IQM is the highest.

    It is the share of resamples that it wins. All get the same seeds, as they did in training, and
    their spread is widened as Student's is over a normal one.
    """
    count, strata, seeds = scores.shape
    if seeds < 2:
        return np.full(count, np.nan)
    sound = scores[np.isfinite(scores)]
    flat = np.maximum(scores, sound.min() - np.ptp(sound) if sound.size else 0).reshape(count, -1)
    picks, freedom = _picks(strata, seeds, 0, _RESAMPLES), strata * (seeds - 1)
    spread = np.random.default_rng(0).chisquare(freedom, _RESAMPLES) / freedom
    centres = interquartile_mean(flat)[:, None]
    resampled = np.array([interquartile_mean(own[picks]) for own in flat])
    means = centres + (resampled - centres) * np.sqrt(seeds / (seeds - 1) / spread)
    wins = means == means.max(0)
    return (wins / wins.sum(0)).mean(1)


def usual_range(scores: np.ndarray) -> tuple[float, float]:
    """The 5th and 95th percentiles of the sound scores, which a lone outlier does not move."""
    sound = scores[np.isfinite(scores)]
    low, high = np.percentile(sound, [5, 95]) if sound.size else (0, 1)
    if low == high and sound.size:  # A sparse task, on which nearly every member scores the same.
        low, high = sound.min(), sound.max()
    return float(low), float(high if high > low else low + 1)


@functools.lru_cache(maxsize=4)
def _picks(strata: int, seeds: int, start: int, rows: int) -> np.ndarray:
    """Flat indices of `rows` resamples. The same scores always get the same interval."""
    picks = np.random.default_rng(start).integers(seeds, size=(rows, strata, seeds))
    return (picks + seeds * np.arange(strata)[:, None]).reshape(rows, -1)


@functools.cache
def _tail(strata: int, seeds: int) -> float:
    """The share of resamples to leave out at each end: Hesterberg's expanded percentile.

    With few seeds, 2.5% gives too narrow an interval, for the reasons that a normal quantile does
    where Student's is due.
    """
    from scipy import special  # Slow to import.

    quantile = special.stdtrit(strata * (seeds - 1), 0.025)
    return float(special.ndtr(quantile * math.sqrt(seeds / (seeds - 1))))
