"""Curves from an environment's info, the evaluation at step 0, `rank_by` and `eval_env`."""

import dataclasses
import shlex

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import TINY, Constant, Slider, assert_same_bits, assert_same_runs, contents, sweep

import ddpg_jax as dj
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.cli import main, printing, sweepfile
from ddpg_jax.results import report
from ddpg_jax.results.report import findings
from ddpg_jax.runs.objective import Objective
from ddpg_jax.runs.plan import Copy, Plan
from ddpg_jax.runs.search_spec import Range, Search
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Results, joined, rows_of

NAN = np.nan
REWARD = "env_params.reward"
LOWEST_COST = {"curve": "cost", "minimize": True}


class Costly(Constant):
    """Pays `reward` for ten steps and reports it as a cost. It succeeds if that is below 1.5."""

    def step(self, key, time, action, params):
        info = {"cost": params["reward"], "success": params["reward"] < 1.5}
        return super().step(key, time, action, params)._replace(info=info)


class HostCostly(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), self.reward, False, self.time == 10, {"cost": self.reward}


def invented(cost, steps=(0, 10, 40), envs=("a",), seeds=1, rank_by=None, **columns):
    """Runs over `tau`, in which member `m` has the curve `cost[m]` and a return of `m`."""
    cost = np.asarray(cost, np.float32)
    taus = np.linspace(0.1, 0.9, len(cost) // seeds // len(envs)).tolist()
    plan = Plan.of(envs, TINY, {"tau": taus}, seeds)
    plan = dataclasses.replace(plan, objective=Objective.of(rank_by))
    returns = np.broadcast_to(np.arange(len(cost), dtype=np.float32)[:, None], cost.shape)
    history = {
        "step": np.broadcast_to(steps, cost.shape),
        "diverged": np.zeros(cost.shape, bool),
        "cost": cost,
        **dict.fromkeys(["return", "predicted_return", "discounted_return"], returns),
        **dict.fromkeys(["saturation", "dropped"], 0 * returns),
    } | {name: np.asarray(x) for name, x in columns.items()}
    results = Results(rows_of(range(len(cost)), history, [steps[-1]]))
    return dj.Runs(Manifest(plan, {x: {"registered_as": x} for x in envs}), results, None)


@pytest.mark.parametrize(
    ("area", "minimize", "order", "iqm"),
    [
        (False, False, [0, 2, 1], [6, 5, 4]),
        (False, True, [1, 2, 0], [4, 5, 6]),
        (True, False, [1, 2, 0], [8, 5, 4.5]),
        (True, True, [0, 2, 1], [4.5, 5, 8]),
    ],
)
def test_a_ranking_follows_the_end_or_the_area(area, minimize, order, iqm):
    runs = invented([[99, 0, 6], [-99, 20, 4], [0, NAN, 5]])
    assert runs.winner == 2
    runs = runs.ranked_by({"curve": "cost", "area": area, "minimize": minimize})
    assert runs.summary.index.tolist() == runs.summary.final_return.tolist() == order
    assert runs.summary.iqm.tolist() == runs.members.score[order].tolist() == iqm
    assert runs.winner == runs.best_member == order[0]
    command = shlex.split(findings.rerun(runs))
    assert float(command[command.index("--tau") + 1]) == runs.best.tau
    assert ("--area" in command, "--minimize" in command) == (area, minimize)


@pytest.mark.parametrize("area", [False, True])
def test_no_failure_pays_where_lower_is_better(area):
    cost = [[0, 0, 0], [0, 0, 0], [0, NAN, NAN], [0, -np.inf, -np.inf], [7, 7, 7]]
    diverged, broken = np.zeros((5, 3), bool), np.zeros((5, 3), int)
    diverged[0, 2] = broken[1, 1 if area else 2] = 1
    rank_by = LOWEST_COST | {"area": area}
    runs = invented(cost, rank_by=rank_by, diverged=diverged, broken_episodes=broken)
    assert runs.members.failed.tolist() == [True] * 4 + [False]
    assert runs.summary.iqm.tolist() == [7] + [np.inf] * 4
    assert "had no value to be ranked by" in printing.ranking(runs)
    assert "inf" not in report.as_csv(runs.summary)


def test_members_with_and_without_step_0_have_the_same_area():
    new, old = invented([[50, 1, 3]] * 2), invented([[1, 3]] * 2, steps=(10, 40))
    tables = [
        {name: x[runs._results.table["member"] == m] for name, x in runs._results.table.items()}
        for m, runs in enumerate([old, new])
    ]
    mixed = dj.Runs(new.manifest, Results(joined(tables)), None)
    assert mixed.curves.step.tolist() == [10, 40, 0, 10, 40]
    assert mixed.ranked_by({"curve": "cost", "area": True}).summary.iqm.tolist() == [2.5, 2.5]


def test_intervals_and_scales_keep_the_curve_s_units():
    cost = np.repeat(np.float32([*range(11, 16), *range(1, 6)])[:, None], 3, 1)
    runs = invented(cost, seeds=5, rank_by=LOWEST_COST)
    best = runs.summary.iloc[0]
    assert 1 <= best.iqm_low < best.iqm == 3 < best.iqm_high <= 5
    assert "lies below all the others" in " ".join(findings.verdict(runs))
    assert runs.summarize({"a": (23, 3)}).iqm.tolist() == [1, 0.5]
    with pytest.raises(dj.InputError, match="must fall"):
        runs.summarize({"a": (3, 23)})
    both = invented([[0, 0, x] for x in (9, 90, 1, 10)], envs=("a", "b"), rank_by=LOWEST_COST)
    assert both.winner == 1
    assert both.by_env.iqm.tolist() == [1, 9, 10, 90]
    assert both.summarize(both.score_ranges).equals(both.summary)


def test_a_copy_has_the_area_of_its_source_and_the_settings_of_each_interval():
    runs = invented([[0, 8, 2], [0, 0, 3]], steps=(0, 20, 40))
    search = Search.of({"method": "pbt", "trials": 2}, {"tau": Range("uniform", (0.1, 0.9))})
    plan = dataclasses.replace(
        Plan.of(["a"], TINY, {}, 1).with_trials([{"tau": 0.1}, {"tau": 0.9}]),
        search=search,
        copies=(Copy(1, 0, 1, {"tau": 0.2}),),
        objective=Objective("cost", area=True),
    )
    runs = dj.Runs(Manifest(plan), runs._results, None)
    assert runs.members.score.tolist() == [5, 5.5]
    assert runs.curves.tau.tolist() == [0.1, 0.1, 0.1, 0.9, 0.9, 0.2]
    with pytest.raises(dj.InputError, match="chose what to train by the highest mean cost"):
        runs.ranked_by("return")


def test_a_metric_and_a_swept_setting_may_share_a_name():
    curves = invented([[1, 2, 3]] * 2, tau=[[7.0] * 3] * 2).curves
    assert curves.tau.tolist() == [7] * 6
    assert curves["config/tau"].tolist() == [0.1] * 3 + [0.9] * 3


@pytest.mark.parametrize(
    ("rank_by", "message"),
    [
        ("cots", "Unknown curve 'cots'. Did you mean 'cost'"),
        ("step", "Unknown curve 'step'"),
        ({"curve": 1}, "needs the name of a curve"),
        ({"minimise": True}, "Did you mean 'minimize'"),
        ({"area": "yes"}, "must be true or false"),
        (["cost"], "must be a name or a dict"),
    ],
)
def test_a_bad_ranking_is_refused(rank_by, message):
    with pytest.raises(dj.InputError, match=message):
        invented([[1, 2, 3]]).ranked_by(rank_by)


def test_a_file_keeps_names_as_text(tmp_path):
    text = "env: [a, b]\nrank_by: {curve: no, area: yes}\neval_env: {a: 1e3, b: null}"
    (path := tmp_path / "sweep.yaml").write_text(text)
    arguments = sweepfile.read(path)
    assert arguments["rank_by"] == {"curve": "no", "area": True}
    assert arguments["eval_env"] == {"a": "1e3", "b": None}


def test_only_a_new_run_evaluates_at_step_0():
    schedule = Schedule.of(TINY)
    assert schedule.eval_steps == (0, 200, 400)
    assert schedule.shortened(1).eval_steps == (0, 200)
    assert schedule.lengthened(TINY.replace(steps=600)).eval_steps == (0, 200, 400, 500, 600)
    assert Schedule.of(TINY, 200).eval_steps == (300, 400)


@pytest.mark.parametrize(
    ("eval_env", "config", "message"),
    [
        (Costly(), TINY, r"eval_env has observation of shape \(1,\)"),
        (Slider(), TINY.replace(env_params={"force": 2}), "env_params do not apply to eval_env"),
        ("Pendulum-v2", TINY, "eval_env: Unknown environment"),
        (HostCostly, TINY, "eval_env is a host environment"),
    ],
)
@pytest.mark.parametrize("entry", [dj.train, sweep])
@pytest.mark.slow
def test_an_unfit_eval_env_is_refused(entry, eval_env, config, message):
    with pytest.raises(dj.InputError, match=message):
        entry(Slider(), config, eval_env=eval_env)


@pytest.mark.slow
def test_the_curves_have_the_info_and_the_swept_settings_from_step_0_on():
    curves = sweep(Costly(), TINY, {REWARD: [2, 1, 3]}).curves
    assert curves.step.tolist() == [0, 200, 400] * 3
    assert curves.cost.equals(curves[REWARD].astype(np.float32))
    assert curves.cost_sum.equals(curves["return"])
    assert curves.success.tolist() == [0] * 3 + [1] * 3 + [0] * 3
    assert (curves.episode_length == 10).all()
    for name in ("critic_loss", "actor_loss", "q", "saturation", "train_return"):
        assert curves[name].isna().equals(curves.step == 0)


@pytest.mark.slow
def test_a_folder_stores_its_ranking(tmp_path, capsys):
    arguments = Costly(), TINY, {REWARD: [2, 1, 3]}, 1, (out := tmp_path / "runs")
    with pytest.raises(dj.InputError, match="Did you mean 'success'"):
        sweep(*arguments, rank_by="sucess")
    assert not out.exists()
    runs = sweep(*arguments, rank_by=LOWEST_COST)
    assert dj.load(out).summary.iqm.tolist() == runs.summary.iqm.tolist() == [1, 2, 3]
    assert runs.summary.final_success.tolist() == [1, 0, 0]
    assert "Best: env_params.reward=1, with a final cost of 1 " in (out / report.NAME).read_text()
    assert dj.load(out, rank_by="return").best_member == 2
    assert main(["export", str(out), "--out", "p.safetensors", "--rank-by", "cost"]) == 0
    assert "Wrote member 2" in capsys.readouterr().out


@pytest.mark.slow
def test_step_0_shows_the_untrained_policy_on_every_route():
    stopped = dj.train(Slider(), TINY, 0, callback=lambda row: True)
    assert stopped.steps.tolist() == [0]
    with jax.debug_nans():
        whole = dj.train(Slider(), TINY, 0)
    traced = jax.jit(lambda seed: dj.train(Slider(), TINY, seed))(jax.random.key(0))
    for result in (whole, traced):
        assert result.steps.tolist() == [0, 200, 400]
        assert result.returns[0].item() == pytest.approx(stopped.returns[0].item(), rel=1e-5)
        assert np.isnan(result.metrics["critic_loss"]).tolist() == [True, False, False]
        assert not result.diverged
    assert_same_bits(dj.train(Slider(), TINY, 0, state=stopped.state).state, whole.state)
    longer = dj.train(Slider(), TINY.replace(steps=600), 0, state=whole.state)
    assert longer.steps.tolist() == [500, 600]
    tuned = dj.train(Slider(), TINY, 0, init=whole.policy, callback=lambda row: True)
    assert tuned.returns[0] != whole.returns[0]
    assert_same_bits(tuned.policy([0.3, 0]), whole.policy([0.3, 0]))


@pytest.mark.slow
def test_evaluation_has_an_environment_of_its_own(tmp_path):
    class Generous(Costly):
        default_params = {"reward": 5.0}  # noqa: RUF012

    config = TINY.replace(env_ranges={"reward": (1, 2)})
    result = dj.train(Costly(), config, 0, eval_env=Generous())
    assert result.returns.tolist() == [50] * 3
    assert 10 < result.metrics["train_return"][-1] < 20
    result.save(tmp_path / "one")
    assert dj.load(tmp_path / "one").evaluate(env=Generous())["return"].tolist() == [50]

    arguments = {"a": Costly(), "b": Costly()}, TINY.replace(env_params={"reward": 2})
    out = tmp_path / "runs"
    runs = sweep(
        *arguments, out=out, eval_env={"a": Generous(), "b": None}, search={"finalists": 1}
    )
    assert runs.members.final_return.tolist() == [50, 20]
    assert runs.stages["winner"].by_env.iqm.tolist() == [50, 20]
    assert "eval_env=eval_envs['a']" in findings.rerun(runs)
    with pytest.raises(dj.InputError, match="evaluated on Generous"):
        runs.evaluate(env={"b": Costly()})
    before = contents(out)
    for other, message in [
        ({"a": Costly(), "b": None}, "a's eval_env was a Generous"),
        (None, "a began with an eval_env"),
        (Generous(), "b began without an eval_env"),
    ]:
        with pytest.raises(dj.InputError, match=message):
            sweep(*arguments, out=out, eval_env=other, search={"finalists": 1})
    assert contents(out) == before


@pytest.mark.slow
def test_flags_name_the_ranking_and_the_eval_env(tmp_path, capsys):
    out, flags = tmp_path / "runs", "--steps 400 --evals 2 --hidden 8 --env-params g=1000 --quiet"
    scoring = "--eval-env Pendulum-v1 --rank-by episode_length --area --minimize"
    assert main(["train", "Pendulum-v1", "--out", str(out), *f"{flags} {scoring}".split()]) == 0
    assert "Mean episode_length over training 200 " in capsys.readouterr().out
    runs = dj.load(out)
    assert findings.rerun(runs).endswith(scoring)
    fresh = dj.evaluate("Pendulum-v1", runs.policy(0), 10).mean()
    assert runs.evaluate(episodes=10)["return"][0] == pytest.approx(fresh)
    assert dj.replay(runs, [0], quiet=True).curves["return"].equals(runs.curves["return"])


@pytest.mark.slow
@pytest.mark.parametrize("method", [{"halving": 2}, {"method": "pbt"}])
def test_a_search_that_began_without_step_0_resumes_to_the_same_end(method, tmp_path, monkeypatch):
    def run(out, callback=None):
        space = {"actor_lr": {"log_uniform": [1e-5, 1e-2]}}
        options = {"search": {"trials": 8, "finalists": 0} | method, "rank_by": {"area": True}}
        return sweep(Slider(), TINY.replace(evals=8), space, 1, out, callback=callback, **options)

    def as_in_earlier_formats(*args, of=Schedule.of):
        return dataclasses.replace(schedule := of(*args), stops=schedule.ends)

    with monkeypatch.context() as patch:
        patch.setattr(Schedule, "of", as_in_earlier_formats)
        patch.setattr("ddpg_jax.population.placement.cores", lambda: 1)
        assert run(tmp_path, lambda row: row["member"] == 3).remaining
    resumed, whole = run(tmp_path), run(None)
    assert (resumed.curves.step == 0).sum() < (whole.curves.step == 0).sum() == 8
    assert resumed.summary.equals(whole.summary)
    assert resumed.plan.copies == whole.plan.copies


class Acting(Constant):
    """Pays for the action and reports it as a cost, so the two rankings are opposite."""

    def step(self, key, time, action, params):
        return dj.Step(jnp.zeros(1), time + 1, action[0], False, info={"cost": action[0]})


@pytest.mark.slow
@pytest.mark.parametrize("area", [False, True])
@pytest.mark.parametrize(
    "method", [{"halving": 2}, {"method": "optuna", "batch": 4}, {"method": "pbt"}]
)
def test_every_search_follows_the_ranking(method, area, tmp_path):
    """Learning raises the cost, so the slowest learners must win."""
    config, space = TINY.replace(evals=4), {"actor_lr": {"log_uniform": [1e-5, 1e-3]}}
    search = {"trials": 8, "finalists": 2, "final_seeds": 2, "confirm_seeds": 2} | method
    arguments = {"search": search, "rank_by": LOWEST_COST | {"area": area}}
    runs = sweep(Acting(), config, space, **arguments)
    summary = runs.summary
    assert runs.finalists.iqm.is_monotonic_increasing
    survivors = summary[summary.rung == summary.rung.max()] if "rung" in summary else summary
    assert set(runs.finalists.index) == set(survivors.iqm.nsmallest(2).index)
    first = runs.curves[runs.curves.step == 100].set_index("member").cost
    if "halving" in method:
        assert set(summary.index[summary.rung == 0]) == set(first.nlargest(4).index)
    for copy in runs.plan.copies:
        if copy.generation == 1:
            assert copy.source in first.nsmallest(2)
            assert copy.target in first.nlargest(2)
    sweep(
        Acting(), config, space, 1, tmp_path, **arguments, callback=lambda row: row["step"] == 200
    )
    assert_same_runs(sweep(Acting(), config, space, 1, tmp_path, **arguments), runs)
    with pytest.raises(dj.InputError, match="its search followed the lowest"):
        sweep(Acting(), config, space, 1, tmp_path, search=search)


@pytest.mark.slow
@pytest.mark.parametrize("method", [{"halving": 2}, {"method": "pbt"}])
@pytest.mark.parametrize("wrong", ["costs", "height"])
def test_a_curve_that_a_simulator_lacks_is_refused_and_can_be_corrected(wrong, method, tmp_path):
    space, steps = {"tau": {"uniform": [0.1, 0.9]}}, []
    search = {"trials": 2, "finalists": 0} | method
    arguments = HostCostly, TINY.replace(evals=4), space, 1, tmp_path
    with pytest.raises(dj.InputError, match=f"Unknown curve '{wrong}'.*keeps its work"):
        sweep(*arguments, search=search, rank_by=wrong, callback=lambda x: steps.append(x["step"]))
    assert max(steps, default=0) < 400
    runs = sweep(*arguments, search=search, rank_by="cost_sum")
    assert runs.summary.iqm.tolist() == [10, 10]
    assert runs.curves.step[runs.curves.member == runs.best_member].tolist() == [
        0,
        100,
        200,
        300,
        400,
    ]


@pytest.mark.slow
def test_a_simulator_evaluates_in_its_own_eval_env():
    config = TINY.replace(env_params={"reward": 2.0})
    result = dj.train(HostCostly, config, 0, eval_env=lambda: HostCostly(5.0))
    assert result.returns.tolist() == result.metrics["cost_sum"].tolist() == [50] * 3
    assert result.metrics["train_return"][-1] == 20
