import collections
import dataclasses
import errno
import itertools
import json
import os
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from toys import (
    TESTS,
    TINY,
    Bandit,
    Slider,
    assert_same_bits,
    assert_same_runs,
    contents,
    slow,
    sweep,
)

import ddpg_jax as dj
from ddpg_jax.buffers.replay import Cursor
from ddpg_jax.population import snapshot
from ddpg_jax.results import report
from ddpg_jax.runs.storage import folder as run_folder
from ddpg_jax.runs.storage.checkpoints import Checkpoint

ENV, SPACE = Slider(), {"tau": [0.01, 0.1]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return sweep(ENV, TINY, SPACE, 2, tmp_path_factory.mktemp("runs") / "a").folder


@pytest.fixture
def folder(original, tmp_path):
    """A finished sweep that has been moved."""
    return shutil.copytree(original, tmp_path / "moved #1 100%?")


def test_a_moved_folder_gives_what_a_sweep_in_memory_gives(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    loaded, live = dj.load(folder.name), sweep(ENV, TINY, SPACE, 2)
    monkeypatch.chdir("/")
    assert_same_runs(pickle.loads(pickle.dumps(loaded)), live)
    assert loaded.summary.equals(live.summary)
    assert (loaded.best, loaded.cost.updates) == (live.best, 4 * 90)
    obs = np.random.default_rng(0).normal(size=(5, 2))
    assert_same_bits(loaded.policy(3)(obs), live.policy(3)(obs))
    assert not list(folder.glob("checkpoints/*"))


def test_other_tools_can_read_the_files_as_the_docs_describe(folder):
    about = json.loads((folder / "run.json").read_text())
    assert (about["format_version"], about["plan"]["space"]) == (6, SPACE)
    assert about["machines"][0]["versions"]["jax"] == jax.__version__
    number = pd.read_parquet(folder / "results.parquet").query("member == 3").policy_file.iloc[-1]
    path = folder / f"policies/{number:06}.safetensors"
    row = json.loads(path.with_suffix(".json").read_text())["members"].index(3)
    own = {name: x[row] for name, x in safetensors.numpy.load_file(path).items()}
    mean, variance = (own[f"units/observations/{name}"] for name in ("mean", "variance"))
    x = np.clip(([0.4, 0] - mean) / (np.sqrt(variance) + 1e-6 * abs(mean) + 1e-18), -10, 10)
    for layer in "123":
        x = x @ own[f"weights/params/W{layer}"] + own[f"weights/params/b{layer}"]
        x = np.tanh(x) if layer == "3" else np.maximum(x, 0)
    low, high = own["units/bounds/low"], own["units/bounds/high"]
    expected = low + (x + 1) / 2 * (high - low)
    np.testing.assert_allclose(dj.load(folder).policy(3)([0.4, 0]), expected, atol=1e-5)


def test_a_finished_sweep_again_trains_and_changes_nothing(folder, count_compiles):
    report.write(dj.load(folder), folder)  # Its title follows the folder's name.
    before = contents(folder)
    jax.clear_caches()
    with count_compiles() as compiles:
        runs = sweep(
            Slider(), TINY.replace(tau=0.7), {"tau": np.float32([0.1, 0.01])}, [1, 0], folder
        )
    assert "jit(run)" not in compiles
    assert (len(runs.members), contents(folder)) == (4, before)


def test_more_seeds_and_values_run_only_new_members_and_keep_old_numbers(folder):
    before, space = dj.load(folder), {"tau": [0.05, 0.01, 0.1]}
    grown, fresh = sweep(ENV, TINY, space, 3, folder), sweep(ENV, TINY, space, 3)
    assert grown.cost.updates == 9 * 90
    assert grown.members[:4].equals(before.members)
    both = grown.members.merge(fresh.members, on=["seed", "tau", "final_return"])
    assert len(both) == 9
    for row in both.itertuples():
        assert_same_bits(dj.load(folder).policy(row.member_x), fresh.policy(row.member_y))
    assert grown.best == fresh.best


def stop_after(evaluations):
    calls = itertools.count(1)
    return {"callback": lambda row: row["step"] > 0 and next(calls) >= evaluations}


@pytest.mark.parametrize("is_added", [True, False])
def test_mistyped_seeds_can_be_taken_back_and_nothing_of_them_is_lost(is_added, folder, capsys):
    folder = folder if is_added else folder.parent / "new"
    typo = sweep(ENV, TINY, SPACE, 30, folder, **stop_after(20))
    before, policy = contents(folder), typo.policy(3)
    with pytest.raises(dj.InputError, match=r"gamma was 0\.99"):
        sweep(ENV, TINY.replace(gamma=0.9), SPACE, 5, folder)
    sweep(ENV, TINY, SPACE, 5, folder, dry_run=True)
    assert contents(folder) == before

    runs, whole = sweep(ENV, TINY, SPACE, 5, folder), sweep(ENV, TINY, SPACE, 5)
    assert (runs.remaining, runs.plan.seeds) == (0, whole.plan.seeds)
    assert runs.summary.equals(whole.summary)
    assert "--seeds 30" not in (folder / "report.html").read_text()
    assert str(folder / "withdrawn-1") in capsys.readouterr().err
    aside = dj.load(folder / "withdrawn-1")
    assert (aside.remaining, len(aside.members)) == (typo.remaining, len(typo.members))
    assert_same_bits(aside.policy(3), policy)
    with pytest.raises(dj.InputError, match="seeds had 3, 4"):  # Those have finished.
        sweep(ENV, TINY, SPACE, 3, folder)


@pytest.mark.parametrize("steps", [(400, 800), (400, 400), (None, 800)])
@pytest.mark.slow
def test_mistyped_steps_can_be_taken_back_and_then_given_again(steps, tmp_path, monkeypatch):
    def run(steps, out, **options):
        return sweep(ENV, TINY.replace(steps=steps), seeds=2, out=out, keep_state=True, **options)

    monkeypatch.setattr("ddpg_jax.population.device_wave.ChunkPlanner.learn", lambda *_: None)
    (first, meant), folder, clean = steps, tmp_path / "a", tmp_path / "b"
    for out in [folder, clean] if first else []:
        run(first, out)
    assert run(4000, folder, **stop_after(1)).remaining
    if first:
        with pytest.raises(dj.InputError, match="steps was 4000 and is now 200"):
            run(200, folder)  # The first leg has finished.
    assert_same_runs(run(meant, folder), run(meant, clean))
    assert_same_bits(*(dj.load(out).state(1, ENV) for out in (folder, clean)))
    assert any((folder / "withdrawn-1" / "checkpoints").iterdir())
    assert run(4000, folder / "withdrawn-1").remaining == 0


def test_a_mistyped_value_on_an_axis_of_steps_can_be_replaced(tmp_path):
    def run(*steps, **options):
        return sweep(ENV, TINY.replace(buffer_size=400), {"steps": steps}, out=tmp_path, **options)

    run(400, 8_000_000, callback=lambda row: row["step"] == 400)
    assert sorted(run(400, 800).members.steps) == [400, 800]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_live_lock_holds_and_that_of_a_dead_node_is_taken_over(
    code, tmp_path, monkeypatch
):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(run_folder, "_LEASE_SECONDS", 0.9)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        with run_folder.locked(tmp_path), ThreadPoolExecutor(1) as other:
            left_behind = (tmp_path / ".lease").read_bytes()
            with pytest.raises(dj.InputError, match="in use"):
                other.submit(run_folder.locked(tmp_path).__enter__).result()
    (tmp_path / ".lease").write_bytes(left_behind)
    with run_folder.locked(tmp_path):
        assert (tmp_path / ".lease").read_bytes() != left_behind
    assert not run_folder.is_used(tmp_path)


def test_checkpoints_are_joined_a_block_at_a_time():
    rows, read = np.arange(5 * 12 * 2).reshape(5, 12, 2), []

    def saved(members, ends):
        blocks = (read.append(x) or {"rows": x} for x in np.split(rows[members], ends, 1))
        return snapshot.Snapshot(1, 12, Cursor(), {}, {"w": np.array(members)}, blocks)

    joined = snapshot.joined([saved([0, 1], [5, 10]), saved([2], [3, 6, 9]), saved([3, 4], [])])
    blocks = iter(joined.replay)
    first = next(blocks)
    assert len(read) == 3
    np.testing.assert_array_equal(np.concatenate([x["rows"] for x in (first, *blocks)], 1), rows)


def test_kept_members_stay_in_their_own_layout_when_the_sweep_grows(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ddpg_jax.population.placement.cores", lambda: 2)
    sweep(ENV, TINY, seeds=2, out=tmp_path, keep_state=True)
    sweep(ENV, TINY.replace(steps=800), seeds=66, out=tmp_path, dry_run=True)
    assert "2 compiles, 6 waves" in capsys.readouterr().out  # Two alone, and 64 in sixteens.


class Steeper(Slider):
    def step(self, key, x, action, params):
        return super().step(key, x, 2 * action, params)


Steeper.__name__ = "Slider"  # As if the user had edited it.
RETUNED = Slider()
RETUNED.default_params = Slider.default_params | {"force": 3.0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": TINY.replace(gamma=0.9)}, "gamma was 0.99 and is now 0.9"),
        ({"config": TINY.replace(hidden=(8,))}, r"hidden was \[16, 16\] and is now \[8\]"),
        ({"config": TINY.replace(steps=800)}, "steps was 400 and is now 800 .*kept its state"),
        ({"config": TINY.replace(steps=800), "keep_state": True}, "steps was 400"),
        ({"config": TINY.replace(env_params={"force": 2})}, "env_params.force was not set"),
        ({"space": {"tau": [0.1, 0.2]}}, "tau had 0.01, which this sweep lacks"),
        ({"space": SPACE | {"gamma": [0.99]}}, "gamma was not swept"),
        ({"space": {}}, "tau was swept"),
        ({"seeds": 1}, "seeds had 1"),
        ({"keep_state": True}, "began without keep_state"),
        ({"env": Bandit()}, "env had Slider"),
        ({"env": {"Slider": Bandit()}}, "was a Slider and is now a Bandit"),
        ({"env": RETUNED}, "default force was 1.0 and is now 3.0"),
        ({"env": Steeper()}, "code or attributes of environment Slider"),
    ],
)
def test_a_different_sweep_is_refused_by_name_and_changes_nothing(folder, changes, message):
    before = contents(folder)
    with pytest.raises(dj.InputError, match=message):
        sweep(**{"env": ENV, "config": TINY, "space": SPACE, "seeds": 2, "out": folder} | changes)
    assert contents(folder) == before


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for out, message in [
        (tmp_path, "holds notes.txt"),
        (notes, "is a file"),
        ("gs://a", "mounted"),
    ]:
        with pytest.raises(dj.InputError, match=message):
            sweep(ENV, TINY, out=out)
    with pytest.raises(dj.InputError, match="not a run folder"):
        dj.load(tmp_path)
    with pytest.raises(dj.InputError, match="gamma"):
        sweep(ENV, TINY, {"gamma": [None]}, out=tmp_path / "new")
    assert list(tmp_path.iterdir()) == [notes]


def test_another_tools_run_json_is_not_taken_for_ours(tmp_path):
    (tmp_path / "run.json").write_text('{"name": "theirs"}')
    with pytest.raises(dj.InputError, match=r"run\.json"):
        sweep(ENV, TINY, out=tmp_path)
    assert contents(tmp_path) == {tmp_path / "run.json": b'{"name": "theirs"}'}


@pytest.mark.parametrize("name", ["run.json", "results.parquet", "*/*1.json", "*/*1.safetensors"])
def test_a_file_that_is_cut_short_is_named(folder, name):
    (path,) = folder.glob(name)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(dj.InputError, match=re.escape(f"Cannot read {path}")):
        list(map(dj.load(folder).policy, range(4)))


def test_a_newer_format_is_refused(folder):
    path = folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(dj.InputError, match=r"format version 99.*Upgrade"):
        sweep(ENV, TINY, SPACE, 2, folder)


@pytest.mark.parametrize("buffer_size", [600, *slow(160, 10**6)])
@pytest.mark.slow
def test_kept_state_lets_steps_be_raised_to_the_same_end_as_one_run(buffer_size, tmp_path):
    short = TINY.replace(buffer_size=buffer_size)
    long = short.replace(steps=800)
    first = sweep(ENV, short, seeds=2, out=tmp_path, keep_state=True)
    runs, whole = (
        sweep(ENV, long, seeds=3, out=tmp_path),
        sweep(ENV, long.replace(evals=4), seeds=3),
    )
    assert_same_runs(runs, whole)
    assert (runs.best, runs.cost.updates) == (long, whole.cost.updates)
    stored = map(Checkpoint.at, tmp_path.glob("checkpoints/*"))
    assert sorted((m, x.steps) for x in stored for m in x.members) == [(m, 800) for m in range(3)]
    assert first.policy(1)([0.5, 0]) != runs.policy(1)([0.5, 0])
    with pytest.raises(dj.InputError, match="steps was 800 and is now 400"):
        sweep(ENV, short, seeds=3, out=tmp_path)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over(tmp_path, capsys):
    long = TINY.replace(steps=800)
    sweep(ENV, TINY, seeds=3, out=tmp_path, keep_state=True)
    first, second, _ = sorted(tmp_path.glob("checkpoints/*"))
    (first / "checkpoint.json").write_text("{")
    data = second / "replay-0.safetensors"
    content = bytearray(data.read_bytes())
    content[len(content) // 2] ^= 1
    data.write_bytes(content)
    runs = dj.sweep(ENV, long, seeds=3, out=tmp_path)
    assert_same_runs(runs, sweep(ENV, long.replace(evals=4), seeds=3))
    assert capsys.readouterr().err.count("Cannot read") == 2


Sight = collections.namedtuple("Sight", "position extras")


@dataclasses.dataclass
class Awkward(Bandit):
    """Its observation is the user's own class, and its state holds a key and an empty array."""

    def observation_spec(self, params):
        return Sight(super().observation_spec(params), {"a/b": dj.BoundedArraySpec((), np.uint8)})

    def reset(self, key, params):
        return Sight(jnp.zeros(2), {"a/b": 3}), {"key": key, "none": jnp.zeros(0), "on": True}

    def step(self, key, state, action, params):
        step = super().step(key, state, action, params)
        return step._replace(obs=Sight(step.obs, {"a/b": 4}))


@pytest.mark.slow
def test_a_saved_result_gives_back_its_policy_and_goes_on_exactly(tmp_path):
    env, key = Awkward(), jax.random.split(jax.random.key(0))[1]
    config, obs = TINY.replace(buffer_size=240, actor_lr=3e-4), Sight([0.5, 3], {"a/b": 4})
    result = dj.train(env, config, key)
    result.save(tmp_path / "a", keep_state=True)
    runs = dj.load(tmp_path / "a")
    assert runs.best == config
    assert runs.curves["return"].tolist() == result.returns.tolist()
    assert_same_bits(runs.policy(0)(obs), result.policy(obs))

    longer = config.replace(steps=600)
    live = dj.train(env, longer, key, state=result.state)
    stored = dj.train(env, longer, key, state=runs.state(0, env))
    assert_same_bits(
        (stored.state.agent.learner, stored.returns), (live.state.agent.learner, live.returns)
    )
    with pytest.raises(dj.InputError, match="already holds a run"):
        live.save(tmp_path / "a")
    live.save(tmp_path / "b")
    assert dj.load(tmp_path / "b").curves.step.tolist() == [500, 600]
    with pytest.raises(dj.InputError, match="no stored state"):
        dj.load(tmp_path / "b").state(0, env)
    with pytest.raises(dj.InputError, match="saved result"):
        sweep(env, longer, out=tmp_path / "b")


@pytest.mark.slow
def test_one_agent_of_a_vmap_saves_with_its_own_numbers(tmp_path):
    batch = jax.vmap(lambda tau: dj.train(ENV, TINY.replace(tau=tau), 7))(jnp.array([0.1, 0.3]))
    with pytest.raises(dj.InputError, match="batch of agents"):
        batch.save(tmp_path)
    jax.tree.map(lambda x: x[1], batch).save(tmp_path)
    assert dj.load(tmp_path).best == TINY.replace(tau=0.3)
    assert sweep(ENV, TINY.replace(tau=0.3), seeds=[7, 8], out=tmp_path).cost.updates == 90


@pytest.mark.parametrize("name", ["format-1", "format-3", "format-4"])
def test_a_stored_folder_opens_and_trains_on(name, tmp_path):
    folder = shutil.copytree(TESTS / "folders" / name, tmp_path / "a")
    expected, runs = json.loads((folder / "expected.json").read_text()), dj.load(folder)
    assert runs.members.final_return.tolist() == expected["final_return"]
    np.testing.assert_allclose(runs.policy(1)([0.6, 0.8, -1]), expected["action"], atol=1e-5)
    config = runs.config(1).replace(steps=240)
    result = dj.train("Pendulum-v1", config, 0, state=runs.state(1))
    np.testing.assert_allclose(result.policy([0.6, 0.8, -1]), expected["action_at_240"], atol=1e-3)
    assert len(sweep("Pendulum-v1", runs.config(0), SPACE, 2, folder, dry_run=True).plan) == 4


def test_a_folder_of_format_5_has_its_variants_best_policies_and_critics():
    folder, obs = TESTS / "folders" / "format-5", [0.6, 0.8, -1]
    expected, runs = json.loads((folder / "expected.json").read_text()), dj.load(folder)
    assert runs.members.variant.tolist() == list(expected["space"]["variant"])
    for member, right in enumerate(expected["members"]):
        actions = [runs.policy(member, which)(obs).item() for which in ("last", "best")]
        found = [*actions, runs.q(member)(obs, [1])]
        np.testing.assert_allclose(found, [right[x] for x in ("last", "best", "q")], atol=1e-4)


@pytest.mark.slow
def test_a_folder_of_format_5_trains_on(tmp_path):
    folder = shutil.copytree(TESTS / "folders" / "format-5", tmp_path / "a")
    expected = json.loads((folder / "expected.json").read_text())
    runs = sweep("Pendulum-v1", expected["base"] | {"steps": 240}, expected["space"], out=folder)
    for member, right in enumerate(expected["members"]):
        assert runs.policy(member)([0.6, 0.8, -1]) == pytest.approx(right["at_240"], abs=1e-3)


@pytest.mark.slow
def test_a_folder_from_before_best_policies_trains_on_and_never_gives_a_false_one(tmp_path):
    old = dj.load(folder := shutil.copytree(TESTS / "folders" / "format-4", tmp_path / "a"))
    with pytest.raises(dj.InputError, match="from before those were kept"):
        old.policy(0, "best")
    runs = sweep("Pendulum-v1", old.config(0).replace(steps=2000), SPACE, out=folder)
    for member, step in runs.members.best_step.items():
        if step > old.curves.step.max():
            runs.policy(member, "best")
        else:
            with pytest.raises(dj.InputError, match="from before those were kept"):
                runs.policy(member, "best")
    assert dj.train("Pendulum-v1", old.config(0), init=old).steps[-1] == old.config(0).steps


def test_a_folder_of_format_2_opens_with_its_search_and_discrete_policy():
    folder = TESTS / "folders" / "format-2"
    expected, runs = json.loads((folder / "expected.json").read_text()), dj.load(folder)
    assert (runs.remaining, runs.confirmed.iqm) == (0, expected["confirmed"])
    assert runs.lineage.to_dict("list") == expected["lineage"]
    for policy in runs.policy(runs.best_member), dj.load_policy(folder / "exported.safetensors"):
        assert policy(np.arange(21)[:, None]).tolist() == expected["actions"]
