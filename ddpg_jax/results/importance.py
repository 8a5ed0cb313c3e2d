"""Hyperparameter importance, from an additive regression of the runs' ranks on their settings."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddpg_jax.config.settings import identity
from ddpg_jax.runs.axes import Setting
from ddpg_jax.runs.plan import Plan

_MOST_PIECES = 4
_ROWS_PER_TERM = 4
# A grid axis with more numbers than this gets a smooth curve, and one with more names is left out.
_MOST_LEVELS, _MOST_NAMES = 16, 256
_MOST_ROWS = 20_000
# Values within this much of the best one's standing (normalised rank) count as good.
_AS_GOOD = 0.1
_NEGLIGIBLE = 0.05
# How often a hyperparameter that does nothing may be taken to matter.
_SIGNIFICANCE = 0.01
# Where most leaders contradict the fit, so many of them can give advice in its place.
_FEWEST_LEADERS = 5
_USUAL_LEADERS, _MOST_LEADERS = 10, 100


class Effect(NamedTuple):
    """One hyperparameter's effect on standing, a run's rank from 0 (worst) to 1 (best).

    Attributes:
        field: The hyperparameter's name.
        importance: The share of the variance in standing that only this field explains. It is 0 if
            the other fields leave nearly none, and NaN if there is too little evidence.
        values: The values that were tried, or a fine grid between the outermost.
        standing: The model's prediction at each of `values`, with the other fields averaged.
        good: The values that are about as good as the best, or none with too little evidence.
        is_ordered: Whether the values are numbers.
        edge: "low" or "high", if the field matters and its best values reach that end.
        best: The best value.
    """

    field: str
    importance: float
    values: Sequence[Any]
    standing: Float[np.ndarray, " values"]
    good: Sequence[Any]
    is_ordered: bool
    edge: str | None
    best: Setting


class _Field(NamedTuple):
    """One hyperparameter's terms in the regression.

    Attributes:
        grid: The basis functions at each of `values`.
        rows: The basis functions at each run's value.
        positions: Where each of `values` lies between the lowest and the highest.
        leaders: For each leading configuration, best first, the index of its value.
    """

    name: str
    values: Sequence[Any]
    is_ordered: bool
    grid: Float[np.ndarray, "values terms"]
    rows: Float[np.ndarray, "runs terms"]
    positions: Float[np.ndarray, " values"]
    leaders: Int[np.ndarray, " leaders"]


def effects(
    plan: Plan,
    ranked: Int[np.ndarray, " runs"],
    standing: Float[np.ndarray, " runs"],
    ranking: np.ndarray,
) -> list[Effect]:
    """Returns the effect of each hyperparameter that varies, the most important first.

    Args:
        plan: The sweep's plan.
        ranked: The configuration of each run, best first.
        standing: The standing of each of those runs.
        ranking: The configurations, from the winner down.
    """
    stride = -(-len(ranked) // _MOST_ROWS) or 1
    ranked, standing = ranked[::stride], standing[::stride]
    count = max(len(ranking) // 10, min(len(ranking) // 3, _USUAL_LEADERS), 1)
    leaders = ranking[: min(count, _MOST_LEADERS)]
    if len(ranked) < 2 or not (fields := list(_fields(plan, ranked, leaders))):
        return []
    whole, found = _fit(fields, standing), []
    noise, total = whole.error / max(whole.dof, 1), standing.var() * len(standing)
    first = 0
    for field in fields:
        block = slice(first, first := first + field.rows.shape[1])
        without = _fit([other for other in fields if other is not field], standing)
        gain, terms = without.error - whole.error, without.dof - whole.dof
        curve = standing.mean() + (field.grid - field.rows.mean(0)) @ whole.weights[block]
        importance, best = math.nan, int(curve.argmax())
        is_good = np.zeros(len(curve), bool)
        if _is_significant(gain, terms, noise, whole.dof):
            importance = float((gain - terms * noise) / total)
            from_peak = field.grid - field.grid[best]
            variance = noise * ((from_peak @ whole.covariance[block, block]) * from_peak).sum(1)
            is_near = curve >= curve[best] - np.maximum(_AS_GOOD, 2 * np.sqrt(abs(variance)))
            best, is_good = _reconciled(field, best, is_near)
            if is_good.all() and np.ptp(curve) > _AS_GOOD:  # The values differ, unclearly.
                is_good = ~is_good
        elif min(terms, whole.dof) > 0 and (
            without.error / without.dof < _NEGLIGIBLE * standing.var(ddof=1)
        ):
            # The others leave it nothing to explain, even in one environment or with another field.
            importance, is_good = 0.0, ~is_good
        edge = _edge(field, is_good) if importance > _NEGLIGIBLE else None
        good = [value for value, keep in zip(field.values, is_good, strict=True) if keep]
        fitted = field.name, importance, field.values, curve
        found.append(Effect(*fitted, good, field.is_ordered, edge, field.values[best]))
    return sorted(found, key=lambda effect: -np.nan_to_num(effect.importance))


def _reconciled(field: _Field, best: int, is_good: np.ndarray) -> tuple[int, np.ndarray]:
    """Adjusts the fit's best and good values to include the winner's and most leaders'.

    The fit can favour safe values that are never the best, or under halving those that learn early.
    """
    levels, leaders = np.arange(len(field.values)), field.leaders
    if is_good[leaders].mean() <= 0.5:
        if len(leaders) < _FEWEST_LEADERS:
            return best, np.zeros_like(is_good)
        if not field.is_ordered:
            return int(np.bincount(leaders).argmax()), np.isin(levels, leaders)
        low, best, high = np.quantile(leaders, [0.1, 0.5, 0.9], method="nearest").tolist()
        is_good = (low <= levels) & (levels <= high)
    winner = leaders[0]
    nearest = min(levels[is_good], key=lambda x: abs(x - winner)) if field.is_ordered else winner
    return best, is_good | ((min(winner, nearest) <= levels) & (levels <= max(winner, nearest)))


def _edge(field: _Field, is_good: np.ndarray) -> str | None:
    if not field.is_ordered or is_good.all():
        return None
    winner, middle = field.positions[field.leaders[0]], np.median(field.positions[field.leaders])
    if is_good[0] and middle < 0.2 and winner < 0.5:
        return "low"
    return "high" if is_good[-1] and middle > 0.8 and winner > 0.5 else None


class _Fit(NamedTuple):
    """A least-squares fit.

    Attributes:
        covariance: The covariance of the weights, for noise of variance 1.
        error: The residual sum of squares.
        dof: The residual degrees of freedom.
    """

    weights: Float[np.ndarray, " terms"]
    covariance: Float[np.ndarray, "terms terms"]
    error: float
    dof: int


def _fit(fields: Sequence[_Field], standing: Float[np.ndarray, " runs"]) -> _Fit:
    basis = np.hstack([np.empty((len(standing), 0)), *(field.rows for field in fields)])
    basis, centred = basis - basis.mean(0), standing - standing.mean()
    covariance = np.linalg.pinv(gram := basis.T @ basis, 1e-10, hermitian=True)
    weights, rank = covariance @ (basis.T @ centred), round(np.trace(covariance @ gram))
    error = ((centred - basis @ weights) ** 2).sum()
    return _Fit(weights, covariance, error, len(basis) - 1 - rank)


def _is_significant(gain: float, terms: int, noise: float, dof: int) -> bool:
    """Returns whether an F test finds that `terms` more terms explain a real `gain`."""
    from scipy import special  # Slow to import.

    if min(terms, dof) < 1 or gain < 1e-9:
        return False
    return bool(special.fdtrc(terms, dof, gain / terms / max(noise, 1e-12)) < _SIGNIFICANCE)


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
        if (range_ := ranges.get(name)) and range_.kind != "choice":
            span = range_.to_unit(min(tried.values())), range_.to_unit(max(tried.values()))
            grid = sorted({*map(range_.from_unit, np.linspace(*span, 41).tolist()), *leading})
            units, steps = (np.array([*map(range_.to_unit, x)]) for x in (values, grid))
            basis = _splines(steps, pieces), _splines(units[indices], pieces)
        else:
            grid = sorted(tried.values()) if is_ordered else list(tried.values())
            steps = np.linspace(0, 1, len(grid))
            is_fine = is_ordered and len(grid) > _MOST_LEVELS
            by_level = _splines(steps, _MOST_PIECES) if is_fine else np.eye(len(grid))
            basis = by_level, by_level[_levels(grid, values)[indices]]
        positions = (steps - steps[0]) / np.ptp(steps)
        yield _Field(name, grid, is_ordered, *basis, positions, _levels(grid, leading))


def _levels(grid: Sequence[Any], values: Sequence[Any]) -> np.ndarray:
    level = {identity(value): i for i, value in enumerate(grid)}
    return np.array([level.get(identity(value), 0) for value in values])


def _splines(
    positions: Float[np.ndarray, " points"], pieces: int
) -> Float[np.ndarray, "points terms"]:
    """Evaluates a quadratic B-spline basis on [0, 1], with `pieces` pieces."""
    distance = abs(positions[:, None] * pieces + 0.5 - np.arange(pieces + 2)[None])
    return np.where(distance < 0.5, 0.75 - distance**2, np.maximum(1.5 - distance, 0) ** 2 / 2)
