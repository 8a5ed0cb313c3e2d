import numpy as np
import pytest
from scipy import stats
from toys import TINY, Constant, Slider, assert_close, assert_same_bits, sweep

import ddpg_jax as dj

ENV = Slider()
TEN_UPDATES = TINY.replace(steps=80)


@pytest.mark.slow
def test_each_member_is_the_run_that_train_gives():
    space = {"hidden": [[16, 16], [8]], "env_params.force": np.array([0.5, 2])}
    runs = sweep(ENV, TEN_UPDATES, space, seeds=[5, 2**32 - 1, 0])
    outcome = ["final_return", "diverged", "broken_episodes", "failed"]
    assert list(runs.members) == ["member", "seed", *space, *outcome]
    assert len(runs.members) == 12
    for row in runs.members.to_dict("records"):
        changes = {"hidden": row["hidden"], "env_params": {"force": row["env_params.force"]}}
        alone = dj.train(ENV, TEN_UPDATES.replace(**changes), row["seed"])
        curve = runs.curves.query(f"member == {row['member']}")
        assert curve.step.tolist() == alone.steps.tolist()
        assert row["final_return"] == curve["return"].iloc[-1]
        assert_close(curve["return"].to_numpy(), alone.returns)
        assert_close({name: curve[name].to_numpy() for name in alone.metrics}, alone.metrics)
        assert_close(runs.policy(row["member"]), alone.policy)


@pytest.mark.slow
def test_a_member_does_not_depend_on_its_neighbours_or_on_where_chunks_fall():
    config = TINY.replace(steps=4000)
    crowd, alone = sweep(ENV, config, seeds=7), sweep(ENV, config.replace(evals=9), seeds=[4])
    assert_same_bits(crowd.policy(4), alone.policy(0))


@pytest.mark.slow
def test_traced_numbers_share_one_compile(count_compiles):
    config = TINY.replace(batch_size=17)
    with count_compiles() as first:
        sweep(ENV, config, {"tau": [0.1, 0.2], "gamma": [0.5, 1], "warmup_steps": [0, 8]}, seeds=2)
    assert first.count("jit(run)") == 1
    with count_compiles() as later:
        sweep(Slider(), config, {"actor_lr": np.linspace(1e-4, 1e-3, 23)})
    assert later == []


@pytest.mark.without_nan_check
def test_a_diverged_member_is_flagged_never_wins_and_harms_no_other():
    runs = sweep(Constant(), TINY, {"critic_lr": [1e30, 1e6, 1e-3]}, seeds=3)
    assert runs.members.diverged.tolist() == [True] * 6 + [False] * 3
    assert (runs.members.final_return == 10).all()  # So only the flag can decide.
    assert runs.best.critic_lr == 1e-3
    assert runs.summary.failure_rate.tolist() == [0, 1, 1]
    assert_same_bits(runs.policy(6), sweep(Constant(), runs.best).policy(0))
    with pytest.raises(RuntimeError, match="Every member diverged"):
        _ = sweep(Constant(), TINY.replace(critic_lr=1e30)).best


def test_the_summary_ranks_by_interquartile_mean():
    runs = sweep(ENV, TINY, {"actor_lr": [0, 1e-2, 1e-4]}, seeds=21)
    assert runs.summary.iqm.is_monotonic_decreasing
    assert runs.best == TINY.replace(actor_lr=runs.summary.actor_lr.iloc[0])
    for row in runs.summary.itertuples():
        scores = runs.members.query(f"actor_lr == {row.actor_lr}").final_return.to_numpy()
        assert row.iqm == pytest.approx(stats.trim_mean(scores, 0.25))
        assert scores.min() < row.iqm_low < row.iqm < row.iqm_high < scores.max()
    assert sweep(ENV, TINY, seeds=2).summary.iqm_low.isna().all()
    assert runs.cost.updates == 63 * 90


@pytest.mark.parametrize(
    ("space", "seeds", "message"),
    [
        ({"gamma": [0.9, 1.5]}, 1, r"gamma must be a number in \[0, 1\]"),
        ({"gamma": [0.9, None]}, 1, "gamma must be one number"),
        ({"batch_size": [19, 0]}, 1, "batch_size must be"),
        ({"warmup_steps": [0, 400]}, 1, "warmup_steps must be"),
        ({"actor_rl": [1e-3]}, 1, "Did you mean 'actor_lr'"),
        ({"env_params.forse": [1]}, 1, "Did you mean 'force'"),
        ({"env_params.force": [1, np.inf]}, 1, "unbounded"),
        ({"gamma": [True]}, 1, "gamma must be one number"),
        ({"preset": ["plane"]}, 1, "Did you mean 'plain'"),
        ({"env": ["Pendulum-v1", "Pendulum-v1"]}, 1, "twice"),
        ({"env": [ENV, Slider()]}, 1, "Name them"),
        ({"env": [ENV, Constant()], "env_params.force": [1]}, 1, "With Constant.*Unknown"),
        ({"buffer_size": [400, 10**9], "steps": [10**9], "hidden": [[2**20] * 2]}, 1, "One member"),
        ({"lr_decay_to": [0, 1]}, 1, "would repeat one run: it needs lr_decay_steps"),
        ({"noise": ["pink"], "noise_correlation": [0, 1]}, 1, "it needs Gaussian noise"),
        ({"tau": 0.1}, 1, "must be a list"),
        ({"tau": []}, 1, "at least one value"),
        ({"tau": [0.1, 0.1]}, 1, "twice"),
        ({"hidden": [64, 64]}, 1, "hidden"),
        (["tau"], 1, "space must be a dict"),
        ({}, 0, "seeds must be"),
        ({}, range(10**9), "at most 1,000,000 members"),
        ({}, [1, 1], "twice"),
        ({}, [-1], "A seed must be"),
        ({"steps": range(10**9), "n_step": range(10**9)}, 1, "at most 1,000,000 members"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_compile(space, seeds, message, count_compiles):
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        sweep(ENV, TINY.replace(batch_size=19), space, seeds)
    assert "jit(run)" not in compiles


@pytest.mark.slow
def test_presets_and_environments_are_axes_and_the_users_changes_reach_every_preset():
    space = {"preset": ["default", "plain"], "env": {"slide": ENV, "flat": Constant()}}
    runs = sweep(None, TEN_UPDATES, space, seeds=2)
    assert runs.members.env.tolist() == ["slide", "slide", "flat", "flat"] * 2
    assert runs.members.preset.tolist() == ["default"] * 4 + ["plain"] * 4
    changes = {"steps": 80, "num_envs": 4, "warmup_steps": 40, "batch_size": 16}
    plain = dj.Config.preset("plain", **changes, hidden=(16, 16), evals=2, eval_episodes=4)
    assert [runs.config(0), runs.config(1)] == [TEN_UPDATES, plain]
    assert_close(runs.policy(5), dj.train(ENV, plain, 1).policy)
    assert runs.by_env.query("env == 'flat'").iqm.tolist() == [10, 10]


@pytest.mark.parametrize(
    ("config", "num_envs"),
    [(dj.Config.preset("plain", steps=9), [8, 1]), ({"steps": 9, "num_envs": 8}, [8, 8])],
)
def test_a_preset_axis_replaces_the_base_preset_but_not_what_a_dict_names(config, num_envs):
    runs = sweep(ENV, config, {"preset": ["default", "plain"]}, dry_run=True)
    assert [runs.config(i).num_envs for i in range(2)] == num_envs
    assert [runs.config(i).steps for i in range(2)] == [9, 9]


@pytest.mark.slow
def test_scores_are_normalised_so_that_no_environments_units_decide():
    def ranked(scale):
        loud = Slider()
        loud.default_params = Slider.default_params | {"reward_scale": scale}
        return sweep({"a": ENV, "b": loud}, TINY, {"actor_lr": [0, 1e-2, 1e-3]}, seeds=5)

    runs = ranked(1024.0)
    members = runs.members
    ends = members.groupby("env").final_return.quantile([0.05, 0.95]).unstack()
    low, high = (members.env.map(ends[share]) for share in (0.05, 0.95))
    scaled = ((members.final_return - low) / (high - low)).groupby(members.actor_lr)
    expected = scaled.agg(lambda scores: stats.trim_mean(scores, 0.25))
    assert_close(runs.summary.iqm.to_numpy(), expected[runs.summary.actor_lr].to_numpy(), 1e-9)
    assert runs.summary.index.tolist() == ranked(1.0).summary.index.tolist()
    fixed = runs.summarize({"a": (-20, 0), "b": (-20 * 1024, 0)})
    shares = 1 + members.final_return / members.env.map({"a": 20, "b": 20 * 1024})
    expected = shares.groupby(members.actor_lr).agg(lambda scores: stats.trim_mean(scores, 0.25))
    assert_close(fixed.iqm.to_numpy(), expected[fixed.actor_lr].to_numpy(), 1e-9)
    with pytest.raises(dj.InputError, match="must rise"):
        runs.summarize({"a": (0, 0)})


def test_a_dry_run_counts_members_compiles_and_bytes_and_touches_nothing(
    tmp_path, capsys, count_compiles
):
    space = {"tau": [0.1, 0.2], "hidden": [[7], [9]], "warmup_steps": [0, 8]}
    config = TINY.replace(steps=10**6)
    with count_compiles() as compiles:
        runs = sweep(ENV, config, space, 3, tmp_path / "a", dry_run=True, memory_gb=0.05)
    text = capsys.readouterr().out
    assert "24 members: 8 configurations x 3 seeds" in text
    assert "2 compiles" in text
    assert "Memory: 28.0 MB at once, of 50.0 MB free" in text  # A million rows of seven floats.
    assert (runs.remaining, len(runs.members), len(runs.summary)) == (24, 0, 0)
    assert "jit(run)" not in compiles
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_critics_prediction_is_set_against_the_discounted_return():
    config = TINY.replace(steps=8000, gamma=0.9, evals=1)
    for env in (Constant(), Constant(terminates=True)):
        last = sweep(env, config).curves.iloc[-1]
        assert last.discounted_return == pytest.approx((1 - 0.9**10) / (1 - 0.9))
        assert last.predicted_return == pytest.approx(last.discounted_return, rel=0.05)


def test_evaluate_plays_fresh_episodes_with_the_stored_policy():
    runs = sweep(ENV, TINY, {"actor_lr": [0, 1e-2]}, seeds=2)
    table = runs.evaluate(episodes=4000, env=ENV)
    assert table.member.tolist() == [2, 3]
    x, returns = np.linspace(-1, 1, 4001), 0
    for _ in range(20):
        x = x + 0.2 * np.asarray(runs.policy(2)(np.stack([x, 0 * x], 1)))[:, 0]
        returns -= abs(x)
    assert table["return"][0] == pytest.approx(returns.mean(), abs=4 * table.standard_error[0])
    assert table.standard_error[0] == pytest.approx(returns.std() / 4000**0.5, rel=0.1)
    with pytest.raises(dj.InputError, match="Pass it as `env`"):
        runs.evaluate()
    with pytest.raises(dj.InputError, match="policy was trained with"):
        runs.evaluate(env=Constant())
