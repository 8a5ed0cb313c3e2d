"""Which fields mattered to a sweep, by an additive model of how its runs ranked."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddpg_jax.config.settings import identity
from ddpg_jax.runs.plan import Plan

_MOST_PIECES = 4
_ROWS_PER_TERM = 4
# A grid axis with more numbers than this gets a smooth curve, and one with more names is left out.
_MOST_LEVELS, _MOST_NAMES = 16, 256
_MOST_ROWS = 20_000
# In standing, which runs from 0 for the worst run to 1 for the best.
_AS_GOOD = 0.1
_NEGLIGIBLE = 0.05
# How often a field that does nothing may be taken to matter.
_CHANCE = 0.01
# Where most leaders contradict the fit, so many of them can give advice in its place.
_FEWEST_LEADERS = 5
_USUAL_LEADERS, _MOST_LEADERS = 10, 100


class Effect(NamedTuple):
    """One field's part in the ranking.

    Attributes:
        importance: The share of the variance in standing that only this field explains. It is 0
            if the other fields leave nearly none, and NaN if there is too little evidence.
        values: Those that were tried, or a fine ladder between the outermost.
        standing: The model's for each of `values`, with the other fields averaged.
        good: The values that are about as good as the best, or none with too little evidence.
        edge: "low" or "high", if the field matters and its best values reach that end.
    """

    field: str
    importance: float
    values: Sequence[Any]
    standing: np.ndarray
    good: Sequence[Any]
    is_ordered: bool
    edge: str | None
    best: Any


class _Field(NamedTuple):
    """A basis at each of `values`, and at each configuration.

    Attributes:
        shares: Where each of `values` lies between the lowest and the highest.
        leaders: For each leading configuration, best first, the index of its value.
    """

    name: str
    values: Sequence[Any]
    is_ordered: bool
    ladder: np.ndarray
    rows: np.ndarray
    shares: np.ndarray
    leaders: np.ndarray


def effects(
    plan: Plan, ranked: np.ndarray, standing: np.ndarray, ranking: np.ndarray
) -> list[Effect]:
    """One for each field that varies, the weightiest first.

    Args:
        plan: Of the sweep.
        ranked: The configuration of each run, best first.
        standing: Of each of those runs.
        ranking: The configurations, from the winner down.
    """
    stride = -(-len(ranked) // _MOST_ROWS) or 1
    ranked, standing = ranked[::stride], standing[::stride]
    count = max(len(ranking) // 10, min(len(ranking) // 3, _USUAL_LEADERS), 1)
    leaders = ranking[: min(count, _MOST_LEADERS)]
    if len(ranked) < 2 or not (fields := list(_fields(plan, ranked, leaders))):
        return []
    whole, found = _fit(fields, standing), []
    noise, total = whole.error / max(whole.spare, 1), standing.var() * len(standing)
    first = 0
    for field in fields:
        own = slice(first, first := first + field.rows.shape[1])
        without = _fit([other for other in fields if other is not field], standing)
        gain, terms = without.error - whole.error, without.spare - whole.spare
        curve = standing.mean() + (field.ladder - field.rows.mean(0)) @ whole.weights[own]
        importance, best = math.nan, int(curve.argmax())
        is_good = np.zeros(len(curve), bool)
        if _is_beyond_chance(gain, terms, noise, whole.spare):
            importance = float((gain - terms * noise) / total)
            from_peak = field.ladder - field.ladder[best]
            variance = noise * ((from_peak @ whole.covariance[own, own]) * from_peak).sum(1)
            is_near = curve >= curve[best] - np.maximum(_AS_GOOD, 2 * np.sqrt(abs(variance)))
            best, is_good = _reconciled(field, best, is_near)
            if is_good.all() and np.ptp(curve) > _AS_GOOD:  # They differ, but it is unclear how.
                is_good = ~is_good
        elif min(terms, whole.spare) > 0 and (
            without.error / without.spare < _NEGLIGIBLE * standing.var(ddof=1)
        ):
            # The others leave it nothing to explain, even in one environment or with another field.
            importance, is_good = 0.0, ~is_good
        edge = _edge(field, is_good) if importance > _NEGLIGIBLE else None
        good = [value for value, keep in zip(field.values, is_good, strict=True) if keep]
        fitted = field.name, importance, field.values, curve
        found.append(Effect(*fitted, good, field.is_ordered, edge, field.values[best]))
    return sorted(found, key=lambda effect: -np.nan_to_num(effect.importance))


def _reconciled(field: _Field, best: int, is_good: np.ndarray) -> tuple[int, np.ndarray]:
    """The fit's best and good values, made to hold the winner's and those of most leaders.

    The fit can favour safe values that are never the best, or under halving those that learn early.
    """
    places, leaders = np.arange(len(field.values)), field.leaders
    if is_good[leaders].mean() <= 0.5:
        if len(leaders) < _FEWEST_LEADERS:
            return best, np.zeros_like(is_good)
        if not field.is_ordered:
            return int(np.bincount(leaders).argmax()), np.isin(places, leaders)
        low, best, high = np.quantile(leaders, [0.1, 0.5, 0.9], method="nearest").tolist()
        is_good = (low <= places) & (places <= high)
    winner = leaders[0]
    nearest = min(places[is_good], key=lambda x: abs(x - winner)) if field.is_ordered else winner
    return best, is_good | ((min(winner, nearest) <= places) & (places <= max(winner, nearest)))


def _edge(field: _Field, is_good: np.ndarray) -> str | None:
    if not field.is_ordered or is_good.all():
        return None
    winner, middle = field.shares[field.leaders[0]], np.median(field.shares[field.leaders])
    if is_good[0] and middle < 0.2 and winner < 0.5:
        return "low"
    return "high" if is_good[-1] and middle > 0.8 and winner > 0.5 else None


class _Fit(NamedTuple):
    """`covariance` is the weights' for a noise of 1, and `spare` the degrees of freedom left."""

    weights: np.ndarray
    covariance: np.ndarray
    error: float
    spare: int


def _fit(fields: Sequence[_Field], standing: np.ndarray) -> _Fit:
    basis = np.hstack([np.empty((len(standing), 0)), *(field.rows for field in fields)])
    basis, centred = basis - basis.mean(0), standing - standing.mean()
    covariance = np.linalg.pinv(gram := basis.T @ basis, 1e-10, hermitian=True)
    weights, rank = covariance @ (basis.T @ centred), round(np.trace(covariance @ gram))
    error = ((centred - basis @ weights) ** 2).sum()
    return _Fit(weights, covariance, error, len(basis) - 1 - rank)


def _is_beyond_chance(gain: float, terms: int, noise: float, spare: int) -> bool:
    """By an F test."""
    from scipy import special  # Slow to import.

    if min(terms, spare) < 1 or gain < 1e-9:
        return False
    return bool(special.fdtrc(terms, spare, gain / terms / max(noise, 1e-12)) < _CHANCE)


def _fields(plan: Plan, ranked: np.ndarray, leaders: np.ndarray) -> Iterator[_Field]:
    ranges = plan.search.ranges if plan.search else {}
    terms = len(ranked) // (_ROWS_PER_TERM * max(len(plan.swept), 1))
    pieces = min(max(terms - 2, 1), _MOST_PIECES)
    for name in plan.swept:
        values, indices = plan.column(name, np.append(ranked, leaders))
        tried = {identity(values[i]): values[i] for i in np.unique(indices)}
        indices, leading = indices[: len(ranked)], [values[i] for i in indices[len(ranked) :]]
        is_ordered = all(type(value) in (int, float) for value in tried.values())
        if len(tried) < 2 or (len(tried) > _MOST_NAMES and not is_ordered):
            continue
        if (own := ranges.get(name)) and own.kind != "choice":
            span = own.share(min(tried.values())), own.share(max(tried.values()))
            ladder = sorted({*map(own.at, np.linspace(*span, 41).tolist()), *leading})
            places, steps = (np.array([*map(own.share, each)]) for each in (values, ladder))
            basis = _splines(steps, pieces), _splines(places[indices], pieces)
        else:
            ladder = sorted(tried.values()) if is_ordered else list(tried.values())
            steps = np.linspace(0, 1, len(ladder))
            is_fine = is_ordered and len(ladder) > _MOST_LEVELS
            by_level = _splines(steps, _MOST_PIECES) if is_fine else np.eye(len(ladder))
            basis = by_level, by_level[_levels(ladder, values)[indices]]
        shares = (steps - steps[0]) / np.ptp(steps)
        yield _Field(name, ladder, is_ordered, *basis, shares, _levels(ladder, leading))


def _levels(ladder: Sequence[Any], values: Sequence[Any]) -> np.ndarray:
    level = {identity(value): i for i, value in enumerate(ladder)}
    return np.array([level.get(identity(value), 0) for value in values])


def _splines(shares: np.ndarray, pieces: int) -> np.ndarray:
    """A basis for smooth functions on [0, 1] that are so many parabolas joined."""
    distance = abs(shares[:, None] * pieces + 0.5 - np.arange(pieces + 2)[None])
    return np.where(distance < 0.5, 0.75 - distance**2, np.maximum(1.5 - distance, 0) ** 2 / 2)
