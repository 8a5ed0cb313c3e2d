import csv
import dataclasses
import html
import re
import shutil

import numpy as np
import pytest
from toys import TINY, Constant, Slider, sweep

import ddpg_jax as dj
from ddpg_jax import report
from ddpg_jax.plans.plan import Plan
from ddpg_jax.report.findings import rerun, verdict
from ddpg_jax.store.manifest import Manifest
from ddpg_jax.store.results import Results, rows_of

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
def test_the_page_stays_small_at_10_000_members(name):
    page = report.as_html(large(name), name)
    assert len(page.encode()) < 10**6
    assert page.count("<tr>") <= 106


@pytest.mark.parametrize(
    ("returns", "finished", "words"),
    [
        (np.r_[1:6, 11:16], slice(None), "Best: tau=0.2, .* of 13 .*lies above all the others"),
        (np.r_[1:6, 2:7], slice(None), "not above that of 1 other configuration"),
        (np.r_[1:6, 11:16], slice(6), "Best so far: tau=0.1,.*not above that of 1"),
        (np.r_[1:6, 11:16], slice(2), "2 seeds; an interval needs 5"),
        ([1, 1, 1, np.nan, np.nan, 9, 9, 9, np.nan, np.nan], slice(None), "tau=0.2.*40% of its"),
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
        "On a, it returns 1.5 (interquartile mean of 2 seeds; an interval needs 5 seeds)."
    ]
    assert "not finished" in report.as_html(runs, "a")


def test_the_winner_on_an_env_object_is_rerun_from_python(folder):
    runs = dj.load(folder)
    stand_in = dataclasses.make_dataclass("dj", ["Config", "sweep"])
    names = {"env": None, "dj": stand_in(dj.Config, lambda _, config, seeds: (config, seeds))}
    assert eval(rerun(runs), names) == (runs.best, 5)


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
