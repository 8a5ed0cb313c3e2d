"""What the benchmarks share: taking turns, printing tables, and a sweep's own calls."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from ddpg_jax import envs
from ddpg_jax.backends.devices import available_devices, free_bytes
from ddpg_jax.population import kernel_choice, placement
from ddpg_jax.population.machines import Machines
from ddpg_jax.runs.plan import Plan
from ddpg_jax.sweeps.groups import grouped
from ddpg_jax.sweeps.priors import Priors

ENV = "Pendulum-v1"
TURNS = 5
COLD = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
COMMAND = [sys.executable, "-m", "ddpg_jax"]
PACKAGES = [sys.executable, Path(__file__).parent / "baselines" / "stable_baselines.py"]


def seconds(job):
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def output(*command, **variables):
    """Cold, unless the variables ask for a cache of compiles."""
    words, env = [str(word) for word in command], COLD | variables
    with tempfile.TemporaryDirectory() as folder:  # For the run folder that a command leaves.
        ended = subprocess.run(words, check=True, capture_output=True, env=env, cwd=folder)
    return ended.stdout.decode()


def take_turns(ours, theirs, discard=1):
    """Each side's median, and the median and range of their ratio."""
    turns = [(ours(), theirs()) for _ in range(discard + TURNS)][discard:]
    ratios = [a / b for a, b in turns]
    ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return *np.median(turns, 0), ratio


def row(*cells):
    cells = (f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(cells), "|", flush=True)


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def compiled(config, count, env=ENV, data=None):
    """A population placed as `sweep` would, the members of each wave, and the worker count."""
    plan, priors = Plan.of(["env"], config, {}, count), Priors(["env"], data=data)
    (group,) = grouped(plan, {"env": envs.resolve(env)}, priors)
    devices = available_devices()

    def tiling(group, placed):
        return kernel_choice.choose(group.env, group.example.config, placed.tile, devices[0]).tiling

    placed = group.place(count, count, Machines(devices, free_bytes(devices)), None, tiling)
    members, size = [*map(group.member, range(count))], placed.wave_size
    groups = [members[first : first + size] for first in range(0, count, size)]
    return group.population(placed), groups, placement.workers(len(groups), placed.lanes)


@contextlib.contextmanager
def serving(command):
    """Yields a function that has a baseline's process take one turn, and returns its rate."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:

        def turn():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        turn()  # Its start and compile must not overlap with our turn.
        yield turn
