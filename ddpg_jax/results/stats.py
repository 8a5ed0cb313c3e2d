"""Statistics over seeds. A failed run scores minus infinity, and one still to come is NaN."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from ddpg_jax.runs.plan import Scores

# Below this, even the range of the scores holds their median less than 93% of the time.
FEWEST_SEEDS_FOR_INTERVAL = 5
_RESAMPLES = 2000
_NUMBERS_AT_ONCE = 2**21


def interquartile_mean(scores: Float[np.ndarray, "*batch seeds"]) -> Float[np.ndarray, "*batch"]:
    """The mean over the last axis, without its lowest and highest quarters.

    This is the IQM of Agarwal et al. (2021). Quarters are rounded down, and NaN is skipped.
    """
    count, rank = (~np.isnan(scores)).sum(-1, keepdims=True), np.arange(scores.shape[-1])
    kept = (rank >= count // 4) & (rank < count - count // 4)
    with np.errstate(invalid="ignore"):
        return np.sort(scores).sum(-1, where=kept) / kept.sum(-1)


def confidence_interval(scores: Float[np.ndarray, "envs seeds"]) -> tuple[float, float]:
    """Returns a 95% stratified bootstrap confidence interval for the interquartile mean.

    Seeds are resampled within each environment. Both ends are NaN with too few seeds.
    """
    strata, seeds = scores.shape
    if seeds < FEWEST_SEEDS_FOR_INTERVAL:
        return np.nan, np.nan
    rows, cut = min(max(_NUMBERS_AT_ONCE // scores.size, 1), _RESAMPLES), scores.size // 4
    means = []
    for start in range(0, _RESAMPLES, rows):
        resamples = np.sort(scores.ravel()[_resamples(strata, seeds, start, rows)])
        means.append(resamples[:, cut : scores.size - cut].mean(1))
    ordered = np.sort(np.concatenate(means))
    # No interpolation, which would turn an infinite end into NaN.
    outside = int(_tail(strata, seeds) * len(ordered))
    return ordered[outside], ordered[-1 - outside]


def pooled_iqm(scores: Scores) -> Float[np.ndarray, " configs"]:
    """Returns each configuration's interquartile mean over environments and seeds together."""
    return interquartile_mean(scores.reshape(len(scores), scores.shape[1] * scores.shape[2]))


def ranking_score(scores: Scores) -> Float[np.ndarray, " configs"]:
    """Returns the number that configurations are ranked by, which a failure never raises.

    It is the IQM of a configuration without failures. The IQM would trim a few failures away, so
    one that has any gets `limit - |limit| * failure_rate`, where `limit` is the lower confidence
    limit of its median. It is minus infinity if any environment's IQM is.
    """
    pooled = np.sort(scores.reshape(len(scores), scores.shape[1] * scores.shape[2]))
    count, failures = (~np.isnan(pooled)).sum(1), np.isneginf(pooled).sum(1)
    # The order statistic of a 95% sign test, but no lower than any that the IQM keeps.
    rank = np.maximum(count // 4, count / 2 - np.sqrt(count)).astype(int)
    iqm = interquartile_mean(pooled)
    limit = np.minimum(pooled[np.arange(len(pooled)), rank], iqm)
    with np.errstate(invalid="ignore"):
        values = np.where(failures > 0, limit - abs(limit) * failures / count, iqm)
    return np.where(np.isneginf(interquartile_mean(scores)).any(1), -np.inf, values)


def ranking(scores: Scores) -> Int[np.ndarray, " ranked"]:
    """Returns the configurations that have a score, from the highest `ranking_score` down.

    Last come those for which that is minus infinity, and before them those with so few seeds
    finished that one lucky seed could lead.
    """
    seeds, failures = (~np.isnan(scores[:, 0])).sum(1), np.isneginf(scores).sum((1, 2))
    is_early = seeds < min(seeds.max(), FEWEST_SEEDS_FOR_INTERVAL)
    values = ranking_score(scores)
    finite_iqm = pooled_iqm(np.where(np.isfinite(scores), scores, np.nan))
    order = np.lexsort([-finite_iqm, failures, -values, is_early, np.isneginf(values)])
    return order[seeds[order] > 0]


def normalized(
    scores: Scores, ends: Sequence[tuple[float, float]] | None = None
) -> Float[np.ndarray, "configs begun seeds"]:
    """Puts all environments' scores on one scale, as `(score - low) / (high - low)`.

    Environments that have not begun are left out, and the others keep equally many seeds.

    Args:
        scores: The raw scores.
        ends: Each environment's `(low, high)`. By default its `percentile_range`, and a lone
            environment stays as it is.
    """
    if ends is None and scores.shape[1] == 1:
        return scores
    lows, highs = np.transpose(ends or [*map(percentile_range, scores.swapaxes(0, 1))])
    scores = (scores - lows[:, None]) / (highs - lows)[:, None]
    if (begun := ~np.isnan(scores).all((0, 2))).any():
        scores = scores[:, begun]
    known = ~np.isnan(scores)
    return np.where(known.cumsum(2) <= known.sum(2).min(1)[:, None, None], scores, np.nan)


def probability_of_best(scores: Scores) -> Float[np.ndarray, " configs"]:
    """Returns, for each configuration, the probability that its true IQM is the highest.

    That is the fraction of bootstrap resamples that it wins. All get the same seeds, as they did in
    training, and the resamples' spread is widened as Student's t is over a normal distribution.
    """
    count, strata, seeds = scores.shape
    if seeds < 2:
        return np.full(count, np.nan)
    finite = scores[np.isfinite(scores)]
    failure_score = finite.min() - np.ptp(finite) if finite.size else 0
    flat = np.maximum(scores, failure_score).reshape(count, -1)
    indices, freedom = _resamples(strata, seeds, 0, _RESAMPLES), strata * (seeds - 1)
    spread = np.random.default_rng(0).chisquare(freedom, _RESAMPLES) / freedom
    centres = interquartile_mean(flat)[:, None]
    resampled = np.array([interquartile_mean(row[indices]) for row in flat])
    means = centres + (resampled - centres) * np.sqrt(seeds / (seeds - 1) / spread)
    wins = means == means.max(0)
    return (wins / wins.sum(0)).mean(1)


def percentile_range(scores: Float[np.ndarray, "..."]) -> tuple[float, float]:
    """Returns the 5th and 95th percentiles of the finite scores, which resist an outlier."""
    finite = scores[np.isfinite(scores)]
    low, high = np.percentile(finite, [5, 95]) if finite.size else (0, 1)
    if low == high and finite.size:  # A sparse task, on which nearly every member scores the same.
        low, high = finite.min(), finite.max()
    return float(low), float(high if high > low else low + 1)


@functools.lru_cache(maxsize=4)
def _resamples(strata: int, seeds: int, start: int, rows: int) -> Int[np.ndarray, "rows scores"]:
    """Flat indices of `rows` resamples. The same scores always get the same interval."""
    indices = np.random.default_rng(start).integers(seeds, size=(rows, strata, seeds))
    return (indices + seeds * np.arange(strata)[:, None]).reshape(rows, -1)


@functools.cache
def _tail(strata: int, seeds: int) -> float:
    """The fraction of resamples to leave out at each end: Hesterberg's expanded percentile.

    With few seeds, 2.5% gives too narrow an interval, just as a normal quantile does in place of
    Student's.
    """
    from scipy import special  # Slow to import.

    quantile = special.stdtrit(strata * (seeds - 1), 0.025)
    return float(special.ndtr(quantile * math.sqrt(seeds / (seeds - 1))))
