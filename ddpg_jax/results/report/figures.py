"""The report's figures, as SVG. Their sizes are bounded, however many members there are."""

import io
import itertools
import math
import textwrap
import warnings
from typing import Any, NamedTuple

import matplotlib.axis
import matplotlib.style
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter

from ddpg_jax.config.settings import shown
from ddpg_jax.results import stats
from ddpg_jax.results.importance import Effect
from ddpg_jax.results.report import findings
from ddpg_jax.results.runs import NoWinnerError, Runs
from ddpg_jax.runs.plan import TRIAL
from ddpg_jax.runs.variants import VARIANT

_MOST_CURVES = 5
_MOST_VARIANTS = 10
_MOST_CURVE_POINTS = 40
_MOST_ENVS = 12
_MOST_BINS = 16
_MOST_PAIRS = 6
_MOST_DOTS = 400
_MOST_COLUMNS_WITH_TEXT = 7
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ddpg-jax",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class _Axis(NamedTuple):
    """A swept hyperparameter, with neighbouring values sharing a bin if it has many."""

    name: str
    labels: list[str]
    bins: Int[np.ndarray, " configs"]


def draw(runs: Runs) -> dict[str, Any]:
    """Returns lists of figures, by the section of the page that shows them."""
    if runs.summary.empty:
        sections = "curves", "effects", "pairs", "standings", "lineage", "diagnostics"
        return dict.fromkeys(sections, ()) | {"envs_left_out": 0}
    plan, envs = runs.plan, range(min(len(runs.plan.envs), _MOST_ENVS))
    scores = runs.normalized().reshape(plan.configurations, -1)
    is_grid = TRIAL not in plan.space and not plan.rungs
    axes = [_axis(runs, name) for name, x in plan.space.items() if len(x) > 1 and is_grid]
    axes.sort(key=lambda axis: -_spread(_pooled(scores, axis.bins, len(axis.labels))))
    pairs = sorted(itertools.combinations(range(len(axes)), 2), key=sum)[:_MOST_PAIRS]

    # From here on, the column "return" holds the signed values of whichever curve is ranked.
    curves = runs.curves.assign(**{"return": runs.curve_scores(plan.objective)})
    of_env = [curves[plan.places[1][curves.member] == env] for env in envs]
    succeeded = [rows[np.isfinite(runs.scores[plan.places][rows.member])] for rows in of_env]
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its fonts.
        return {
            "curves": [_curves(runs, plan.envs[env], of_env[env]) for env in envs],
            "effects": [_effect(runs, axis, scores) for axis in axes],
            "pairs": [_heat_map(runs, axes[i], axes[j], scores) for i, j in pairs],
            "standings": [] if is_grid else [_standing(runs, x) for x in runs.effects],
            "lineage": _lineage(runs, succeeded[0]) if plan.copies else [],
            "diagnostics": [_diagnostics(plan.envs[env], succeeded[env]) for env in envs],
            "envs_left_out": len(plan.envs) - len(envs),
        }


def _curves(runs: Runs, env: str, curves: pd.DataFrame) -> Markup:
    ranks, objective = _ranks_to_draw(runs), runs.plan.objective
    figure = _figure(9, max(3.4, 0.5 * len(ranks)))
    plot, configurations = figure.subplots(), runs.plan.config_index[curves.member]
    for line, rank in enumerate(ranks):
        index, colour = runs.summary.index[rank], _COLOURS[line % len(_COLOURS)]
        rows = curves[configurations == index]
        steps = np.unique(rows.step)
        steps = steps[_evenly(len(steps), _MOST_CURVE_POINTS)]
        by_step = rows[rows.step.isin(steps)].groupby("step")["return"]
        seeds = [returns.to_numpy(float) for _, returns in by_step]
        if np.isfinite(rows["return"]).any():
            label = _in_legend(f"{rank + 1}. {runs.plan.label(index)}")
            style = ".-" if line < len(_COLOURS) else ".--"
            means = _finite(np.array([stats.interquartile_mean(returns) for returns in seeds]))
            means = objective.unsigned(means)
            plot.plot(steps, means, style, color=colour, label=label, zorder=20 - line)
            low, high = np.transpose([_band(returns) for returns in seeds])
            # A band that failures leave open below reaches the lowest return of all.
            low = np.maximum(low, np.nanmin(_finite(curves["return"].to_numpy())))
            low, high = objective.unsigned(low), objective.unsigned(_finite(high))
            plot.fill_between(steps, low, high, color=colour, alpha=0.15, lw=0)
    plot.set(title=_short(env, 60), xlabel="environment steps", ylabel=_short(objective.curve, 40))
    plot.xaxis.set_major_formatter(EngFormatter(sep=""))
    plot.grid(alpha=0.25)
    if runs.plan.space and plot.lines:
        figure.legend(loc="outside right upper", fontsize=8)
    return _svg(figure)


def _ranks_to_draw(runs: Runs) -> list[int]:
    """Returns rows of `summary`: the best of each variant, then the leaders if there is room."""
    summary, ranks = runs.summary, list[int]()
    if VARIANT in summary:
        ranks = np.flatnonzero(~summary[VARIANT].duplicated())[:_MOST_VARIANTS].tolist()
    leaders = [rank for rank in range(min(len(summary), _MOST_CURVES)) if rank not in ranks]
    return sorted(ranks + leaders[: max(_MOST_CURVES - len(ranks), 0)])


def _band(returns: Float[np.ndarray, " seeds"]) -> tuple[float, float]:
    if len(returns) < stats.FEWEST_SEEDS_FOR_INTERVAL:
        return returns.min(), returns.max()
    return stats.confidence_interval(returns[None])


def _effect(runs: Runs, axis: _Axis, scores: Float[np.ndarray, "configs runs"]) -> Markup:
    figure, count = _figure(4.4, 3), len(axis.labels)
    plot, best = figure.subplots(), np.full(count, np.nan)
    np.fmax.at(best, axis.bins, stats.interquartile_mean(scores))
    pooled, best = runs.as_in_summary(_pooled(scores, axis.bins, count)), runs.as_in_summary(best)
    plot.plot(_finite(pooled), "o-", color=_COLOURS[0], label="all")
    if len(scores) > count:
        plot.plot(_finite(best), "^--", color=_COLOURS[1], label="best configuration")
        figure.legend(loc="outside upper right", ncols=2, fontsize=8)
    for column in range(count):
        in_bin = scores[axis.bins == column]
        if failures := np.isneginf(in_bin).sum():
            text = f"{failures / (~np.isnan(in_bin)).sum():.0%} failed"
            label = plot.text(column, 0.02, text, transform=plot.get_xaxis_transform())
            label.set(rotation=90, ha="center", color="#b00020", fontsize=8)
    _label_columns(plot, axis)
    plot.set(ylabel=_short(findings.measure(runs), 40), xlim=(-0.5, count - 0.5))
    plot.grid(axis="y", alpha=0.25)
    return _svg(figure)


def _heat_map(runs: Runs, across: _Axis, up: _Axis, scores: np.ndarray) -> Markup:
    columns, rows = len(across.labels), len(up.labels)
    cells = _pooled(scores, up.bins * columns + across.bins, rows * columns).reshape(rows, columns)
    figure, cells = _figure(4.4, 3.4), runs.as_in_summary(cells)
    plot = figure.subplots()
    plot.set_facecolor("#dddddd")
    mesh = plot.pcolormesh(range(columns), range(rows), _finite(cells), shading="nearest")
    figure.colorbar(mesh, label=_short(findings.measure(runs), 40))
    for (row, column), value in np.ndenumerate(cells):
        if columns <= _MOST_COLUMNS_WITH_TEXT and not np.isnan(value):
            is_dark = np.isfinite(value) and float(np.asarray(mesh.norm(value))) < 0.5
            text = f"{value:.4g}" if np.isfinite(value) else "failed"
            colour = "white" if is_dark else "black"
            plot.text(column, row, text, ha="center", va="center", color=colour, fontsize=7)
    _label_columns(plot, across)
    plot.set_yticks(range(rows), up.labels, fontsize=8)
    plot.set_ylabel(_short(up.name, 36))
    return _svg(figure)


def _standing(runs: Runs, effect: Effect) -> Markup:
    figure, (ranked, standing) = _figure(4.4, 3), runs.standing
    plot, sample = figure.subplots(), _evenly(len(ranked), _MOST_DOTS)
    values, indices = runs.plan.column(effect.field, ranked[sample])
    tried, grid = [values[i] for i in indices], effect.values
    if not effect.is_ordered:
        tried, grid = ([_tick(value) for value in column] for column in (tried, grid))
    style = "-" if effect.is_ordered else "D"
    plot.plot(grid, effect.standing, style, color=_COLOURS[1], zorder=3)
    plot.plot(tried, standing[sample], ".", color=_COLOURS[0], alpha=0.5)
    if effect.is_ordered and 0 < len(effect.good) < len(effect.values):
        plot.axvspan(effect.good[0], effect.good[-1], color=_COLOURS[2], alpha=0.12, linewidth=0)
    plot.set(xlabel=_short(effect.field, 48), ylabel="normalised rank")
    if _is_logarithmic(runs, effect.field):
        plot.set_xscale("log")
        _plain_numbers(plot.xaxis)
    return _svg(figure)


def _lineage(runs: Runs, curves: pd.DataFrame) -> list[Markup]:
    """Draws the winner's curve in the first environment, then its schedule for each range."""
    try:
        lineage, plan = runs.lineage, runs.plan
    except NoWinnerError:
        return []
    assert plan.search
    table = curves.groupby([plan.config_index[curves.member], "step"])["return"].mean().unstack()
    ends, owners = [*lineage.step[1:], runs.curves.step.max()], lineage.configuration.to_numpy()
    returns = _finite(table.reindex(range(plan.configurations), columns=ends).to_numpy(float))
    returns, figures = plan.objective.unsigned(returns), [_figure(9, 3.2)]
    plot, winner = figures[0].subplots(), returns[owners, np.arange(len(owners))]
    plot.plot(ends, returns[_evenly(len(returns), 40)].T, color="#bbbbbb", linewidth=0.6)
    plot.plot(ends, winner, ".-", color=_COLOURS[1])
    moves = np.flatnonzero(np.diff(owners))
    plot.plot(np.take(ends, moves), winner[moves], "o", color=_COLOURS[1], fillstyle="none", ms=9)
    variant = plan.variant(runs.winner)
    plot.set(
        title=_short(f"{variant} on {plan.envs[0]}" if variant else plan.envs[0], 60),
        ylabel=_short(plan.objective.curve, 40),
    )
    for name in plan.search.ranges:
        figures.append(figure := _figure(4.4, 2.4))
        plot, values = figure.subplots(), lineage[name].to_numpy(float)
        plot.stairs(values, [0, *ends], baseline=None, color=_COLOURS[1], linewidth=2)
        plot.set(ylabel=_short(name, 30))
        if _is_logarithmic(runs, name):
            plot.set_yscale("log")
            _plain_numbers(plot.yaxis)
    for figure in figures:
        figure.axes[0].set_xlabel("environment steps")
        figure.axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    return list(map(_svg, figures))


def _is_logarithmic(runs: Runs, name: str) -> bool:
    range_ = runs.plan.search and runs.plan.search.ranges.get(name)
    return bool(range_ and range_.kind == "log_uniform")


def _diagnostics(env: str, curves: pd.DataFrame) -> Markup:
    last, figure = curves.drop_duplicates("member", keep="last"), _figure(9, 3)
    figure.suptitle(_short(env, 60), fontsize=10)
    values, saturation = figure.subplots(1, 2)
    by_variant = {"": last}
    if VARIANT in last and 0 < last[VARIANT].nunique() <= _MOST_VARIANTS:
        by_variant = {f"{VARIANT}={name}": x for name, x in last.groupby(VARIANT, sort=False)}
    for number, (label, rows) in enumerate(by_variant.items()):
        colour, is_first_use = _COLOURS[number % len(_COLOURS)], number < len(_COLOURS)
        pairs = rows[["discounted_return", "predicted_return"]].to_numpy(float)
        pairs = pairs[np.isfinite(pairs).all(1)]
        dots = pairs[_evenly(len(pairs), _MOST_DOTS // len(by_variant))].T
        values.plot(
            *dots, "." if is_first_use else "x", color=colour, alpha=0.6, label=_in_legend(label)
        )
        if len(pairs) and not number:
            values.axline((pairs[0, 0],) * 2, slope=1, color="grey", linewidth=1)
    if "" not in by_variant:
        figure.legend(loc="outside right upper", fontsize=8)
    values.set(xlabel="discounted return obtained", ylabel="Q predicted")
    shares = [rows.saturation.dropna() for rows in by_variant.values()]
    colours = [_COLOURS[number % len(_COLOURS)] for number in range(len(shares))]
    saturation.hist(shares, np.linspace(0, 1, 21).tolist(), color=colours, stacked=True)
    saturation.set(xlabel="action saturation: share of actions at a bound", ylabel="members")
    saturation.locator_params("y", integer=True)
    return _svg(figure)


def _axis(runs: Runs, name: str) -> _Axis:
    values = runs.plan.space[name]
    order = list(range(len(values)))
    if all(isinstance(value, int | float | None) for value in values):
        order.sort(key=lambda i: -math.inf if values[i] is None else values[i])
    labels, bin_of = [], np.empty(len(values), int)
    for number, together in enumerate(np.array_split(order, min(len(order), _MOST_BINS))):
        bin_of[together] = number
        ends = dict.fromkeys(_tick(values[i]) for i in together[[0, -1]])
        labels.append(" to ".join(ends))
    indices = runs.plan.value_indices(name, np.arange(runs.plan.configurations))
    return _Axis(name, labels, bin_of[indices])


def _in_legend(text: str) -> str:
    return textwrap.fill(text, 34, max_lines=4)


def _tick(value: object) -> str:
    if isinstance(value, str):  # Variants' names may differ only at their ends.
        return "\n".join(textwrap.wrap(_short(value, 72), 18))
    return f"{value:.4g}" if isinstance(value, float) else _short(shown(value), 18)


def _pooled(scores: np.ndarray, bins: np.ndarray, count: int) -> np.ndarray:
    """The interquartile mean of all members in each bin, or minus infinity if all failed.

    A failure counts as the worst finite score, or one ruinous value would blank every other plot.
    """
    worst = scores.min(where=np.isfinite(scores), initial=np.inf)
    floors = [worst if np.isfinite(scores[bins == i]).any() else -np.inf for i in range(count)]
    pools = (np.maximum(scores[bins == i], floor).ravel() for i, floor in enumerate(floors))
    return np.array([stats.interquartile_mean(pool) for pool in pools])


def _spread(means: np.ndarray) -> float:
    if np.isneginf(means).any():
        return math.inf
    return float(np.nanmax(means) - np.nanmin(means))


def _label_columns(plot: Axes, axis: _Axis) -> None:
    is_crowded = len(axis.labels) * max(map(len, axis.labels)) > 36
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    plot.set_xticks(range(len(axis.labels)), axis.labels, fontsize=8, **slant if is_crowded else {})
    plot.set_xlabel(_short(axis.name, 48))


def _plain_numbers(axis: matplotlib.axis.Axis) -> None:
    """A logarithmic axis would be labelled in TeX, which is switched off for users' text."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.3)))


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def _svg(figure: Figure) -> Markup:
    """Matplotlib escapes the text in it."""
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(buffer := io.StringIO(), format="svg", metadata=metadata)
    text = buffer.getvalue()
    return Markup(text[text.index("<svg") :])
