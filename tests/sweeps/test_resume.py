"""Real processes, stopped in every way, must end in the bits of one that was left alone."""

import contextlib
import glob
import random
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
import victim
from toys import TINY, Slider, assert_same_bits, assert_same_runs, sweep

import ddpg_jax as dj
from ddpg_jax.population.device_wave import DeviceWave
from ddpg_jax.runs.storage.checkpoints import Checkpoints


@pytest.fixture(scope="module")
def undisturbed():
    return victim.run(None, quiet=True)


@pytest.fixture(scope="module")
def start():
    """Yields a sweep's process once it is training."""

    @contextlib.contextmanager
    def started(out, *limits, checkpoint_seconds=0.1):
        command = [sys.executable, victim.__file__, *map(str, [out, checkpoint_seconds, *limits])]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                next((line for line in process.stderr if "Compiled" in line), None)
                yield process
            finally:
                process.kill()

    return started


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def steps_saved(out):
    checkpoints, finished = Checkpoints(out), set(dj.load(out).members.member)
    paused = [checkpoints.of(member) for member in range(8) if member not in finished]
    return len(finished) * victim.CONFIG.steps + sum(own[0].steps for own in paused if own)


def kill_repeatedly(start, out, rng, times):
    saved = [0]
    for attempt in range(times):
        with start(out) as process:
            if not attempt:
                wait_for(lambda: glob.glob(f"{out}/checkpoints/*[0-9]"), process)
            time.sleep(rng.uniform(0, 0.9))
            if attempt % 2:  # In mid-save, which a random moment would seldom hit.
                while process.poll() is None and not glob.glob(f"{out}/checkpoints/*.partial/*"):
                    time.sleep(0.001)
        saved.append(steps_saved(out))
    assert saved == sorted(saved)
    assert saved[-1] > 0


@pytest.mark.slow
def test_kill_9_at_random_moments_and_in_mid_save(start, undisturbed, tmp_path):
    kill_repeatedly(start, tmp_path, random.Random(0), 4)
    assert_same_runs(victim.run(tmp_path, quiet=True), undisturbed)
    assert not [*tmp_path.glob("checkpoints/*"), *tmp_path.rglob("*.partial")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1])
def test_kill_9_until_the_sweep_is_through(seed, start, undisturbed, tmp_path):
    kill_repeatedly(start, tmp_path, random.Random(seed), 12)
    assert_same_runs(victim.run(tmp_path, quiet=True), undisturbed)


@pytest.mark.slow
def test_signals_save_first_and_a_running_folder_can_be_read_but_not_taken(
    start, undisturbed, tmp_path
):
    with start(tmp_path, checkpoint_seconds=1000) as process:
        time.sleep(0.3)
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGINT)  # One more does not cut the save short.
        assert -process.wait(60) in (signal.SIGTERM, signal.SIGINT)
    assert list(tmp_path.glob("checkpoints/*"))

    with start(tmp_path) as process:
        wait_for(lambda: dj.load(tmp_path).remaining < 8, process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(dj.InputError, match="in use by another sweep"):
            victim.run(tmp_path)
        so_far = dj.load(tmp_path)
        assert 0 < len(so_far.members) == 8 - so_far.remaining == so_far.summary.seeds.sum()
        for member in so_far.members.member:
            assert_same_bits(so_far.policy(member), undisturbed.policy(member))
        process.send_signal(signal.SIGCONT)
        assert process.wait(300) == 0
    assert_same_runs(dj.load(tmp_path), undisturbed)


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing_that_was_saved(start, undisturbed, tmp_path):
    with start(tmp_path) as process:
        wait_for(lambda: list(tmp_path.glob("checkpoints/*[0-9]")), process)
    before = steps_saved(tmp_path)
    with start(tmp_path, 100_000) as process:
        log = process.stderr.read()
        assert re.search("StorageError: Cannot write .*: File too large.$", log)
        assert "absl" not in log
        assert process.wait(60) == 1
    assert steps_saved(tmp_path) >= before > 0
    assert not list(tmp_path.rglob("*.partial"))
    assert_same_runs(victim.run(tmp_path, quiet=True), undisturbed)


@pytest.fixture
def interrupt_after(monkeypatch):
    """Sends Ctrl-C to this process after so many chunks."""

    def arm(chunks):
        count, train = iter(range(10**9)), DeviceWave.train_chunk

        def interrupting(wave, limit):
            if next(count) == chunks:
                signal.raise_signal(signal.SIGINT)
                time.sleep(0.6)  # For the main thread to see it.
            return train(wave, limit)

        monkeypatch.setattr(DeviceWave, "train_chunk", interrupting)

    return arm


@pytest.mark.slow
def test_a_resumed_sweep_keeps_its_layout_on_other_cores(tmp_path, monkeypatch):
    def run(out, **options):
        return sweep(Slider(), TINY.replace(steps=2000, evals=5), seeds=70, out=out, **options)

    monkeypatch.setattr("ddpg_jax.population.placement.cores", lambda: 2)
    whole = run(None)
    run(tmp_path, callback=lambda row: row["member"] == 16 and row["step"] > 0)
    assert dj.load(tmp_path).remaining > 16
    monkeypatch.setattr("ddpg_jax.population.placement.cores", lambda: 64)
    resumed = run(tmp_path)
    assert resumed.manifest.layouts["0"]["tile"] == 16
    assert_same_runs(resumed, whole)
    assert resumed.cost.updates == whole.cost.updates


def test_an_interrupt_stops_every_worker_and_restores_the_handlers(interrupt_after):
    before = threading.active_count(), signal.getsignal(signal.SIGINT)
    interrupt_after(3)
    with pytest.raises(KeyboardInterrupt):
        sweep(Slider(), TINY.replace(steps=10**9, buffer_size=400), seeds=20)
    assert (threading.active_count(), signal.getsignal(signal.SIGINT)) == before


def test_a_late_second_signal_ends_a_process_that_is_stuck():
    script = """
import os, signal, time
from ddpg_jax.backends import signals
signals.PATIENCE_SECONDS = 0.2
with signals.deferred(lambda: print("asked", flush=True)):
    for pause in (0, 0.3, 30):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(pause)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.split()) == (-signal.SIGINT, ["asked", "asked"])
