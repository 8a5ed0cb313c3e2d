"""A sweep's report: one HTML page that needs no network, and its ranking as CSV."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpg_jax.config.settings import identity, shown
from ddpg_jax.results import stats
from ddpg_jax.results.report.findings import edges, good_values, importance, rerun, verdict
from ddpg_jax.results.runs import Runs
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage import files
from ddpg_jax.runs.variants import Settings

if TYPE_CHECKING:
    import pandas as pd

NAME = "report.html"
_MOST_ROWS = 50


def write(runs: Runs, folder: Path) -> Path:
    """Writes `summary.csv` and `report.html` into a folder, and returns the page's path."""
    files.write(folder / "summary.csv", as_csv(runs.summary).encode("utf-8-sig"))
    files.write(folder / NAME, as_html(runs, folder.resolve().name).encode(errors="replace"))
    return folder / NAME


def as_html(runs: Runs, title: str) -> str:
    """Renders the report as one self-contained page."""
    import jinja2  # These are slow to import.

    from ddpg_jax.results.report import figures

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(
        shown=shown, number=_number, good_values=good_values, importance=importance
    )
    members, plan = runs.members, runs.plan
    failed = members[members.failed]
    ranked = runs.summary.head(_MOST_ROWS)
    return pages.get_template("page.html").render(
        title=title,
        runs=runs,
        plan=plan,
        fixed={k: v for k, v in plan.config.items() if k not in plan.swept and v is not None},
        overrides=list(_overrides(plan)),
        verdict=verdict(runs),
        rerun=rerun(runs),
        ranking=[{**row, "point": plan.point(index)} for index, row in _records(ranked)],
        finalists=[{**row, "point": plan.point(i)} for i, row in _records(runs.finalists)],
        edges=edges(runs),
        by_env=plan.objective.unsigned(stats.interquartile_mean(runs.scores[ranked.index])),
        fewest_seeds=stats.FEWEST_SEEDS_FOR_INTERVAL,
        failures=len(failed),
        failed=[
            {**row, "label": plan.label(plan.config_index[row["member"]])}
            for _, row in _records(failed.head(_MOST_ROWS))
        ],
        **figures.draw(runs),
    )


def as_csv(table: "pd.DataFrame") -> str:
    """Renders a table as CSV. Text that a spreadsheet would run as a formula is escaped."""

    def as_text(value: object) -> object:
        value = shown(value) if isinstance(value, tuple) else value
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    # Not "-inf", which a spreadsheet reads as a formula too.
    failed = {name: [-np.inf, np.inf] for name in table.columns if re.search("iqm|^final_", name)}
    table = table.astype(object).replace(failed, "failed").map(as_text).rename(columns=as_text)
    return table.to_csv(index_label="configuration")


def _overrides(plan: Plan) -> Iterator[tuple[str, Settings]]:
    """Yields a title and the settings of each variant, then those that differ by environment."""
    for variant, by_env in plan.overrides.items():
        first, *others = by_env.values()
        common = {
            name: value
            for name, value in first.items()
            if variant and all(name in x and identity(x[name]) == identity(value) for x in others)
        }
        if variant:
            yield f"Variant {variant}", common
        for env, settings in by_env.items():
            if own := {name: x for name, x in settings.items() if name not in common}:
                yield f"Variant {variant} on {env}" if variant else f"On {env}", own


def _records(table: "pd.DataFrame") -> list[tuple[Any, dict[Any, Any]]]:
    return list(zip(table.index, table.to_dict("records"), strict=True))


def _number(value: float) -> str:
    if math.isfinite(value):
        return f"{value:.5g}"
    return "none" if math.isnan(value) else "failed"
