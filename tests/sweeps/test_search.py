"""Ranges, halving, optimisers and the honest winner, on a task whose scores are known."""

import csv
import dataclasses
import json
import re

import jax
import numpy as np
import optuna
import pytest
from scipy import stats as scipy_stats
from toys import TINY, Constant, Slider, assert_same_bits, contents, sweep

import ddpg_jax as dj
from ddpg_jax.cli import main, printing
from ddpg_jax.population.device_wave import DevicePopulation
from ddpg_jax.population.placement import Placement
from ddpg_jax.results import stats
from ddpg_jax.results.importance import effects
from ddpg_jax.results.report.findings import rerun
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.search_spec import Range, Search
from ddpg_jax.sweeps.search.method import draw


class Hill(Constant):
    """Whatever the agent does, its return is highest at x = 0.3, with some luck on top."""

    default_params = {"x": 0.0, "idle": 0.0, "luck": 0.0}  # noqa: RUF012

    def step(self, key, time, action, params):
        # Luck differs between settings too, as that of a real run does.
        key = jax.random.fold_in(
            key, jax.lax.bitcast_convert_type(np.float32(1) * params["x"], np.uint32)
        )
        reward = -((params["x"] - 0.3) ** 2) + params["luck"] * jax.random.normal(key)
        return super().step(key, time, action, {"reward": reward})


X, IDLE = "env_params.x", "env_params.idle"
SPACE = {X: {"uniform": [0, 1]}, IDLE: {"log_uniform": [1e-3, 1]}}
BASE = TINY.replace(evals=10, env_params={"luck": 0.0})
SOBOL = {"method": "sobol", "trials": 16, "finalists": 0}


def stop_after(rows):
    left = iter(range(rows))
    return lambda row: row["step"] > 0 and next(left, None) is None


def assert_same_search(first, second):
    for name in ("members", "curves", "summary", "finalists"):
        assert getattr(first, name).equals(getattr(second, name)), name
    assert (first.remaining, first.best) == (0, second.best)
    assert first.confirmed is second.confirmed is None or first.confirmed.equals(second.confirmed)
    assert_same_bits(first.policy(first.best_member), second.policy(second.best_member))


@pytest.mark.parametrize("method", ["random", "sobol"])
def test_each_kind_of_range_is_drawn_evenly_on_its_own_scale(method):
    given = {
        "gamma": {"uniform": [0.9, 0.99]},
        "actor_lr": {"log_uniform": [1e-5, 1e-1]},
        "n_step": {"integer": [2, 5]},
        "hidden": {"choice": [[8], [8, 8], [16]]},
    }
    ranges = {name: Range.of(name, each) for name, each in given.items()}
    trials = draw(Search.of({"method": method, "trials": 1024}, ranges))
    columns = {name: [trial[name] for trial in trials] for name in given}
    shares = (np.array(columns["gamma"]) - 0.9) / 0.09, (np.log10(columns["actor_lr"]) + 5) / 4
    distance = max(scipy_stats.kstest(each, "uniform").statistic for each in shares)
    assert distance < (0.002 if method == "sobol" else 0.06)
    for name, values in [("n_step", [2, 3, 4, 5]), ("hidden", [(8,), (8, 8), (16,)])]:
        assert scipy_stats.chisquare([columns[name].count(x) for x in values]).pvalue > 1e-3
    backwards = dict(reversed(ranges.items()))
    assert draw(Search.of({"method": method, "trials": 10}, backwards)) == trials[:10]
    assert draw(Search.of({"method": method, "trials": 10, "seed": 1}, ranges)) != trials[:10]


def test_a_small_space_is_tried_once_over():
    ranges = {"n_step": Range.of("n_step", {"integer": [1, 3]})}
    assert sorted(t["n_step"] for t in draw(Search.of({"trials": 9}, ranges))) == [1, 2, 3]


@pytest.mark.slow
def test_trials_cross_a_grid_share_a_compile_and_can_be_added_to(tmp_path, count_compiles):
    space = SPACE | {"tau": [0.1, 0.2]}
    with count_compiles() as compiles:
        runs = sweep(Hill(), BASE, space, out=tmp_path, search=SOBOL)
    assert compiles.count("jit(run)") <= 1
    members = runs.members
    assert (len(members), members[X].nunique(), set(members.tau)) == (32, 16, {0.1, 0.2})
    np.testing.assert_allclose(members.final_return, -10 * (members[X] - 0.3) ** 2, atol=1e-5)
    assert abs(runs.best.env_params["x"] - 0.3) < 1 / 16

    more = sweep(Hill(), BASE, space, out=tmp_path, search=SOBOL | {"trials": 24})
    assert more.members.head(32).equals(members)
    assert more.cost.updates == runs.cost.updates * 3 // 2
    before = contents(tmp_path)
    for change, message in [({"seed": 1}, "seed was 0"), ({"trials": 8}, "trials was 24")]:
        with pytest.raises(dj.InputError, match=message):
            sweep(Hill(), BASE, space, out=tmp_path, search=SOBOL | {"trials": 24} | change)
    with pytest.raises(dj.InputError, match=r"env_params.x was uniform \[0, 1\] and is now"):
        sweep(Hill(), BASE, space | {X: {"uniform": [0, 2]}}, out=tmp_path, search=SOBOL)
    assert contents(tmp_path) == before


@pytest.fixture(scope="module")
def lucky(tmp_path_factory):
    """Every setting is as good as any other, so all that a search can find is luck."""
    space, out = {X: {"uniform": [0.299, 0.301]}}, tmp_path_factory.mktemp("lucky")
    config = BASE.replace(env_params={"luck": 1.0})
    return sweep(Hill(), config, space, out=out, search={"trials": 64})


def test_the_winner_is_scored_on_seeds_that_did_not_choose_it(lucky):
    runs, (finalists, winner) = dj.load(lucky.folder), lucky.stages.values()
    seeds = [set(each.members.seed) for each in (runs, finalists, winner)]
    assert list(map(len, seeds)) == [1, 8, 16]
    assert len(set.union(*seeds)) == 25
    assert set(runs.finalists.index) == set(runs.summary.iqm.nlargest(4).index)
    assert runs.best == finalists.best == winner.best == runs.config(runs.finalists.iqm.idxmax())
    assert runs.confirmed.iqm == pytest.approx(
        scipy_stats.trim_mean(winner.members.final_return, 0.25)
    )
    assert runs.confirmed.iqm_low < 0 < runs.confirmed.iqm_high < runs.confirmed.search_iqm
    assert runs.finalists.p_best.sum() == pytest.approx(1)
    for text in printing.ranking(runs), (lucky.folder / "report.html").read_text():
        assert "No clear winner among the finalists" in text
        assert f"{runs.confirmed.iqm:.5g} (interquartile mean of 16 seeds" in text
        assert f"The search scored it {runs.confirmed.search_iqm:.5g}" in text


def test_a_search_has_one_winner_everywhere_and_reports_its_whole_cost(lucky):
    runs, page = dj.load(lucky.folder), (lucky.folder / "report.html").read_text()
    order = runs.finalists.index.tolist()
    assert order != runs.summary.iqm.nlargest(4).index.tolist()  # Or the test would show nothing.
    stored = list(csv.DictReader((lucky.folder / "summary.csv").read_text("utf-8-sig").split()))
    assert [int(row["configuration"]) for row in stored[:4]] == order
    assert [float(row["finals_iqm"]) for row in stored[:4]] == runs.finalists.iqm.tolist()
    assert runs.summary.index[0] == runs.winner == order[0]
    value = f"{runs.best.env_params['x']:.7g}"
    assert re.findall(r"<tr>\s*<td>1</td>\s*<td>(.*?)</td>", page) == [value, value]
    assert printing.ranking(runs).splitlines()[1].split()[0] == value
    assert f"{(64 + 4 * 8 + 16) * 90:,} updates" in page
    again = eval(rerun(runs).replace("dj.sweep", "sweep"), globals() | {"env": Hill()})
    assert again.summary.iqm[0] == runs.confirmed.iqm


@pytest.mark.slow
def test_a_finished_grid_can_ask_for_finalists(tmp_path):
    space, config = {X: [0, 0.3, 0.8]}, BASE.replace(env_params={"luck": 0.01})
    plain = sweep(Hill(), config, space, out=tmp_path)
    runs = sweep(Hill(), config, space, out=tmp_path, search={"finalists": 2, "confirm_seeds": 5})
    assert runs.cost.updates == plain.cost.updates
    assert runs.finalists[X].tolist() == [0.3, 0]
    assert "the best of 2 finalists with probability 100%" in printing.ranking(runs)
    more = sweep(Hill(), config, space, out=tmp_path, search={"finalists": 3, "final_seeds": 9})
    assert (more.finalists.seeds.tolist(), more.confirmed.seeds) == ([9, 9, 9], 16)


def test_chances_of_being_best_are_calibrated():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(300, 4))
    scores = truth[..., None, None] + 3 * rng.normal(size=(300, 4, 1, 8))
    chances = np.array([stats.probability_of_best(each) for each in scores])
    is_right = chances.argmax(1) == truth.argmax(1)
    assert chances.max(1).mean() == pytest.approx(is_right.mean(), abs=0.08)
    assert stats.probability_of_best(np.zeros((2, 1, 5))).tolist() == [0.5, 0.5]
    assert stats.probability_of_best(np.array([[[1, 2, 3, 2, 1]], [[-np.inf] * 5]]))[0] > 0.99


@pytest.mark.slow
def test_importance_finds_the_field_that_matters_and_its_good_values():
    table = sweep(Hill(), BASE, SPACE, search=SOBOL | {"trials": 64}).importance
    assert table.importance[X] > 0.8 > 0.02 > table.importance[IDLE]
    low, high = table.good[X]
    assert 0.1 < low < 0.3 < high < 0.5
    assert table.edge.tolist() == ["", ""]
    runs = sweep(Hill(), BASE, SPACE | {X: {"uniform": [0.4, 1]}}, search=SOBOL)
    assert runs.importance.edge.to_dict() == {X: "low", IDLE: ""}
    assert "The best values of env_params.x reach the low end of its range" in printing.ranking(
        runs
    )


@pytest.mark.parametrize(("trials", "fields"), [(8, 3), (16, 2), (64, 4)])
def test_importance_is_rarely_found_in_luck(trials, fields):
    ranges = {f"extra.x{i}": Range("uniform", (0, 1)) for i in range(fields)}
    search, rng = Search.of({"trials": trials}, ranges), np.random.default_rng(0)
    plan = dataclasses.replace(Plan.of(["a"], None, {}, 1), search=search).with_trials(draw(search))
    orders = [rng.permutation(trials) for _ in range(200)]
    found = [effects(plan, order, np.linspace(1, 0, trials), order) for order in orders]
    claims = [x.importance >= 0 or bool(x.good) for each in found for x in each]
    assert np.mean(claims) < 0.03


@pytest.mark.slow
def test_finals_that_are_behind_the_search_are_not_quoted(tmp_path):
    search, envs = (
        {"trials": 3, "finalists": 2, "final_seeds": 2, "confirm_seeds": 2},
        {"a": Hill()},
    )

    def run(stop_in=None, **changes):
        stop = {"callback": lambda row: row["stage"] == stop_in}
        sweep(envs, BASE, SPACE, out=tmp_path, search=search | changes, **stop)
        return dj.load(tmp_path)

    assert run("finalists").remaining == 2 * 2 + 2
    assert (run().remaining, run(finalists=0).confirmed) == (0, None)
    envs["b"] = Hill()
    for stage in ("search", "finalists", "winner"):
        assert (runs := run(stage)).confirmed is None
        assert runs.remaining
        assert "yet to be confirmed" in printing.ranking(runs)
    assert run().stages["winner"].members.env.tolist() == ["a", "a", "b", "b"]
    assert run("finalists", final_seeds=3).confirmed is None


HALVING = {"trials": 18, "halving": 3, "finalists": 2, "final_seeds": 2, "confirm_seeds": 2}
RATES = {"actor_lr": {"log_uniform": [1e-5, 1e-2]}}
SLIDING = TINY.replace(evals=10)


@pytest.fixture(scope="module")
def halved():
    return sweep(Slider(), SLIDING, RATES, search=HALVING)


def test_halving_keeps_the_best_and_survivors_go_on_from_their_state(halved):
    returns = halved.curves.pivot(index="member", columns="step", values="return")
    assert returns.count().tolist() == [18, 18, 18, 6, 6, 2, 2, 2, 2, 2, 2]
    assert set(returns[80].nlargest(6).index) == set(returns[120].dropna().index)
    assert set(returns[160].nlargest(2).index) == set(returns[400].dropna().index)
    assert halved.cost.updates == 18 * 10 + 6 * 20 + 2 * 60
    assert halved.summary.rung.tolist() == [2] * 2 + [1] * 4 + [0] * 12
    assert (len(halved.members), halved.remaining) == (18, 0)
    whole = sweep(Slider(), halved.best)
    np.testing.assert_array_equal(whole.curves["return"], returns.loc[halved.best_member])
    assert_same_bits(whole.policy(0), halved.policy(halved.best_member))


@pytest.mark.slow
def test_halving_resumes_exactly_from_every_stage_and_keeps_no_state(halved, tmp_path):
    stages = []
    while True:
        stop = stop_after(17)
        runs = sweep(
            Slider(),
            SLIDING,
            RATES,
            out=tmp_path,
            search=HALVING,
            callback=lambda row, stop=stop: stages.append(row["stage"]) or stop(row),
        )
        if runs.confirmed is not None:
            break
        assert "yet to be confirmed" in printing.ranking(dj.load(tmp_path))
    assert list(dict.fromkeys(stages)) == ["search", "finalists", "winner"]
    assert_same_search(dj.load(tmp_path), halved)
    assert not list(tmp_path.rglob("checkpoint.json"))
    with pytest.raises(dj.InputError, match="its members competed"):
        sweep(Slider(), SLIDING, RATES, seeds=2, out=tmp_path, search=HALVING)


@pytest.mark.slow
def test_survivors_of_different_waves_are_packed_together(halved, monkeypatch):
    monkeypatch.setattr(Placement, "choose", lambda *given: Placement(tuple(given[2]), 6, False))
    sizes, start = [], DevicePopulation.wave

    def counted(population, members, *saved):
        sizes.append(len(members))
        return start(population, members, *saved)

    monkeypatch.setattr(DevicePopulation, "wave", counted)
    runs = sweep(Slider(), SLIDING, RATES, search=HALVING | {"finalists": 0})
    assert sizes == [6, 6, 6, 6, 2]
    np.testing.assert_allclose(runs.curves["return"], halved.curves["return"], atol=1e-2)


OPTUNA = {"method": "optuna", "trials": 40, "batch": 10, "finalists": 0}


@pytest.mark.slow
def test_optuna_closes_in_with_one_compile_and_resumes_exactly(tmp_path, count_compiles):
    with count_compiles() as compiles:
        runs = sweep(Hill(), BASE, SPACE, search=OPTUNA)
    assert compiles.count("jit(run)") <= 1
    distance = abs(runs.members[X] - 0.3)
    assert distance[30:].median() < distance[:10].median() / 2
    for rows in (150, 130):
        assert sweep(
            Hill(), BASE, SPACE, out=tmp_path, search=OPTUNA, callback=stop_after(rows)
        ).remaining
    assert_same_search(sweep(Hill(), BASE, SPACE, out=tmp_path, search=OPTUNA), runs)


@pytest.mark.slow
def test_a_users_study_gets_each_trial_once(tmp_path):
    def study():
        storage = f"sqlite:///{tmp_path}/study.db"
        return optuna.create_study(
            study_name="a", storage=storage, direction="maximize", load_if_exists=True
        )

    space = {X: {"uniform": [0, 1]}, "hidden": {"choice": [[16, 16]]}}
    for callback in (stop_after(150), None, None):
        search = OPTUNA | {"method": study(), "trials": 20}
        runs = sweep(Hill(), BASE, space, out=tmp_path / "runs", search=search, callback=callback)
    assert [trial.value for trial in study().trials] == runs.members.final_return.tolist()
    assert study().best_params == {X: runs.best.env_params["x"], "hidden": "[16, 16]"}
    with pytest.raises(dj.InputError, match="direction='maximize'"):
        sweep(Hill(), BASE, space, search=OPTUNA | {"method": optuna.create_study()})


CHOICES = [0.1, 0.3, 0.5, 0.7]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(("trials", "batch"), [(4, 2), (7, 3)])
@pytest.mark.parametrize("name", ["GridSampler", "BruteForceSampler"])
def test_a_sampler_that_runs_out_of_points_reaches_the_finals(name, trials, batch):
    sampler = getattr(optuna.samplers, name)(*[{X: CHOICES}] if name == "GridSampler" else [])
    study = optuna.create_study(direction="maximize", sampler=sampler)
    search = {"method": study, "trials": trials, "batch": batch, "finalists": 1, "confirm_seeds": 1}
    runs = sweep(Hill(), BASE, {X: {"choice": CHOICES}}, search=search)
    assert (sorted(runs.members[X]), runs.confirmed[X], runs.remaining) == (CHOICES, 0.3, 0)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * trials


def test_a_sampler_that_cannot_draw_from_the_ranges_is_refused_by_name():
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.GridSampler({"tau": CHOICES})
    )
    with pytest.raises(dj.InputError, match=f"GridSampler cannot draw .*{X}"):
        sweep(Hill(), BASE, {X: SPACE[X]}, search={"method": study, "trials": 4})


class Climber:
    """Tries either side of the best so far, and that again."""

    def __init__(self, start=0.7):
        self.told = {start: -np.inf}

    def ask(self, count):
        best = max(self.told, key=self.told.get)
        return [{X: round(best + step, 1)} for step in (-0.1, 0, 0.1)]

    def tell(self, trials, scores):
        self.told |= {trial[X]: score for trial, score in zip(trials, scores, strict=True)}


def test_any_optimiser_can_ask_and_a_repeat_is_not_trained_again():
    search = {"method": Climber(), "trials": 18, "batch": 3, "finalists": 0}
    runs = sweep(Hill(), BASE, {X: SPACE[X]}, search=search)
    assert sorted(runs.members[X]) == [0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
    with pytest.raises(dj.InputError, match=r"asked for env_params.x=1.1, outside uniform"):
        sweep(Hill(), BASE, {X: SPACE[X]}, search=search | {"method": Climber(1.0)})


def test_after_a_mistyped_steps_only_the_optimisers_trials_are_trained(tmp_path):
    def run(config, **options):
        search = {"method": Climber(), "trials": 6, "batch": 3, "finalists": 0}
        return sweep(Hill(), config, {X: SPACE[X]}, out=tmp_path, search=search, **options)

    config = BASE.replace(buffer_size=400)
    run(config.replace(steps=4000), callback=lambda row: row["step"] > 0)
    assert sorted(run(config).members[X]) == [0.5, 0.6, 0.7, 0.8]


@pytest.mark.parametrize(
    ("space", "search", "message"),
    [
        ({"tau": {"uniform": [0.5, 0.1]}}, {}, "tau's range needs its low end below"),
        ({"actor_lr": {"log_uniform": [0, 1]}}, {}, "actor_lr's log_uniform range must lie above"),
        ({"gamma": {"uniform": [0.9, 1.5]}}, {}, r"gamma must be a number in \[0, 1\]"),
        ({"gamma": {"uniform": [0.9]}}, {}, "gamma's uniform needs two finite numbers"),
        ({"gamma": {"loguniform": [0.9, 1]}}, {}, "Did you mean 'log_uniform'"),
        ({"gama": {"uniform": [0.9, 1]}}, {}, "Did you mean 'gamma'"),
        ({"n_step": {"uniform": [1, 5]}}, {}, "n_step cannot take every number"),
        ({"n_step": {"integer": [1, 2.5]}}, {}, "whole ends"),
        ({"reward_scale": {"uniform": [0, 1]}}, {}, "reward_scale must be above 0"),
        ({"env_params.forse": {"uniform": [1, 2]}}, {}, "Did you mean 'force'"),
        ({"temperature_lr": {"uniform": [0, 1]}}, {}, "it needs temperature"),
        ({"steps": {"integer": [100, 200]}}, {}, "steps cannot have a range"),
        ({"n_step": {"integer": [1, 5]}}, {"method": "pbt"}, "n_step is structural"),
        ({"weight_decay": {"choice": [None, 1]}}, {"method": "pbt"}, "weight_decay is structural"),
        ({"env_params.force": {"uniform": [1, 2]}}, {"method": "pbt"}, "easiest environment"),
        (RATES, {"method": "pbt", "halving": 3}, "halving goes with"),
        (RATES | {"num_envs": [4, 8]}, {"method": "pbt"}, "move in step"),
        (RATES | {"evals": [1]}, {"method": "pbt"}, "raise evals"),
        (RATES, {"method": "sobel"}, "Did you mean 'sobol'"),
        (RATES, {"trails": 3}, "Did you mean 'trials'"),
        (RATES, {"trials": 10**9}, "trials must be a whole number"),
        (RATES, {"halving": 1}, "halving must be a whole number"),
        (RATES | {"evals": [1]}, {"halving": 3}, "raise evals"),
        (RATES, {"method": "grid"}, "actor_lr has a range"),
        ({"tau": [0.1, 0.2]}, {"method": "random"}, "needs a range"),
        (RATES, None, "actor_lr has a range, so search must be a dict"),
    ],
)
def test_a_bad_search_is_refused_by_name(space, search, message, tmp_path, count_compiles):
    search = None if search is None else {"trials": 8} | search
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        sweep(Slider(), TINY.replace(batch_size=7), space, out=tmp_path / "a", search=search)
    assert not {"jit(init)", "jit(run)"} & set(compiles)
    assert not (tmp_path / "a").exists()


@pytest.mark.slow
def test_a_file_gives_the_search_that_python_gives(tmp_path, capsys):
    (path := tmp_path / "a.yaml").write_text("""
env: test_search:Hill
config: {steps: 400, num_envs: 4, warmup_steps: 40, batch_size: 16, hidden: [16, 16],
         eval_episodes: 4, env_params: {luck: 0}}
space:
  env_params:
    x: {uniform: [0, 1]}
    idle:
      log_uniform: [1e-3, 1]
search: {method: sobol, trials: 16, finalists: 0}
""")
    assert main(["sweep", str(path), "--out", str(tmp_path / "a"), "--quiet"]) == 0
    assert dj.load(tmp_path / "a").members.equals(sweep(Hill(), BASE, SPACE, search=SOBOL).members)
    assert json.loads((tmp_path / "a/run.json").read_text())["plan"]["search"]["ranges"] == SPACE
    path.write_text(path.read_text().replace("[0, 1]", "[1, 0]"))
    assert main(["sweep", str(path), "--dry-run"]) == 2
    path.write_text(path.read_text().replace("{uniform", "{unifrom"))
    assert main(["sweep", str(path), "--dry-run"]) == 2
    assert "Did you mean 'uniform'" in (printed := capsys.readouterr().err)
    assert "line 7: env_params.x's range needs its low end" in printed


def test_a_dry_run_counts_every_stage(halved, capsys):
    sweep(Slider(), SLIDING, RATES, search=HALVING, dry_run=True)
    every = (
        each.curves.groupby("member").step.max().sum() for each in (halved, *halved.stages.values())
    )
    assert f"takes about {sum(every):,} steps" in capsys.readouterr().out


def test_good_values_are_those_of_the_best_runs_and_not_merely_safe_ones():
    """Below 0.5 every run is middling. Above, a fifth are the best and the rest the worst."""
    x, rng = np.linspace(0, 1, 200), np.random.default_rng(0)
    search = Search.of({"trials": 200}, {"tau": Range("uniform", (0.0, 1.0))})
    plan = dataclasses.replace(Plan.of(["a"], TINY, {}, 1), search=search)
    plan = plan.with_trials([{"tau": each} for each in x.tolist()])
    scores = np.where(x < 0.5, 0, np.where(np.arange(200) % 5, -9, 9)) + rng.normal(size=200)
    (effect,) = effects(plan, order := np.argsort(-scores), np.linspace(1, 0, 200), order)
    assert effect.values[effect.standing.argmax()] < 0.5 < effect.good[0] < effect.best


@pytest.mark.parametrize("kind", ["uniform", "log_uniform", "choice"])
def test_advice_holds_the_winner_and_most_leaders_or_is_not_given(kind):
    """Most trials are ranked by how early they learn, as under halving, but the leaders not."""
    ends = (0.01, 0.03, 0.1, 0.3, 1.0) if kind == "choice" else (0.01, 1.0)
    ranges = {"tau": Range(kind, ends), "gamma": Range("uniform", (0.0, 1.0))}
    search, rng, given = Search.of({"trials": 32}, ranges), np.random.default_rng(0), 0
    plan = dataclasses.replace(Plan.of(["a"], TINY, {}, 1), search=search)
    plan = plan.with_trials(trials := draw(search))
    tau = np.array([trial["tau"] for trial in trials])
    shares = np.array([*map(ranges["tau"].to_unit, tau)])
    for _ in range(50):
        order = np.argsort(-shares - rng.normal(0, 0.15, 32))
        ranking = np.r_[rng.permutation(order[:16]), order[16:]]
        (effect,) = (
            x for x in effects(plan, order, np.linspace(1, 0, 32), ranking) if x.field == "tau"
        )
        if effect.good:
            is_good = np.isin(tau[ranking[:10]], effect.good)
            assert is_good[0]
            assert is_good.sum() > 5
            assert effect.edge != "low"
            assert effect.edge is None or shares[ranking[0]] > 0.5
            given += 1
    assert given > 40
