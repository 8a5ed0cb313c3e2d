"""Results as text, for the command's standard output."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpg_jax.config.settings import shown
from ddpg_jax.envs import BUILT_IN
from ddpg_jax.envs.libraries import GYMNAX, LIBRARIES
from ddpg_jax.errors import InputError, counted
from ddpg_jax.results import stats
from ddpg_jax.results.report import findings
from ddpg_jax.results.runs import Runs
from ddpg_jax.runs.objective import RETURN, SUCCESS, Objective

if TYPE_CHECKING:
    import pandas as pd

_MOST_RANKED = 10


def learning(runs: Runs) -> str:
    """Formats one configuration's learning curve over seeds, its final score and its cost."""
    curves = runs.curves
    by_step = curves.assign(score=runs.curve_scores(Objective())).groupby("step").score
    # Beside the return come the medians of any success rate and of the curve that is ranked.
    others = [x for x in dict.fromkeys([SUCCESS, runs.plan.objective.curve]) if x != RETURN]
    medians = curves.groupby("step")[[name for name in others if name in curves]].median()
    rows = [(f"{k:,}", np.median(x), x.min(), x.max(), *medians.loc[k]) for k, x in by_step]
    table = _table(["step", "median", "worst", "best", *map(shown, medians)], rows)
    score = findings.lone_score(runs)
    failures = findings.failures(runs.members, "members")
    return "\n".join([table, "", score, *failures, *_drops_and_cost(runs)])


def ranking(runs: Runs) -> str:
    """Formats a sweep's best configurations, its verdict and how to train the winner again."""
    lines = [_ranked(runs, runs.summary.head(_MOST_RANKED))]
    if runs.plan.objective != Objective():
        lines.insert(0, f"Ranked by the {runs.plan.objective}.")
    if len(runs.summary) > _MOST_RANKED:
        lines.append(f"... and {len(runs.summary) - _MOST_RANKED:,} more.")
    if len(runs.finalists):
        lines += ["", "The finalists, on fresh seeds:", _ranked(runs, runs.finalists)]
    if runs.plan.search and runs.effects:
        rows = [(x.field, findings.importance(x), findings.good_values(x)) for x in runs.effects]
        table = _table(["hyperparameter", "importance", "good values"], rows)
        lines += ["", table, *findings.edges(runs)]
    lines += ["", *findings.verdict(runs), *_drops_and_cost(runs)]
    if runs.remaining:
        lines.append(f"Still to come: {counted(runs.remaining, 'member')}.")
    if command := findings.rerun(runs):
        lines += ["", "To train the same members again:", command]
    return "\n".join(lines)


def _ranked(runs: Runs, table: "pd.DataFrame") -> str:
    formats = {"final_return": ".5g", "final_success": ".3g", "rung": "d"}
    formats |= {"finals_iqm": ".5g", "search_iqm": ".5g", "p_best": ".0%"}
    extra, rows = [name for name in formats if name in table], []
    for index, row in zip(table.index, table.to_dict("records"), strict=True):
        spread = f"{row['iqm_low']:.5g} to {row['iqm_high']:.5g}"
        spread = "too few seeds" if math.isnan(row["iqm_low"]) else spread
        scores = row["seeds"], row["iqm"], spread, f"{row['failure_rate']:.0%}"
        settings = map(shown, runs.plan.point(index).values())
        extras = ("" if math.isnan(row[k]) else format(row[k], formats[k]) for k in extra)
        rows.append([*settings, *scores, *extras])
    return _table([*runs.plan.swept, "seeds", "IQM", "95% interval", "failed", *extra], rows)


def evaluation(table: "pd.DataFrame") -> str:
    """Formats the table from `Runs.evaluate`."""
    lines = [_table(list(table.columns), list(table.itertuples(index=False)))]
    if len(table) > 1 and "env" not in table:
        mean = stats.interquartile_mean(table["return"].fillna(-np.inf).to_numpy())
        lines += ["", f"Interquartile mean of these {len(table):,} members: {mean:.5g}."]
    return "\n".join(lines)


def environments() -> str:
    """Lists the names that `env` takes, by library."""
    sections = [("Built in", list(BUILT_IN)), ("gymnax", GYMNAX.adapter().names())]
    missing = []
    for library in LIBRARIES.values():
        try:
            names = [f"{library.name}:{name}" for name in library.adapter().names()]
            sections.append((library.name, names))
        except InputError as error:
            missing.append(str(error))
    wrapper = textwrap.TextWrapper(100, "  ", "  ", break_on_hyphens=False)
    lists = [f"{title}:\n{wrapper.fill('  '.join(names))}" for title, names in sections]
    return "\n\n".join([*lists, "\n".join([*missing, "Name your own as MODULE:ATTRIBUTE."])])


def _drops_and_cost(runs: Runs) -> list[str]:
    lines, cost = [], runs.total_cost
    if runs.members.empty:
        return []
    if dropped := runs.curves.groupby("member").dropped.last().sum():
        lines.append(f"{dropped:,.0f} transitions were dropped for numbers that were not finite.")
    if cost.train_seconds:
        rate = f"{cost.updates / cost.train_seconds:,.0f} a second"
        lines.append(f"{cost.updates:,} updates in {cost.train_seconds:.1f} s: {rate}.")
    return lines


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [
        [f"{x:.5g}" if isinstance(x, float | np.floating) else shown(x) for x in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in [header, *cells])
