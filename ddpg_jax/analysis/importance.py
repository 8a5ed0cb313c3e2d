"""Which fields mattered to a sweep, by an additive model of how its runs ranked."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddpg_jax.configuration.settings import identity
from ddpg_jax.plans.plan import Plan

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
# The fit gives way to the best runs, if there are so many and fewer than this share agree with it.
_FEWEST_LEADERS, _AGREEMENT = 5, 0.25


class Effect(NamedTuple):
    """One field's part in the ranking.

    Attributes:
        importance: The share of the variance in standing that only this field explains, or 0
            if that could be chance.
        values: Those that were tried, or a fine ladder between the outermost.
        standing: The model's for each of `values`, with the other fields averaged.
        good: The values that are about as good as the best.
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
        leaders: For the best tenth of those, the index of the nearest of `values`.
    """

    name: str
    values: Sequence[Any]
    is_ordered: bool
    ladder: np.ndarray
    rows: np.ndarray
    leaders: np.ndarray


def effects(plan: Plan, ranked: np.ndarray, standing: np.ndarray) -> list[Effect]:
    """From the configuration and the standing of each run, best first. The weightiest leads."""
    stride = -(-len(ranked) // _MOST_ROWS) or 1
    ranked, standing = ranked[::stride], standing[::stride]
    if len(ranked) < 2 or not (fields := list(_fields(plan, ranked))):
        return []
    whole, found = _fit(fields, standing), []
    noise, total = whole.error / max(whole.spare, 1), standing.var() * len(standing)
    first = 0
    for field in fields:
        own = slice(first, first := first + field.rows.shape[1])
        without = _fit([other for other in fields if other is not field], standing)
        gain, terms = without.error - whole.error, without.spare - whole.spare
        is_real = _is_beyond_chance(gain, terms, noise, whole.spare)
        importance = float((gain - terms * noise) / total) if is_real else 0.0
        curve = standing.mean() + (field.ladder - field.rows.mean(0)) @ whole.weights[own]
        from_peak = field.ladder - field.ladder[curve.argmax()]
        variance = noise * ((from_peak @ whole.covariance[own, own]) * from_peak).sum(1)
        is_good = curve >= curve.max() - np.maximum(_AS_GOOD, 2 * np.sqrt(abs(variance)))
        is_good |= not is_real
        best, leaders = int(curve.argmax()), field.leaders
        if len(leaders) >= _FEWEST_LEADERS and is_good[leaders].mean() < _AGREEMENT:
            best, is_good = _by_leaders(field)
        is_clear = importance > _NEGLIGIBLE and field.is_ordered and not is_good.all()
        lead = np.median(leaders) / max(len(curve) - 1, 1)
        edges = {"low": is_good[0] and lead < 0.2, "high": is_good[-1] and lead > 0.8}
        edge = next((end for end, is_at in edges.items() if is_at and is_clear), None)
        good = [value for value, keep in zip(field.values, is_good, strict=True) if keep]
        fitted = field.name, importance, field.values, curve
        found.append(Effect(*fitted, good, field.is_ordered, edge, field.values[best]))
    return sorted(found, key=lambda effect: -effect.importance)


def _by_leaders(field: _Field) -> tuple[int, np.ndarray]:
    """Where the fit favours values that the best runs lack: safe ones, that are never the best."""
    places = np.arange(len(field.values))
    if not field.is_ordered:
        return int(np.bincount(field.leaders).argmax()), np.isin(places, field.leaders)
    low, middle, high = np.quantile(field.leaders, [0.1, 0.5, 0.9], method="nearest")
    return int(middle), (low <= places) & (places <= high)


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


def _fields(plan: Plan, ranked: np.ndarray) -> Iterator[_Field]:
    ranges = plan.search.ranges if plan.search else {}
    terms = len(ranked) // (_ROWS_PER_TERM * max(len(plan.swept), 1))
    pieces = min(max(terms - 2, 1), _MOST_PIECES)
    for name in plan.swept:
        values, indices = plan.column(name, ranked)
        tried = {identity(values[i]): values[i] for i in np.unique(indices)}
        is_ordered = all(type(value) in (int, float) for value in tried.values())
        if len(tried) < 2 or (len(tried) > _MOST_NAMES and not is_ordered):
            continue
        if (own := ranges.get(name)) and own.kind != "choice":
            span = own.share(min(tried.values())), own.share(max(tried.values()))
            ladder = list(dict.fromkeys(map(own.at, np.linspace(*span, 41).tolist())))
            places, steps = (np.array([*map(own.share, each)]) for each in (values, ladder))
            basis = _splines(steps, pieces), _splines(places[indices], pieces)
        else:
            ladder = sorted(tried.values()) if is_ordered else list(tried.values())
            level = {identity(value): i for i, value in enumerate(ladder)}
            places = np.array([level.get(identity(value), 0) for value in values])[indices]
            steps = np.linspace(0, 1, len(ladder))
            is_fine = is_ordered and len(ladder) > _MOST_LEVELS
            by_level = _splines(steps, _MOST_PIECES) if is_fine else np.eye(len(ladder))
            basis, places = (by_level, by_level[places]), steps[places]
            indices = np.arange(len(ranked))
        leaders = places[indices][: -(-len(ranked) // 10)]
        nearest = abs(leaders[:, None] - steps[None]).argmin(1)
        yield _Field(name, ladder, is_ordered, *basis, nearest)


def _splines(shares: np.ndarray, pieces: int) -> np.ndarray:
    """A basis for smooth functions on [0, 1] that are so many parabolas joined."""
    distance = abs(shares[:, None] * pieces + 0.5 - np.arange(pieces + 2)[None])
    return np.where(distance < 0.5, 0.75 - distance**2, np.maximum(1.5 - distance, 0) ** 2 / 2)
