"""Real processes on loopback: several must do what one does, whatever happens to them."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import member_of_job
import psutil
import pytest
from sweeps.test_search import assert_same_search
from toys import ROOT, TESTS, assert_same_bits, assert_same_runs

import ddpg_jax as dj
from ddpg_jax.cli import main
from ddpg_jax.errors import InputError
from ddpg_jax.population.machines import Machines, Resources
from ddpg_jax.sweeps.cluster import connection

TRAIN = "train toys:Slider --seeds 6 --hidden 16 16 --batch-size 16 --num-envs 4 --steps 300000"
TRAIN += " --buffer-size 20000 --checkpoint-seconds 0.2"
SLURM = {
    "SLURM_JOB_ID": "4097",
    "SLURM_STEP_NODELIST": "node[07-08]",
    "SLURM_NTASKS": "8",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "2",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def job(count, arguments, variables=lambda *_: {}):
    """Both are functions of the port and the process's number."""
    port, pipes = free_port(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(count):
            command = [sys.executable, *map(str, arguments(port, rank))]
            path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
            env = os.environ | {"PYTHONPATH": path} | variables(port, rank)
            processes.append(stack.enter_context(subprocess.Popen(command, env=env, **pipes)))
            stack.callback(processes[-1].kill)
        yield processes


def by_flags(count, *words):
    def arguments(port, rank):
        flags = f"--coordinator localhost:{port} --processes {count} --process-id {rank}"
        own = (str(word).format(rank=rank) for word in words)
        return ["-m", "ddpg_jax", *TRAIN.split(), *own, *flags.split()]

    return job(count, arguments)


def under_slurm(count, *words):
    def variables(port, rank):
        counts = dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"], str(count))
        own = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "SLURM_STEP_NUM_NODES": "1"}
        node = {"SLURM_STEP_NODELIST": "localhost", "JAX_COORDINATOR_PORT": str(port)}
        return SLURM | counts | own | node

    return job(count, lambda *_: ["-m", "ddpg_jax", *TRAIN.split(), *words], variables)


def ends(processes, seconds=200):
    """Each one's exit code, output and log."""
    printed = [process.communicate(timeout=seconds) for process in processes]
    return [(process.returncode, *own) for process, own in zip(processes, printed, strict=True)]


@pytest.mark.parametrize(
    ("how", "count", "names"),
    [
        ("connect", 3, ["grid", "halving", "pbt"]),
        ("connect", 2, [*member_of_job.SWEEPS]),
        ("jax", 2, ["grid", "pbt"]),
    ],
)
@pytest.mark.slow
def test_several_processes_match_one(how, count, names, tmp_path):
    script = member_of_job.__file__
    with job(count, lambda port, rank: [script, how, port, count, rank, tmp_path, *names]) as all_:
        (code, printed, log), *others = ends(all_)
    assert code == 0, log
    assert f"in each of {count} processes" in log
    assert others == [(0, printed, "")] * (count - 1)
    for name in names:
        alone, shared = member_of_job.run(name, tmp_path / f"{name}-1"), dj.load(tmp_path / name)
        assert f"{name} 0 {alone.winner}\n" in printed
        (assert_same_search if alone.stages else assert_same_runs)(shared, alone)
        assert shared.cost.updates == alone.cost.updates
        assert (tmp_path / name / "report.html").exists()
        for member in range(len(alone.plan) if name == "grid" else 0):
            assert_same_bits(*(runs.state(member, "toys:Slider") for runs in (shared, alone)))


@pytest.mark.slow
def test_several_processes_go_on_from_a_folder_of_format_1(tmp_path):
    folder = shutil.copytree(TESTS / "folders" / "format-1", tmp_path / "a")
    script = f"""
import sys, ddpg_jax as dj
dj.connect(sys.argv[1], 2, int(sys.argv[2]))
config = dj.load({str(folder)!r}).config(0).replace(steps=240)
dj.sweep("Pendulum-v1", config, {{"tau": [0.01, 0.1]}}, out={str(folder)!r})
"""
    with job(2, lambda port, rank: ["-c", script, f"localhost:{port}", rank]) as processes:
        (code, _, log), other = ends(processes)
    assert (code, other[0], "Cannot read" in log) == (0, 0, False), log
    expected = json.loads((folder / "expected.json").read_text())["action_at_240"]
    assert dj.load(folder).policy(1)([0.6, 0.8, -1]) == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert main([*TRAIN.split(), "--out", str(out)]) == 0
    return dj.load(out)


def wait_for_checkpoints(out, processes):
    """Of each process, which takes every n-th number."""
    count, seen = len(processes), set()
    while len(seen) < count:
        assert all(process.poll() is None for process in processes), ends(processes)
        seen |= {int(path.name) % count for path in out.glob("checkpoints/*[0-9]")}
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "victim"), [(2, 0), (3, 1)])
def test_when_one_is_killed_the_rest_save_and_say_so(count, victim, undisturbed, tmp_path):
    with by_flags(count, "--out", tmp_path) as processes:
        wait_for_checkpoints(tmp_path, processes)
        sockets = [x for each in processes for x in psutil.Process(each.pid).net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        processes.pop(victim).kill()
        for code, _, log in ends(processes, 30):
            assert code == 75, log
            assert f"Process {victim} has died or cannot be reached. Work remains" in log
            assert "Traceback" not in log
    with under_slurm(2, "--out", tmp_path) as processes:
        (code, printed, log), other = ends(processes)
    assert (code, other) == (0, (0, "", "")), log
    assert "Final return" in printed
    left, paused = re.search(r"To train: (\d), of which (\d) from checkpoints", log).groups()
    assert 6 - int(left) + int(paused) >= count  # Each process has left some of its work.
    assert_same_runs(dj.load(tmp_path), undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize(("told", "codes"), [([0, 1], [143, 143]), ([1], [75, 143])])
def test_a_signal_loses_no_update_and_one_process_can_go_on(told, codes, undisturbed, tmp_path):
    with by_flags(2, "--out", tmp_path) as processes:
        wait_for_checkpoints(tmp_path, processes)
        for rank in told:
            processes[rank].send_signal(signal.SIGTERM)
        assert [code for code, *_ in ends(processes, 30)] == codes
    assert main([*TRAIN.split(), "--out", str(tmp_path)]) == 0
    assert_same_runs(dj.load(tmp_path), undisturbed)
    assert dj.load(tmp_path).cost.updates == undisturbed.cost.updates


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "OUT", "--tau", "0.{rank}5"], "Process 1 was given another sweep or folder"),
        pytest.param([], "Several processes need `out`", marks=pytest.mark.slow),
        pytest.param(
            ["--out", "OUT", "--memory-gb", "{rank}"], "memory_gb must", marks=pytest.mark.slow
        ),
    ],
)
def test_every_process_is_told_of_bad_input_to_any(words, message, tmp_path):
    with by_flags(2, *(word.replace("OUT", str(tmp_path)) for word in words)) as processes:
        for code, _, log in ends(processes):
            assert (code, message in log) == (2, True), log
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("node07:61441", 8, 6, 2)),
        ({"SLURM_STEP_NUM_NODES": "1"}, ("127.0.0.1:61441", 8, 6, 2)),
        ({"SLURM_STEP_NUM_NODES": "8"}, ("node07:61441", 8, 6, None)),
        ({"SLURM_GPUS_PER_TASK": "2"}, ("node07:61441", 8, 6, None)),
        ({"CUDA_VISIBLE_DEVICES": "0"}, ("node07:61441", 8, 6, None)),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_NTASKS": "1"}, None),
    ],
)
def test_a_slurm_step_is_found_and_no_gpu_is_left_out(changes, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in (SLURM | changes).items():
        monkeypatch.setenv(name, value)
    found = connection._detected_settings()
    assert (found and tuple(found.values())) == expected
    assert dj.connect(processes=1) == 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("localhost:7000", 2, None), "give all three"),
        (("localhost", 2, 0), "must be HOST:PORT"),
        (("localhost:70000", 2, 0), "must be HOST:PORT"),
        (("localhost:7000", 2, 2), "process_id must be"),
        (("localhost:7000", 0, 0), "processes must be"),
    ],
)
def test_bad_flags_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        dj.connect(*given)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        dj.connect(f"localhost:{taken.getsockname()[1]}", 2, 0)


def test_processes_plan_for_the_least_that_any_has():
    resources = [
        Resources("a", "cpu", 1, 90.0),
        Resources("a", "cpu", 1, 80.0),
        Resources("b", "cpu", 1, 50.0),
    ]
    assert Machines.of(resources, 1000)[1:] == (40, 3)
    with pytest.raises(InputError, match="process 0 has cpu and process 1 has H100"):
        Machines.of([resources[0], Resources("b", "H100", 8, 1.0)], 1000)


@pytest.mark.parametrize(
    ("srun", "restarts", "requeues"),
    [
        ("exit 143", 0, True),
        ("exit 75", 3, True),
        ("exit 75", 50, False),
        ("exit 0", 0, False),
        ("exit 2", 0, False),
        ("kill $PPID; exit 143", 0, False),
    ],
)
def test_the_slurm_script_requeues_only_when_it_should(srun, restarts, requeues, tmp_path):
    for name, body in {"srun": f'echo "$6"; {srun}', "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    own = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_RESTART_COUNT": str(restarts)}
    command = ["bash", ROOT / "examples" / "slurm.sh", "a b.yaml", "out"]
    ended = subprocess.run(command, env=SLURM | own, capture_output=True, text=True)
    assert ended.stdout == "a b.yaml\n" + "requeue 4097\n" * requeues
    assert ended.returncode == int(srun.split()[-1])
