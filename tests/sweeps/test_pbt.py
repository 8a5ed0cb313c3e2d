"""Population-based training."""

import jax
import numpy as np
import pytest
from host_toys import Lab, Walk
from sweeps.test_search import assert_same_search, stop_after
from toys import TINY, Slider, assert_close, assert_same_bits, assert_same_runs, sweep

import ddpg_jax as dj
from ddpg_jax.population.placement import Placement
from ddpg_jax.runs.storage.checkpoints import Checkpoint

CONFIG = TINY.replace(evals=10)
SPACE = {"actor_lr": {"log_uniform": [1e-6, 1e-2]}, "gamma": {"choice": [0.5, 0.9]}}
PBT = {"method": "pbt", "trials": 8, "finalists": 2, "final_seeds": 2, "confirm_seeds": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return sweep(Slider(), CONFIG, SPACE, out=tmp_path_factory.mktemp("pbt"), search=PBT)


def assert_replays(runs, env, compare=assert_same_bits):
    """On its own seed, the winner's schedule alone must lead to its very state."""
    again = dj.replay(runs, [0], env=env, quiet=True)
    returns = runs.curves.query("step > 0")["return"].to_numpy()
    owners = runs.lineage.configuration.to_numpy()
    assert len(set(owners)) > 1
    compare(
        again.curves["return"].to_numpy()[1:],
        returns.reshape(-1, len(owners))[owners, range(len(owners))],
    )
    compare(again.policy(0), runs.policy(runs.best_member))


def test_the_worst_copy_the_best_and_perturb(runs):
    returns = runs.curves.pivot(index="member", columns="step", values="return").to_numpy()
    assert [copy.generation for copy in runs.plan.copies] == sorted(2 * list(range(2, 10)))
    for generation, source, target, values in runs.plan.copies:
        order = np.argsort(-returns[:, generation], kind="stable").tolist()
        assert order.index(source) < 2 < 6 <= order.index(target)
        before = runs.plan.point(source, generation - 1)["actor_lr"]
        nudged = np.clip(before * 10 ** np.array([-0.4, 0.4]), 1e-6, 1e-2)
        assert np.isclose(values["actor_lr"], nudged, rtol=1e-3, atol=0).any()
    final = {copy.target: copy.values["actor_lr"] for copy in runs.plan.copies}
    assert runs.members.actor_lr[list(final)].tolist() == list(final.values())


def test_the_stored_lineage_replays_exactly_and_is_what_fresh_seeds_get(runs):
    loaded = dj.load(runs.folder)
    assert_replays(loaded, Slider())
    seeds = loaded.stages["winner"].members.seed.tolist()
    assert dj.replay(loaded, seeds, env=Slider(), quiet=True).summary.iqm[0] == runs.confirmed.iqm
    page = (runs.folder / "report.html").read_text()
    assert (
        page[page.index("The winner's lineage") : page.index("Learning curves")].count("<svg") == 3
    )


def test_it_resumes_exactly_and_compiles_nothing_more(runs, tmp_path, count_compiles):
    with count_compiles() as compiles:
        for rows in (3, 20, 30):
            stopped = sweep(
                Slider(), CONFIG, SPACE, out=tmp_path, search=PBT, callback=stop_after(rows)
            )
            assert stopped.remaining == 8 + 2 * 2 + 2
        # As if it was killed while saving: one member lacks its newest checkpoint.
        (max((tmp_path / "checkpoints").iterdir()) / "checkpoint.json").unlink()
        resumed = sweep(Slider(), CONFIG, SPACE, out=tmp_path, search=PBT)
    assert not {"jit(run)", "jit(read_row)", "jit(<lambda>)"} & set(compiles)
    assert_same_search(resumed, runs)
    assert resumed.cost.updates < 1.5 * runs.cost.updates


@pytest.mark.slow
def test_saves_that_are_cut_short_never_cost_the_last_whole_one(runs, tmp_path, monkeypatch):
    def run(until, seen):
        def callback(row):
            seen.append(row["step"])
            return row["step"] == until

        return sweep(Slider(), CONFIG, SPACE, out=tmp_path, search=PBT, callback=callback)

    def full_for_the_last(checkpoint, state, write=Checkpoint.write):
        if 7 in checkpoint.members:
            raise dj.StorageError("full")
        write(checkpoint, state)

    run(240, [])
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write", full_for_the_last)
        for _ in range(2):
            with pytest.raises(dj.StorageError):
                run(280, [])
    assert_same_search(run(None, steps := []), runs)
    assert steps[0] == 280


@pytest.mark.slow
@pytest.mark.without_nan_check
def test_a_member_that_diverged_recovers_by_copying():
    space = {"critic_lr": {"choice": [1e-3, 2e-3, 3e-3, 1e30]}}
    runs = sweep(Slider(), CONFIG, space, search=PBT | {"trials": 4, "finalists": 0})
    (ruined,) = (i for i, trial in enumerate(runs.plan.space["trial"]) if trial["critic_lr"] > 1)
    assert runs.plan.copies[0].target == ruined
    assert np.isfinite(runs.curves[runs.curves.member == ruined].critic_loss.iloc[3:]).any()
    assert not runs.members.diverged.all()


@pytest.mark.slow
def test_copies_stay_within_a_cell_of_the_grid_and_a_seed():
    runs = sweep(
        Slider(), CONFIG, SPACE | {"tau": [0.1, 0.2]}, 2, search=PBT | {"trials": 4, "finalists": 0}
    )
    assert {(copy.source - copy.target) % 2 for copy in runs.plan.copies} == {0}
    again = dj.replay(runs, [0, 1], env=Slider(), quiet=True)
    for seed in (0, 1):
        assert_same_bits(again.policy(seed), runs.policy(2 * runs.winner + seed))


def test_a_population_that_exceeds_memory_is_refused():
    with pytest.raises(dj.InputError, match="keeps all members in memory"):
        sweep(Slider(), CONFIG, SPACE, search=PBT, memory_gb=2e-4)


@pytest.mark.slow
def test_host_environments_are_copied_too():
    assert_replays(sweep(Walk, CONFIG, SPACE, search=PBT | {"finalists": 0}), Walk)


@pytest.mark.parametrize("at", [500, 560, 1100])
@pytest.mark.slow
def test_a_simulators_error_loses_the_population_nothing(at, tmp_path):
    search = PBT | {"trials": 4, "finalists": 0}
    whole = sweep(Lab(), CONFIG, SPACE, search=search)
    with pytest.raises(dj.SimulatorError, match="the solver blew up"):
        sweep(lab := Lab(raise_at_step=at), CONFIG, SPACE, out=tmp_path, search=search)
    assert lab.alive == 0
    resumed = sweep(Lab(), CONFIG, SPACE, out=tmp_path, search=search)
    assert_same_runs(resumed, whole)
    assert resumed.cost.updates <= whole.cost.updates


@pytest.mark.slow
def test_members_are_copied_within_and_between_tiles(monkeypatch):
    monkeypatch.setattr(Placement, "choose", lambda *_: Placement((jax.devices()[0],), 3, False))
    assert_replays(
        sweep(Slider(), CONFIG, SPACE, search=PBT | {"finalists": 0}), Slider(), assert_close
    )
