"""What can be known of accelerators without one: lowering, precision, devices and profiles."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from host_toys import Walk
from toys import TINY, Slider, assert_close, assert_same_runs, slow, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.backends import keys, programs
from ddpg_jax.config.presets import PRESETS
from ddpg_jax.population import device_wave
from ddpg_jax.population.machines import Machines
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.wave import Member
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.sweeps.groups import grouped
from ddpg_jax.sweeps.work import Work

PARTS = {"acting", "sampling", "critic", "actor", "evaluation"}
PASSING_ON = {"while", "call", "manual_computation"}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.without_nan_check
@pytest.mark.slow
def test_a_sweeps_program_lowers_with_no_callback_and_replay_in_place(preset):
    env, config = envs.resolve(Slider()), dj.Config.preset(preset, steps=7776, precision="bfloat16")
    member, placement = Member(agent.prepare(env, config), keys.root(0)), placed(3)
    with programs.shaped_for("gpu"):
        traced = device_wave.traced_run(env, Schedule.of(config), member, placement)
    for platform in ("cuda", "tpu"):
        lowered, replay = traced.lower(lowering_platforms=(platform,)), "tensor<3x7776x7xf32>"
        assert not re.search("callback|infeed|outfeed", text := lowered.as_text())
        assert re.search(rf"{replay} {{[^%]*(tf.aliasing_output|jax.buffer_donor)", text)
        making = makers(lowered.compiler_ir().operation, replay) - PASSING_ON
        assert making in ({"scatter"}, {"dynamic_update_slice"})
        assert re.search(r"dot_general.*xbf16>", text)
        assert "optimization_barrier" not in text


def makers(operation, kind):
    """The names of the operations, at any depth, that have a result of this type."""
    inner = (op for region in operation.regions for block in region for op in block.operations)
    own = {operation.name.partition(".")[2] for x in operation.results if str(x.type) == kind}
    return own.union(*(makers(op.operation, kind) for op in inner))


def placed(tile):
    return Placement((jax.devices()[0],), tile, tuned=False)


@pytest.mark.slow
def test_an_accelerators_form_of_the_program_makes_the_same_updates():
    config = TINY.replace(steps=80, critics=2, policy_delay=2)
    with programs.shaped_for("gpu"):
        plain = dj.train(Slider(), config, 0)
    with programs.shaped_for("cpu"):
        assert_close(plain.state, dj.train(Slider(), config, 0).state, 1e-3)


def first_update(precision):
    """The learner's state, and the errors that it began with."""
    config = TINY.replace(precision=precision, hidden=(64, 64))
    state, rng = dj.learner.init(config, 0, *dj.specs_of(Slider())), np.random.default_rng(0)
    obs, action, ones = (
        np.float32(rng.normal(size=(64, 2))),
        np.zeros((64, 1), "f"),
        np.ones(64, "f"),
    )
    batch = dj.Batch(obs, action, 0 * ones, 0 * ones, obs, ones)
    return jax.jit(dj.learner.update)(config.as_arrays(), state, batch)


@pytest.mark.slow
def test_bfloat16_rounds_the_matmuls_and_nothing_that_is_kept():
    (_, exact), (state, rounded) = first_update("float32"), first_update("bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}
    gap = abs(rounded["error"] - exact["error"]).max() / exact["error"].max()
    assert 2**-14 < gap < 2**-5  # It has 8 bits, and float32 has 24.
    assert_close(first_update("default")[1], exact, 1e-6)


@pytest.mark.slow
def test_bfloat16_learns_as_well():
    runs = sweep("Pendulum-v1", dj.Config(10_000, precision="bfloat16", eval_episodes=64), seeds=8)
    assert runs.summary.iqm[0] > -165


@pytest.mark.skipif(jax.default_backend() == "tpu", reason="It asks for a TPU that is not there.")
def test_an_accelerator_that_is_not_there_is_an_error(tmp_path):
    with pytest.raises(dj.InputError, match=r"JAX found no tpu.*extra 'tpu'"):
        sweep(Slider(), TINY, out=tmp_path, device="tpu")
    with pytest.raises(dj.InputError, match=r"Unknown device 'gpus'\. Did you mean 'gpu'"):
        sweep(Slider(), TINY, out=tmp_path, device="gpus")
    command = [sys.executable, "-m", "ddpg_jax", "train", "Pendulum-v1", "--out", tmp_path]
    variables = os.environ | {"JAX_PLATFORMS": "tpu"}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (ended.returncode, "JAX found no tpu" in ended.stderr) == (2, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env", [Slider, *slow(Walk)])
def test_a_profile_names_each_part_and_changes_no_result(env, tmp_path, capsys):
    runs = dj.sweep(env, TINY, seeds=2, profile=tmp_path)
    assert_same_runs(runs, sweep(env, TINY, seeds=2))
    events = json.loads((tmp_path / "parts.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event["dur"] > 0} >= PARTS
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))
    assert re.search(r"acting [\d.]+ ms", capsys.readouterr().err)


@pytest.mark.parametrize(("before", "after"), [(5, 2), (2, 5)])
@pytest.mark.slow
def test_a_sweep_goes_on_in_waves_of_another_size(before, after, tmp_path, monkeypatch):
    """As it must on a card with other memory. Ten updates in all, so that rounding stays small."""
    config = TINY.replace(steps=80, evals=4)

    def run(tile, out, **options):
        monkeypatch.setattr("ddpg_jax.sweeps.groups.Group.place", lambda *_: placed(tile))
        return sweep(Slider(), config, seeds=5, out=out, **options)

    monkeypatch.setattr(
        device_wave.ChunkPlanner, "learn", lambda *_: None
    )  # One evaluation to a chunk.
    assert run(before, tmp_path, callback=lambda row: row["step"] == 60).remaining
    resumed, whole = run(after, tmp_path), run(after, None)
    assert resumed.cost.updates == whole.cost.updates
    assert_close(*([runs.policy(member) for member in range(5)] for runs in (resumed, whole)))


@dataclasses.dataclass(frozen=True)
class Card:
    id: int
    platform = "gpu"
    device_kind = "H100"


def test_every_card_of_every_process_gets_members_and_a_resume_uses_new_cards():
    plan, env = Plan.of(["a"], TINY, {}, 1001), envs.resolve(Slider())
    groups = grouped(plan, {"a": env})

    def planned(manifest, left, cards, processes):
        machines = Machines([*map(Card, range(cards))], 1e12, processes)
        idle = Work(
            plan=plan, leg=0, folder=None, free=1e12, checkpoint_seconds=45, keeps_state=False
        )
        work = idle.with_jobs(manifest, groups, np.arange(1001) < left, None, machines)
        ((_, placed),) = work.by_population
        shares = [len(work.share(rank).members) for rank in range(processes)]
        recorded = dataclasses.replace(manifest, layouts=work.layouts).with_machine(machines.name)
        return recorded, (len(placed.devices), placed.tile, shares)

    manifest, found = planned(Manifest(plan), 1001, 4, 2)
    assert found == (4, 126, [504, 497])
    assert planned(manifest, 497, 4, 2)[1] == (4, 126, [497, 0])  # So that it rounds as it did.
    assert planned(manifest, 1001, 8, 3)[1] == (8, 42, [336, 336, 329])
