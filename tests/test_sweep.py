import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import stats
from toys import TINY, Constant, Slider, assert_close, assert_same_bits

import ddpg_jax as dj
from ddpg_jax import agent, envs, keys
from ddpg_jax.placement import Placement
from ddpg_jax.population import Member, Population
from ddpg_jax.schedule import Schedule

ENV = Slider()
TEN_UPDATES = TINY.replace(steps=80)


def sweep(*args, **kwargs):
    return dj.sweep(*args, **kwargs, quiet=True)


def population(config, seeds, placement=None):
    env = envs.resolve(ENV)
    members = [Member(agent.prepare(env, config), keys.root(seed)) for seed in seeds]
    return Population(env, Schedule.of(config), members, placement)


def test_each_member_is_the_run_that_train_gives():
    space = {"hidden": [[16, 16], [8]], "env_params.force": np.array([0.5, 2])}
    runs = sweep(ENV, TEN_UPDATES, space, seeds=[5, 2**32 - 1, 0])
    assert list(runs.members) == ["member", "seed", *space, "final_return", "diverged"]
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


def test_a_member_does_not_depend_on_its_neighbours_or_on_where_chunks_fall():
    config = TINY.replace(steps=4000)
    crowd, alone = sweep(ENV, config, seeds=7), sweep(ENV, config.replace(evals=9), seeds=[4])
    assert_same_bits(crowd.policy(4), alone.policy(0))


def test_traced_numbers_share_one_compile(count_compiles):
    config = TINY.replace(batch_size=17)
    with count_compiles() as first:
        sweep(ENV, config, {"tau": [0.1, 0.2], "gamma": [0.5, 1], "warmup_steps": [0, 8]}, seeds=2)
    assert first.count("jit(advance)") == 1
    with count_compiles() as later:
        sweep(Slider(), config, {"actor_lr": np.linspace(1e-4, 1e-3, 23)})
    assert later == []


def test_a_diverged_member_is_flagged_never_wins_and_harms_no_other():
    runs = sweep(Constant(), TINY, {"critic_lr": [1e30, 1e6, 1e-3]}, seeds=3)
    assert runs.members.diverged.tolist() == [True] * 6 + [False] * 3
    assert (runs.members.final_return == 10).all()  # So only the flag can decide.
    assert runs.best.critic_lr == 1e-3
    assert runs.summary.failure_rate.tolist() == [0, 1, 1]
    assert_same_bits(runs.policy(6), sweep(Constant(), runs.best).policy(0))
    with pytest.raises(RuntimeError, match="Every member diverged"):
        _ = sweep(Constant(), TINY.replace(critic_lr=1e30)).best


def test_the_summary_ranks_by_interquartile_mean_and_agrees_with_scipy():
    runs = sweep(ENV, TINY, {"actor_lr": [0, 1e-2, 1e-4]}, seeds=21)
    assert runs.summary.iqm.is_monotonic_decreasing
    assert runs.best == TINY.replace(actor_lr=runs.summary.actor_lr.iloc[0])
    for row in runs.summary.itertuples():
        scores = runs.members.query(f"actor_lr == {row.actor_lr}").final_return.to_numpy()
        assert row.iqm == pytest.approx(stats.trim_mean(scores, 0.25))
        low, high = stats.bootstrap(
            [scores], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=1
        ).confidence_interval
        assert (row.iqm_low, row.iqm_high) == pytest.approx((low, high), abs=0.1 * (high - low))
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
    assert "jit(advance)" not in compiles


def test_progress_goes_to_standard_error_unless_quiet(capsys):
    sweep(ENV, TINY)
    assert capsys.readouterr() == ("", "")
    dj.sweep(ENV, TINY)
    out, err = capsys.readouterr()
    assert (out, "Training 1 member on" in err) == ("", True)


def test_an_interrupt_stops_every_worker():
    def interrupt(_):
        raise KeyboardInterrupt

    threads = threading.active_count()
    endless = population(TINY.replace(steps=10**9, buffer_size=400), range(50))
    with pytest.raises(KeyboardInterrupt):
        next(endless.train(interrupt))
    assert threading.active_count() == threads


def test_the_accelerator_layout_trains_the_same_members():
    tiled = population(TEN_UPDATES, range(7), Placement(tuple(jax.devices()[:1]), 3, 1))
    assert_close(*(list(p.train(print)) for p in (tiled, population(TEN_UPDATES, range(7)))))


@pytest.mark.parametrize("tile", [1, 3])
def test_replay_is_updated_in_place(tile):
    config = TINY.replace(steps=10**6)
    advance = population(config, [0], Placement(tuple(jax.devices()[:1]), tile, 1)).programs.advance
    memory = advance.memory_analysis()
    assert memory.alias_size_in_bytes > tile * 28 * 10**6
    assert memory.temp_size_in_bytes < 10**6


@pytest.mark.parametrize(
    ("members", "cards", "expected"), [(1009, 4, (4, 253)), (2, 4, (2, 1)), (1300, 1, (1, 434))]
)
def test_accelerators_get_even_waves_that_fit(members, cards, expected):
    memory = {"bytes_limit": 11 * 10**9, "bytes_in_use": 10**9}
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: memory)
    placement = Placement.choose(TINY, members, 10**7, [card] * cards)
    assert (len(placement.devices), placement.tile) == expected


@pytest.mark.parametrize("cores", [1, 2, 7, 64])
@pytest.mark.parametrize("config", [TINY, dj.Config()])
def test_any_member_count_keeps_every_core_busy_to_the_end(cores, config, monkeypatch):
    monkeypatch.setattr("ddpg_jax.placement.cores", lambda: cores)
    for members in [*range(1, 300), 10_007]:
        placement = Placement.choose(config, members, 1, jax.devices("cpu")[:1])
        waves = -(-members // placement.tile)
        last_round = waves % placement.workers or placement.workers
        assert last_round >= min(cores, members)
        assert placement.workers <= 2 * cores + 3


def test_the_users_own_devices_are_all_used_with_no_communication():
    script = """
import jax
from test_sweep import *
spread = population(TEN_UPDATES, range(7))
assert len(spread.placement.devices) == jax.device_count() == 3
assert not any(op in spread.programs.advance.as_text() for op in ("all-", "collective"))
with jax.default_device(jax.devices()[2]):
    single = population(TEN_UPDATES, range(7))
assert single.placement.devices == (jax.devices()[2],)
assert_close(list(spread.train(print)), list(single.train(print)))
"""
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=settings, check=True
    )
