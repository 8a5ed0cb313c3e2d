import csv
import dataclasses
import html
import io
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from toys import TINY, Constant, Slider, sweep

import ddpg_jax as dj
from ddpg_jax.cli import _parse
from ddpg_jax.results import report
from ddpg_jax.results.report.findings import good_values, importance, rerun, verdict
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Results, rows_of

HOSTILE = "=1+1</text><script>document.title='x'</script>$\\frac$ [red]日本"
MANY = {
    "three fields": ({"tau": 25, "gamma": 10, "noise_scale": 8}, 5),
    "one long field": ({"tau": 10_000}, 1),
    "only seeds": ({}, 10_000),
}


def invented(space, seeds, returns, envs=("Pendulum-v1",), finished=slice(None)):
    """Runs whose member `m` ends with `returns[m]`, and diverges if that is NaN."""
    plan = Plan.of(envs, dj.Config(), space, seeds)
    curve = np.asarray(returns, np.float32)[:, None] * np.linspace(0.1, 1, 10, dtype=np.float32)
    history = {
        "step": np.broadcast_to(3000 * np.arange(1, 11), curve.shape),
        "diverged": np.isnan(curve),
        **dict.fromkeys(["return", "predicted_return", "discounted_return", "saturation"], curve),
    }
    history = {name: column[finished] for name, column in history.items()}
    table = rows_of(np.arange(len(plan))[finished], history, [30_000])
    return dj.Runs(Manifest(plan, {n: {"registered_as": n} for n in envs}), Results(table), None)


def large(name):
    sizes, seeds = MANY[name]
    rng = np.random.default_rng(0)
    returns = np.where(rng.random(10_000) < 0.05, np.nan, rng.random(10_000))
    return invented({k: np.linspace(0.01, 1, n) for k, n in sizes.items()}, seeds, returns)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, without_nan_check):
    out = tmp_path_factory.mktemp("runs") / "<b>mine & co"
    space = {"critic_lr": [1e30, 1e-3, 1e-2], "noise_correlation": [0.5, None]}
    with without_nan_check():
        return sweep({HOSTILE: Slider(), "flat": Constant()}, TINY, space, 5, out).folder


def test_a_sweep_ends_with_a_page_in_which_users_text_stays_text(folder):
    page = (folder / "report.html").read_text("utf-8")
    assert page.count("<svg") == 2 + 2 + 1 + 2  # Curves, effects, the pair, diagnostics.
    assert "<script" not in page
    assert "<b>" not in page
    assert HOSTILE in html.unescape(page)
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    assert page.count(">diverged<") == 20


def test_no_csv_cell_is_a_formula(folder):
    runs = dj.load(folder)
    rows = list(csv.reader(report.as_csv(runs.by_env).splitlines()))
    assert rows[1][1] == f"'{HOSTILE}"
    for cell in (cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))):
        assert np.isfinite(float(cell))
    stored = list(csv.DictReader((folder / "summary.csv").read_text("utf-8-sig").splitlines()))
    assert float(stored[0]["iqm"]) == runs.summary.iqm.iloc[0]
    assert stored[-1]["iqm"] == "failed"


@pytest.mark.parametrize("name", MANY)
@pytest.mark.slow
def test_the_page_stays_small_at_10_000_members(name):
    page = report.as_html(large(name), name)
    assert len(page.encode()) < 10**6
    assert page.count("<tr>") <= 106


@pytest.mark.parametrize(
    ("returns", "finished", "words"),
    [
        (np.r_[1:6, 11:16], slice(None), "Best: tau=0.2, .* of 13 .*lies above all the others"),
        (np.r_[1:6, 2:7], slice(None), "No clear winner: 1 other configuration"),
        (np.r_[1:6, 11:16], slice(6), "Best so far: tau=0.1,.*No clear winner"),
        (np.r_[1:6, 11:16], slice(2), "2 seeds; a confidence interval needs 5"),
        (
            [1, 1, 1, np.nan, np.nan, 9, 9, 9, np.nan, np.nan],
            slice(None),
            "tau=0.2.*2 of 5 members of",
        ),
        (np.r_[1:6, 11:16], slice(0), "Too few have finished"),
        (np.full(10, np.nan), slice(None), "Every member diverged"),
        ([1, 1, 1, 1, 1, 9, 9, 9, np.nan, np.nan], slice(None), "Best: tau=0.1,"),
    ],
)
def test_the_verdict_says_no_more_than_the_scores_do(returns, finished, words):
    runs = invented({"tau": [0.1, 0.2]}, 5, returns, finished=finished)
    assert re.search(words, " ".join(verdict(runs)))
    assert verdict(runs)[0] in html.unescape(report.as_html(runs, "a"))


def test_one_seed_still_to_come_does_not_cost_a_configuration_its_lead():
    assert invented({"tau": [0.1, 0.2]}, 10, np.arange(20), finished=slice(19)).best.tau == 0.2


def test_failing_in_one_environment_of_four_loses_though_the_pooled_mean_trims_it_away():
    returns = np.r_[np.full(5, np.nan), np.full(15, 9), np.full(20, 1)]
    assert invented({"tau": [0.1, 0.2]}, 5, returns, envs=tuple("abcd")).best.tau == 0.2


def test_an_environment_that_has_not_begun_is_left_out_of_the_ranking():
    runs = invented({}, 2, [1, 2, 3, 4], envs=("a", "b"), finished=slice(2))
    assert verdict(runs) == [
        "On a, it returns 1.5 (interquartile mean of 2 seeds; a confidence interval needs 5 seeds)."
    ]
    assert "not finished" in report.as_html(runs, "a")


def test_the_winner_on_an_env_object_is_rerun_from_python(folder):
    runs = dj.load(folder)
    stand_in = dataclasses.make_dataclass("dj", ["Config", "sweep"])
    names = {"env": None, "dj": stand_in(dj.Config, lambda _, config, seeds: (config, seeds))}
    assert eval(rerun(runs), names) == (runs.best, 5)


@pytest.mark.parametrize(
    "changes",
    [
        {"extra": {"a=b": 1}},
        {"extra": {"--steps": 1}},
        {"extra": {"a b": -1e-5, "it's": 2}},
        {"extra": {"": 1}},
        {"extra": {"pair": (1, 2)}, "target_entropy": -1e-5},
    ],
    ids=str,
)
def test_the_rerun_gives_the_winners_settings_whatever_their_names(changes):
    runs = invented({name: [value] for name, value in changes.items()}, 1, [0])
    if (command := rerun(runs)).startswith("ddpg-jax"):
        parsed = _parse(shlex.split(command)[1:])
        found = parsed.env, parsed.config
    else:
        stand_in = dataclasses.make_dataclass("dj", ["Config", "sweep"])
        found = eval(command, {"dj": stand_in(dj.Config, lambda *given, seeds: given)})
    assert found == ("Pendulum-v1", dj.Config(**changes))


@pytest.mark.parametrize(
    "space",
    [
        {"target_noise": [None, 0.2]},
        {"atoms": [51, None]},
        {"actor_hidden": [None, (8, 8)]},
        {"weight_decay": [None], "tau": [0.1, 0.2]},
    ],
    ids=str,
)
def test_a_swept_none_survives_groupby_sorting_and_csv(space):
    runs, name = invented(space, 2, [1, 2, 3, 4]), next(iter(space))
    labels = ["none" if value is None else value for value in space[name]]
    means = runs.members.groupby(name, observed=True).final_return.mean()
    assert means.to_dict() == dict(zip(labels, [1.5, 3.5] if labels[1:] else [2.5], strict=True))
    assert runs.summary.sort_values(name)[name].unique().tolist() == labels
    for table in (runs.summary, runs.by_env):
        assert pd.read_csv(io.StringIO(report.as_csv(table))).groupby(name).size().sum() == 2


SEPARATE, MIXED = (np.r_[1:6], np.r_[6:11]), (np.r_[1, 4, 6, 9, 10], np.r_[2, 3, 5, 7, 8])


@pytest.mark.parametrize(
    "by_env",
    [
        [SEPARATE, MIXED],
        [SEPARATE, SEPARATE[::-1]],
        [(np.r_[1:101], np.r_[101:201]), (np.r_[101:201], np.r_[1:101])],
        [([1, 2], [3, 4])],
        [([0] * 5, [0] * 5)],
    ],
    ids=["in one env", "opposite", "opposite on many seeds", "two seeds", "nothing learned"],
)
def test_too_little_evidence_is_not_shown_as_no_effect(by_env):
    returns = np.swapaxes(by_env, 0, 1)
    envs, seeds = tuple("ab"[: len(by_env)]), returns.shape[2]
    runs = invented({"tau": [0.1, 0.2]}, seeds, returns.ravel(), envs)
    row = runs.importance.loc["tau"]
    assert (np.isnan(row.importance), np.isnan(row.best), row.good) == (True, True, [])
    (effect,) = runs.effects
    assert (importance(effect), good_values(effect)) == ("unknown", "too little evidence")


def test_fields_that_matter_only_together_are_not_called_idle():
    returns = np.repeat([0, 9, 9, 0], 20) + np.random.default_rng(0).random(80)
    runs = invented({"tau": [0.1, 0.2], "gamma": [0.5, 0.9]}, 20, returns)
    assert runs.importance.importance.isna().all()
    assert report.as_html(runs, "a").count("<td>too little evidence</td>") == 2


@pytest.mark.slow
@pytest.mark.parametrize("width", [420, 1280])
def test_in_a_browser_the_page_is_offline_inert_and_fits(folder, width, tmp_path):
    from playwright.sync_api import sync_playwright

    (big := tmp_path / "big.html").write_text(report.as_html(large("three fields"), "big"), "utf-8")
    chromium = shutil.which("chromium")
    assert chromium, "This test needs `chromium` on PATH."
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page, events = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        for path, rows in [(big, 50), (folder / "report.html", 6)]:
            events.clear()
            page.goto(path.as_uri())
            assert len([event for event in events if not event.startswith("data:")]) == 1
            assert page.locator("#ranking tbody tr").count() == rows
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            boxes = [figure.bounding_box() for figure in page.locator("figure svg").all()]
            assert min(box["height"] for box in boxes) > 100
        assert page.title() == "<b>mine & co: ddpg-jax report"
        assert page.locator("#ranking th").all_inner_texts()[-2] == HOSTILE
        assert page.locator("#rerun").inner_text() == rerun(dj.load(folder))
