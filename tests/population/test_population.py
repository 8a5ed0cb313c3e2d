import functools
import gc
import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from toys import TESTS, TINY, Slider, assert_close, assert_same_bits, assert_same_runs, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.backends import devices, keys
from ddpg_jax.population import placement, snapshot
from ddpg_jax.population.device_wave import ChunkPlanner, DevicePopulation, DeviceWave
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.wave import Member

ENV = envs.resolve(Slider())
TEN_UPDATES = TINY.replace(steps=80)


def members(config, seeds):
    return [Member(agent.prepare(ENV, config), keys.root(seed)) for seed in seeds]


def population(config, tile, devices=1):
    placed = Placement(tuple(jax.devices()[:devices]), tile, tuned=True)
    return DevicePopulation(ENV, Schedule.of(config), members(config, [0])[0], placed)


def finish(wave):
    while not wave.is_done:
        wave.train_chunk()
    return wave.history(), wave.trained().policy


@pytest.mark.slow
def test_the_accelerator_layout_trains_the_same_members_and_ignores_its_padding():
    tiled = finish(population(TEN_UPDATES, 3).wave(members(TEN_UPDATES, [4, 9])))
    alone = finish(population(TEN_UPDATES, 1).wave(members(TEN_UPDATES, [9])))
    assert tiled[0]["return"].shape == (2, 3)
    assert_close(jax.tree.map(lambda x: x[1:], tiled), alone)


@pytest.mark.parametrize("pause", [3, 30, 77])
def test_a_wave_restored_in_blocks_ends_in_the_same_bits(pause, monkeypatch):
    monkeypatch.setattr(snapshot, "_BLOCK_BYTES", 3 * 28 * 37)
    config = TINY.replace(buffer_size=160)  # Full at step 40, and wrapped after.
    tiled, own = population(config, 3), members(config, [4, 9])
    first = tiled.wave(own)
    while first.evals_done < (2 if pause > 50 else 1):
        first.train_chunk()
    first.advance(pause - first.step)
    taken = first.snapshot()
    taken = taken._replace(replay=list(taken.replay))
    assert sum(block["rows"].shape[1] for block in taken.replay) == min(4 * pause, 160)
    assert_same_bits(finish(tiled.wave(own, taken)), finish(first))


@pytest.mark.slow
def test_no_evaluation_is_skipped_however_other_waves_resize_the_chunks():
    class Restless(ChunkPlanner):
        evals = property(lambda _: next(counts), lambda *_: None)

    counts, shared = itertools.cycle([1, 3, 2, 1, 5]), population(TEN_UPDATES, 1)
    shared.schedule, shared.planner = Schedule.of(TEN_UPDATES.replace(evals=20)), Restless(block=1)
    history = finish(shared.wave(members(TEN_UPDATES, [0])))[0]
    assert history["step"].tolist() == [list(range(0, 81, 4))]


@pytest.mark.parametrize("tile", [1, 3])
@pytest.mark.without_nan_check
@pytest.mark.slow
def test_replay_is_updated_in_place(tile):
    memory = population(TINY.replace(steps=10**6), tile).programs["run"].compiled.memory_analysis()
    assert memory.alias_size_in_bytes > tile * 28 * 10**6
    assert memory.temp_size_in_bytes < 10**6


@pytest.mark.parametrize(
    ("members", "cards", "expected"), [(1009, 4, (4, 253)), (2, 4, (2, 1)), (1300, 1, (1, 434))]
)
def test_accelerators_get_even_waves_that_fit(members, cards, expected):
    placed = Placement.choose(TINY, members, [SimpleNamespace(platform="gpu")] * cards, 600, False)
    assert (len(placed.devices), placed.tile) == expected


@pytest.mark.parametrize("cores", [1, 2, 7, 64])
@pytest.mark.parametrize("config", [TINY, dj.Config()])
def test_any_member_count_keeps_every_core_busy_to_the_end(cores, config, monkeypatch):
    monkeypatch.setattr("ddpg_jax.population.placement.cores", lambda: cores)
    for members in [*range(1, 300), 10_007]:
        placed = Placement.choose(config, members, jax.devices("cpu")[:1], 10**6, True)
        waves = -(-members // placed.tile)
        workers = placement.workers(waves, placed.lanes)
        assert (waves % workers or workers) >= min(cores, members)
        assert workers <= 2 * cores + 3


@pytest.mark.slow
def test_members_that_exceed_memory_take_turns_and_end_the_same(monkeypatch):
    config, alive, most = TINY.replace(steps=4000), set(), []
    roomy = sweep(Slider(), config, seeds=6)
    start, finished = DeviceWave.__init__, DeviceWave.policies

    def counted_start(wave, *args):
        alive.add(threading.get_ident())
        most.append(len(alive))
        start(wave, *args)

    def counted_finish(wave):
        alive.remove(threading.get_ident())
        return finished(wave)

    monkeypatch.setattr(DeviceWave, "__init__", counted_start)
    monkeypatch.setattr(DeviceWave, "policies", counted_finish)
    assert_same_runs(sweep(Slider(), config, seeds=6, memory_gb=2e-4), roomy)
    assert most == [1] * 6
    with pytest.raises(dj.InputError, match=r"only 100.0 kB is free: 112.0 kB for 4,000 trans"):
        sweep(Slider(), config, memory_gb=1e-4)


V1_CPU = {"proc/self/cgroup": "3:cpu,cpuacct:/docker/abc\n", "cpu/cpu.cfs_period_us": "100000\n"}


def write_cgroup_files(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    ("files", "headroom"),
    [
        ({}, []),
        ({"proc/self/cgroup": "0::/\n", "memory.max": "max\n"}, []),
        (
            {
                "proc/self/cgroup": "0::/\n",
                "memory.max": "900\n",
                "memory.stat": "anon 100\nfile 7",
            },
            [800],
        ),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "job/memory.max": "500",
                "job/step/memory.max": "max",
            },
            [500],
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
                "memory/memory.limit_in_bytes": "700",
                "memory/memory.stat": "rss 1\ntotal_rss 50",
            },
            [650],
        ),
    ],
)
def test_a_containers_or_jobs_limit_is_found(files, headroom, tmp_path):
    write_cgroup_files(tmp_path, files)
    assert list(devices.memory_headroom(tmp_path)) == headroom


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"proc/self/cgroup": "0::/\n", "cpu.max": "max 100000\n"}, 64),
        ({"proc/self/cgroup": "0::/\n", "cpu.max": "250000 100000\n"}, 3),
        ({"proc/self/cgroup": "0::/\n", "cpu.max": "9000000 100000\n"}, 64),
        ({"proc/self/cgroup": "0::/a/b", "a/cpu.max": "50 100", "a/b/cpu.max": "400 100"}, 1),
        (V1_CPU | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        (V1_CPU | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_the_count_of_cores_follows_a_cpu_quota(files, count, tmp_path, monkeypatch):
    write_cgroup_files(tmp_path, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(devices, "cpu_quotas", functools.partial(devices.cpu_quotas, tmp_path))
    assert devices.cores() == count


@pytest.mark.parametrize("speed", [1, 5, 40])
def test_a_slow_waves_chunks_are_whole_blocks_so_that_a_gpu_masks_few_steps(speed):
    schedule, planner, step, ends = (
        Schedule.of(TINY.replace(steps=4000)),
        ChunkPlanner(block=16),
        0,
        [],
    )
    while step < schedule.last:
        planner.steps = {True: speed, False: speed}
        _, step = planner.next_chunk(schedule, step)
        ends.append(step)
    assert {end for end in ends if end % 16} == {schedule.warmup, *schedule.ends}
    assert max(np.diff(ends)) <= max(speed, 16)


@pytest.mark.slow
def test_the_users_own_devices_are_all_used_with_no_communication(tmp_path):
    script = f"""
from population.test_population import *
from ddpg_jax.population.wave import row_reader, row_writer
spread = population(TEN_UPDATES, 2, devices=3)
live = spread.wave(members(TEN_UPDATES, range(6)))
wave, placed = live.state, spread.placement
one = jax.device_get(live._row(0))
copying = row_reader(placed).lower(wave, 0), row_writer(placed).lower(wave, 0, one)
for program in [*(x.compiled for x in spread.programs), *(x.compile() for x in copying)]:
    assert not any(op in program.as_text() for op in ("all-", "collective"))
before = jax.tree.map(lambda x: x.copy(), jax.device_get(wave))
live.copy_member(2, live, 5)
assert_same_bits(live.state, jax.tree.map(lambda x: x[[0, 1, 5, 3, 4, 5]], before))
def run(config, out):
    return sweep(Slider(), config, seeds=7, out=out, keep_state=True)
run(TEN_UPDATES.replace(steps=60), {str(tmp_path / "a")!r})
three = run(TEN_UPDATES, {str(tmp_path / "a")!r})
with jax.default_device(jax.devices()[2]):
    one = run(TEN_UPDATES, {str(tmp_path / "b")!r})
assert [runs.manifest.layouts["0"]["devices"] for runs in (three, one)] == [3, 1]
with jax.default_device(jax.devices()[1]):
    run(TEN_UPDATES.replace(steps=60), {str(tmp_path / "c")!r})
moved = run(TEN_UPDATES, {str(tmp_path / "c")!r})
for member in range(7):
    assert_close(three.policy(member), one.policy(member))
    assert_close(moved.policy(member), one.policy(member))
pbt = {{"method": "pbt", "trials": 7, "finalists": 0}}
assert sweep(Slider(), TINY, {{"tau": {{"uniform": [0, 1]}}}}, search=pbt).plan.copies
"""
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], cwd=TESTS, env=settings, check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The limit on memory maps is Linux's.")
def test_many_structures_do_not_use_up_the_memory_maps():
    def maps_after(sizes):
        sweep(Slider(), TEN_UPDATES, {"batch_size": list(sizes)})
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    full = maps_after(range(20, 33))
    assert maps_after(range(33, 40)) < full + 1500  # Each would add a thousand.
