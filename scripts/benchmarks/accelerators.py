"""The benchmark's sections on several processes and on bfloat16."""

import os
import socket
import subprocess
import tempfile

from timing import COLD, COMMAND, ENV, TURNS, header, row, seconds, take_turns

import ddpg_jax as dj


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
