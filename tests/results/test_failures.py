"""A broken episode or a failed member never raises a score or a rank, and is always shown."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from results.test_report import invented
from toys import TINY, Constant, sweep

import ddpg_jax as dj
from ddpg_jax.cli import printing
from ddpg_jax.results import report, stats
from ddpg_jax.results.report.findings import verdict
from ddpg_jax.runs.search_spec import Range, Search
from ddpg_jax.runs.storage.results import Results, joined, rows_of
from ddpg_jax.sweeps.search import pbt
from ddpg_jax.sweeps.search.ask_tell import trial_scores

WAYS = "env_params.way"
SOUND, ALWAYS, ONCE, AT_THE_END, ENORMOUS = range(5)


class Dodge(Constant):
    """An episode costs 1 a step if it is hard, and 0.1 if not. Each `way` breaks the hard ones."""

    default_params = {"way": SOUND}  # noqa: RUF012

    def reset(self, key, params):
        return jnp.zeros(1), (0, jax.random.bernoulli(key))

    def step(self, key, state, action, params):
        time, is_hard = state
        way = jnp.where(is_hard, params["way"], SOUND)
        reward = jnp.where(is_hard, -1, -0.1)
        reward = jnp.where((way == ALWAYS) | ((way == ONCE) & (time == 3)), np.nan, reward)
        reward = jnp.where(way == ENORMOUS, 1e30, reward)
        obs = jnp.full(1, jnp.where(way == AT_THE_END, np.inf, 0))
        return dj.Step(obs, (time + 1, is_hard), reward, way == AT_THE_END)


@pytest.mark.without_nan_check
@pytest.mark.slow
def test_no_way_of_breaking_the_hard_episodes_pays():
    runs = sweep(Dodge(), TINY.replace(eval_episodes=32), {WAYS: [4, 3, 2, 1, 0]}, seeds=2)
    members = runs.members
    assert runs.best.env_params == {"way": SOUND}
    assert members.failed.tolist() == members.final_return.isna().tolist() == [1] * 8 + [0] * 2
    # Every way meets the same episodes, so the sound one's return says how many were hard.
    hard = ((-members.final_return[8:] - 1) / 9 * 32).round().astype(int).tolist()
    assert members.broken_episodes.tolist() == hard * 4 + [0, 0]
    count = f"8 of 8 other members failed: 8 broke {4 * sum(hard)} evaluation episodes"
    assert count in " ".join(verdict(runs))
    assert count in printing.ranking(runs)
    again = runs.evaluate([0, 8], env=Dodge())
    assert again["return"].isna().tolist() == (again.broken_episodes > 0).tolist() == [True, False]
    assert printing.evaluation(again).endswith("-inf.")


def test_a_folder_that_stored_the_mean_of_the_unbroken_episodes_is_ranked_by_the_same_rule():
    runs = invented({"tau": [0.1, 0.2]}, 1, [-0.67, -5.51])
    table = runs._results.table | {"broken_episodes": np.repeat([11, 0], 10)}
    runs = dataclasses.replace(runs, _results=Results(table))
    assert runs.best.tau == 0.2
    assert runs.curves["return"].isna().tolist() == [True] * 10 + [False] * 10
    assert "broken episodes: 11" in report.as_html(runs, "a")


def shaky_and_steady(shaky, steady, failed, seeds, spread):
    """Two configurations' returns, on the same luck. NaN is a member that diverged."""
    luck = spread * np.random.default_rng(0).normal(size=seeds)
    return np.r_[np.full(failed, np.nan), shaky + luck[failed:], steady + luck]


@pytest.mark.parametrize(
    ("case", "shaky_wins"),
    [
        ((-140, -141, 2, 8, 0), False),
        ((-140, -141, 2, 8, 5), False),
        ((1010, 1000, 1, 5, 20), False),
        ((0.2, 0, 1, 12, 1), False),
        ((-50, -141, 2, 8, 5), True),
        ((-140, -1200, 1, 8, 20), True),
        ((1100, 1000, 1, 100, 100), True),
    ],
    ids=str,
)
def test_failures_cost_rank_unless_the_lead_is_real_and_the_headline_gives_them(case, shaky_wins):
    *_, failed, seeds, _ = case
    runs = invented({"tau": [0.1, 0.2]}, seeds, shaky_and_steady(*case))
    assert runs.summary.index.tolist() == ([0, 1] if shaky_wins else [1, 0])
    who = "members of this configuration" if shaky_wins else "other members"
    assert f"{failed} of {seeds} {who} failed: {failed} diverged." in verdict(runs)


def test_the_headline_says_why_a_higher_score_lost():
    runs = invented({"tau": [0.1, 0.2]}, 8, shaky_and_steady(-140, -141, 2, 8, 0))
    assert "tau=0.1 scores -140, but ranks lower because 25% of its members failed." in verdict(
        runs
    )


@pytest.mark.parametrize("seeds", [1, 3, 4, 8, 30])
def test_one_more_failure_never_raises_a_rank(seeds):
    rng = np.random.default_rng(seeds)
    for _ in range(200):
        scores = rng.normal(rng.normal(0, 3, (6, 1, 1)), 2, (6, 1, seeds))
        scores[rng.random(scores.shape) < 0.1] = -np.inf
        before, own = stats.ranking(scores).tolist(), rng.integers(6)
        scores[own, 0, np.where(np.isfinite(scores[own, 0]), scores[own, 0], 99).argmin()] = -np.inf
        assert stats.ranking(scores).tolist().index(own) >= before.index(own)


def test_optimisers_and_population_based_training_go_by_the_same_rank():
    returns = shaky_and_steady(-140, -141, 2, 8, 0)
    runs, trials = invented({}, 8, returns[:8]), [{"tau": 0.1}, {"tau": 0.2}]
    search = Search.of({"method": "pbt", "trials": 2}, {"tau": Range("uniform", (0.0, 1.0))})
    plan = dataclasses.replace(runs.plan, search=search).with_trials(trials)
    runs = with_results(runs, plan, last_rows(range(16), returns))
    shaky, steady = trial_scores(runs, 2)
    assert shaky < steady == -141
    (copy,) = pbt.exploit(plan, 1, runs.scores.ravel(), trials)
    assert (copy.source, copy.target) == (1, 0)


def test_halving_goes_by_it_too_but_keeps_those_that_have_gone_on():
    returns = shaky_and_steady(-140, -141, 2, 8, 0)
    runs = invented({"tau": [0.1, 0.2]}, 8, returns)
    plan, first = dataclasses.replace(runs.plan, rungs=((1, 1),)), last_rows(range(16), returns)
    assert with_results(runs, plan, first).rung[1].tolist() == [False, True]
    finished = with_results(runs, plan, first, last_rows(range(8), returns[:8], step=2))
    assert (finished.rung[1].tolist(), finished.remaining) == ([True, False], 0)


def last_rows(members, returns, step=1):
    columns = {
        "step": np.full(len(returns), step),
        "return": returns,
        "diverged": np.isnan(returns),
    }
    return rows_of(members, {name: x[:, None] for name, x in columns.items()}, [1, 2])


def with_results(runs, plan, *tables):
    manifest = dataclasses.replace(runs.manifest, plan=plan)
    return dj.Runs(manifest, Results(joined(tables)), None)
