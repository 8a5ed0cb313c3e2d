"""The benchmark's sections on accelerators, several processes and bfloat16."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import h100_counts
import jax
import jax.numpy as jnp
from timing import COLD, COMMAND, ENV, TURNS, compiled, header, row, seconds, serving, take_turns
from workloads import SMALL, WIDE, engine

import ddpg_jax as dj

# What XLA leaves out of its command buffers by default.
WHOLE_LOOP = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL"
}


def bandwidth():
    """Bytes a second, read and written, in the best of several passes over 1 GiB."""
    x, add = jnp.zeros(2**28), jax.jit(lambda x: x + 1)
    return 2 * x.nbytes / min(seconds(lambda: add(x)) for _ in range(2 * TURNS))


def card():
    """All that is to be known of one accelerator. On a CPU it only shows that the script runs."""
    on_cpu, on_gpu = (jax.default_backend() == name for name in ("cpu", "gpu"))
    members, peak = 8 if on_cpu else 1024, bandwidth()
    print(f"\nMemory bandwidth: {peak / 1e9:,.0f} GB/s")
    header("Workload", "Variant", "Ours", "Baseline", "Ratio", "Target", "Of bandwidth")
    for workload, updates in [(SMALL, 400), (WIDE, 50)]:
        workload = workload._replace(members=members, buffer=100_000, updates=updates)
        baseline = workload.baseline()
        for name, precision, settings in [
            ("as shipped", "default", {}),
            ("bfloat16", "bfloat16", {}),
            ("tiles that fit in L2", "default", {"tile": max(members * 2 // workload.hidden, 1)}),
            *[("loops in command buffers", "default", {"options": WHOLE_LOOP})] * on_gpu,
        ]:
            try:
                advance = engine(
                    workload, workload.config(steps=10**9, precision=precision), **settings
                )
                ours, theirs, ratio = take_turns(workload.rate(advance), baseline)
            except jax.errors.JaxRuntimeError as error:  # The other variants are still wanted.
                row(workload.name, name, str(error).partition("\n")[0])
                continue
            share = ""
            if on_gpu and not settings:
                moved = sum(size for _, size in h100_counts.step(advance.program))
                share = f"{ours * moved / members * jax.local_device_count() / peak:.0%}"
            row(workload.name, name, ours, theirs, ratio, "2x", share)
    _whole_jobs(4 * members, members)


def _whole_jobs(seeds, envs):
    header("Job", "Figure")
    found, config = [], dj.Config(steps=10_000)
    taken = seconds(lambda: found.append(dj.sweep(ENV, config, seeds=seeds, quiet=True)))
    row(
        f"{seeds:,} Pendulum seeds, with compiling",
        f"{taken:.1f} s to {found[0].summary.iqm[0]:.0f}",
    )

    config = dj.Config(10**9, envs, warmup_steps=0, batch_size=1024, hidden=(256, 256))
    population, (members,), _ = compiled(config, 1, task := "playground:CartpoleBalance")
    wave = population.wave(members)
    taken = sorted(seconds(lambda: wave.advance(100)) for _ in range(TURNS))[TURNS // 2]
    row(f"One agent, {envs:,} of {task}", f"{100 * envs / taken:,.0f} steps a second")

    if python := os.environ.get("REJAX_PYTHON"):
        workload = SMALL._replace(members=envs, buffer=10_000, updates=100)
        ours = workload.rate(engine(workload, workload.config("td3", steps=10**9)))
        script = Path(__file__).parent / "baselines" / "rejax_family.py"
        with serving([python, script, "td3", *workload[1:6]]) as theirs:
            row(f"{envs:,} members of td3, against rejax", take_turns(ours, theirs)[2])


def processes():
    """The same command on one core, and as two processes with a core each."""
    cores, walls = sorted(os.sched_getaffinity(0)), {1: [], 2: []}

    def rate(count):
        with socket.create_server(("127.0.0.1", 0)) as server:
            flags = f"--coordinator localhost:{server.getsockname()[1]} --processes {count}"
        with tempfile.TemporaryDirectory() as out:
            train = [*COMMAND, "train", ENV, "--seeds", "32", "--out", out, *flags.split()]

            def job():
                started = [
                    subprocess.Popen(
                        ["taskset", "-c", str(cores[rank]), *train, "--process-id", str(rank)],
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env=COLD,
                    )
                    for rank in range(count)
                ]
                assert {process.wait() for process in started} == {0}

            walls[count].append(seconds(job))
            return (cost := dj.load(out).cost).updates / cost.train_seconds

    two, one, ratio = take_turns(lambda: rate(2), lambda: rate(1), discard=0)
    header("Two processes", "One", "Ratio", "Target", "Whole commands, s")
    row(two, one, ratio, "1.8x", " / ".join(f"{sorted(walls[n])[TURNS // 2]:.1f}" for n in (2, 1)))


def bfloat16():
    """The section `learning`, in both precisions with the same 16 seeds."""
    header("Task", "Steps", "float32", "bfloat16")
    for env, steps in [
        (ENV, 10_000),
        ("MountainCarContinuous-v0", 30_000),
        ("Reacher-misc", 30_000),
    ]:
        config, space = (
            dj.Config(steps, evals=1, eval_episodes=128),
            {"precision": ["float32", "bfloat16"]},
        )
        scores = dj.sweep(env, config, space, seeds=16, quiet=True).summary.sort_index()
        row(
            env,
            f"{steps:,}",
            *(f"{x.iqm:.1f} ({x.iqm_low:.1f} to {x.iqm_high:.1f})" for x in scores.itertuples()),
        )
