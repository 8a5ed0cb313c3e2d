"""Measures every figure in docs/benchmarks.md and prints its tables. Needs the `bench` extra.

    python scripts/benchmarks/benchmark.py [SECTION ...]

Run it on an idle machine. The sides of each ratio take turns, and each has the whole machine.
"""

import argparse
import contextlib
import io
import itertools
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import accelerators
import breadth
import environments
import goals_and_pixels
import jax
import numpy as np
import searching
from timing import (
    COMMAND,
    ENV,
    PACKAGES,
    TURNS,
    compiled,
    header,
    output,
    row,
    seconds,
    serving,
    take_turns,
)
from workloads import BETWEEN, MANY, SINGLE, SMALL, WIDE, engine, matmul_peak, started

import ddpg_jax as dj
from ddpg_jax.backends.devices import cores
from ddpg_jax.results import report, stats

LARGE_SWEEP = Path(__file__).parent / "large_sweep.yaml"


def compare(workloads):
    peak = matmul_peak()
    print(f"\nMatmul peak: {peak / 1e9:,.0f} GFLOP/s")
    header("Workload", "Ours", "Baseline", "Ratio", "Target", "Of peak", "Set-up, s")
    for workload in workloads:
        jax.clear_caches()
        start = time.perf_counter()
        advance = engine(workload, workload.config(steps=10**9))  # Allocates the whole buffer.
        middle = time.perf_counter()
        baseline = workload.baseline()
        compiles = f"{middle - start:.1f} / {time.perf_counter() - middle:.1f}"
        ours, theirs, ratio = take_turns(workload.rate(advance), baseline)
        share = f"{ours * workload.flops / peak:.0%}"
        row(workload.name, ours, theirs, ratio, workload.target, share, compiles)


def throughput():
    compare([SINGLE, SMALL, MANY, WIDE])


def between():
    compare(BETWEEN)


def interfaces():
    """Whole runs, with set-up and ten evaluations. Both sides' buffers hold just the run."""

    def measure(name, workload, ours):
        row(name, *take_turns(ours, workload._replace(buffer=workload.updates).baseline()))

    header("Interface", "Ours", "Baseline", "Ratio")
    one, config = SINGLE._replace(updates=20_000), SINGLE.config(steps=20_000)
    measure("`train`, single", one, one.rate(lambda: dj.train(ENV, config, 0)))
    jitted = jax.jit(lambda seed: dj.train(ENV, config, seed).returns)
    measure("`jit(train)`, single", one, one.rate(lambda: jitted(0)))

    small, short = SMALL._replace(updates=2000), SMALL.config(steps=2000)
    mapped = jax.jit(jax.vmap(lambda seed: dj.train(ENV, short, seed).returns))
    measure("`jit(vmap(train))`, small", small, small.rate(lambda: mapped(np.arange(64))))
    measure("`sweep`, small", small, small.rate(lambda: dj.sweep(ENV, short, seeds=64, quiet=True)))

    def command():
        flags = ["--preset", "plain", "--seeds", 64, "--steps", 2000, "--warmup-steps", 0]
        printed = re.search(r"([\d,]+) a second", output(*COMMAND, "train", ENV, *flags))
        return float(printed[1].replace(",", ""))

    measure("`ddpg-jax train`, small", small, command)


def cost():
    def filled(preset, buffer, **changes):
        config = dj.Config.preset(preset, steps=10**9, buffer_size=buffer, warmup_steps=buffer)
        config = config.replace(**changes)
        advance = engine(SINGLE, config)
        advance(buffer // config.num_envs)
        return lambda: seconds(advance)

    def process(*arguments):
        return lambda: seconds(lambda: output(sys.executable, *arguments))

    bare = process("-c", "import jax, flax.linen, optax")
    header("Time of", "Against", "Ratio", "At most")
    for name, against, sides, limit in [
        *(
            (f"`{p}` update, 1M filled", "10k", (filled(p, 10**6), filled(p, 10**4)), 1.2)
            for p in ("plain", "default")
        ),
        *(
            (
                f"Prioritised, {name} filled",
                "uniform",
                (filled("plain", n, priority_exponent=0.6), filled("plain", n)),
                1.5,
            )
            for name, n in [("10k", 10**4), ("1M", 10**6)]
        ),
        ("`import ddpg_jax`", "jax, flax, optax", (process("-c", "import ddpg_jax"), bare), 1.5),
        ("`ddpg-jax --help`", "jax, flax, optax", (process(*COMMAND[1:], "--help"), bare), 1.5),
    ]:
        row(name, against, take_turns(*sides)[2], f"{limit}x")


def options():
    """The time of an update with each option, against the same agent without it."""
    workload, rows = SINGLE._replace(updates=3000), 10**6
    obs = np.random.default_rng(0).normal(size=(rows + 1, 3))
    log = dj.Transition.of(obs[:-1], np.zeros((rows, 1)), obs[1:, 0], obs[1:], False)

    def timed(**changes):
        config = workload.config(steps=10**9, **changes)
        advance = started(workload, *compiled(config, 1, data=log))
        return lambda: seconds(advance)

    def count(config, state, batch):
        return state.replace(extra=state.extra + 1)

    def logged(*arguments):
        loss, info = dj.losses.critic_loss(*arguments)
        return loss, info | {"loss": loss}

    header("Option", "Time against none")
    plain = timed()
    for name, changes in {
        "Hooks and a curve": {
            "init_state": lambda *_: 0,
            "after_update": count,
            "critic_loss": logged,
        },
        "`update` that calls the built-in one": {"update": lambda *x: dj.learner.update(*x)},
        "`data_share=0.5`, of 1M rows": {"data_share": 0.5},
        "`parameter_noise`": {"parameter_noise": 0.2},
    }.items():
        row(name, take_turns(timed(**changes), plain)[2])


def waiting():
    """Whole processes. Ours is `Config()`, with its evaluation, and both include tracing."""
    script = """
import sys, time, jax, gymnax
sys.path.insert(0, sys.argv[1])
import ddpg_jax as dj, timing
from baselines import textbook
start = time.perf_counter()
timing.compiled(dj.Config(), 1) if sys.argv[2] == "ours" else textbook.build(1, 64, 128, 30_000, 10)
print(time.perf_counter() - start)
"""
    again = """
import jax
from ddpg_jax.cli import main
spent = []
def listen(event, seconds, **_):
    spent.append(seconds * event.endswith("backend_compile_duration"))
jax.monitoring.register_event_duration_secs_listener(listen)
main("train Pendulum-v1 --steps 2000 --quiet".split())
print(sum(spent))
"""

    def first(side):
        return lambda: float(output(sys.executable, "-c", script, Path(__file__).parent, side))

    header("Wait", "Ours, s", "Against, s", "Ratio", "At most")
    ours, theirs, ratio = take_turns(first("ours"), first("baseline"), discard=0)
    row("First compile, against the baseline's", f"{ours:.1f}", f"{theirs:.1f}", ratio, "1.5x")
    with tempfile.TemporaryDirectory() as cache:
        cached = {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": cache}
        cold, *warm = (
            float(output(sys.executable, "-c", again, **cached).split()[-1])
            for _ in range(1 + TURNS)
        )
    row(
        "XLA in a second command, against the first",
        f"{np.median(warm):.2f}",
        f"{cold:.1f}",
        "",
        "1 s",
    )


def stored_sweep(config, seeds, **options):
    """A whole call with a folder and a live bar. Returns its seconds, and those of its report."""
    terminal = mock.patch.dict(os.environ, TTY_COMPATIBLE="1", TERM="xterm")
    with tempfile.TemporaryDirectory() as out, terminal, contextlib.redirect_stderr(io.StringIO()):
        whole = seconds(lambda: dj.sweep(ENV, config, seeds=seeds, out=out, **options))
        return whole, seconds(lambda: report.write(dj.load(out), Path(out)))


def overhead():
    """Against training alone: each member in one call, with no evaluation, progress or folder."""
    header("Sweep", "Whole, s", "Training alone, s", "Ratio", "At most")
    for name, steps, count, options in [
        ("32 members, 30k steps", 30_000, 32, {}),
        ("100 members, 10k steps", 10_000, 100, {}),
        ("400 members, 3k steps", 3_000, 400, {}),
        ("2 members, 1M steps, a checkpoint every 2 s", 10**6, 2, {"checkpoint_seconds": 2}),
    ]:
        population, groups, workers = compiled(config := dj.Config(steps), count)

        def train(members, population=population):
            population.wave(members).advance(population.schedule.last)

        def alone(groups=groups, workers=workers, train=train):
            with ThreadPoolExecutor(workers) as pool:
                return seconds(lambda: list(pool.map(train, groups)))

        def whole(config=config, count=count, options=options):
            return np.subtract(*stored_sweep(config, count, **options))

        ours, theirs, ratio = take_turns(whole, alone)
        row(name, f"{ours:.2f}", f"{theirs:.2f}", ratio, "1.11x")


def scale():
    def swept(seeds, steps):
        return lambda: stored_sweep(dj.Config(steps), seeds)[0]

    header("Time of", "Against", "Ratio", "At most")
    row("200 members", "20", take_turns(swept(200, 10_000), swept(20, 10_000))[2], "11x")
    row("1M steps", "100k", take_turns(swept(2, 10**6), swept(2, 10**5))[2], "11x")


def size():
    def peak_bytes(*command):
        """Through a small process, since a child starts from its parent's peak."""
        script = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
        unit = 1 if sys.platform == "darwin" else 1024
        return int(output(sys.executable, "-c", script, *command)) * unit

    with tempfile.TemporaryDirectory() as folder:
        header("Sweep", "Live state, MB", "Peak, MB", "At most")
        rows, count = 60_000_000, cores()
        train = [*COMMAND, "train", ENV, "--seeds", count, "--num-envs", 2000, "--quiet"]
        train += ["--buffer-size", rows, "--out", f"{folder}/a", "--keep-state"]
        live = count * rows * 36 / 1e6
        for name, steps in [("fills replay and saves it", rows), ("restores it", rows + 10**5)]:
            peak = peak_bytes(*train, "--steps", steps) / 1e6
            row(name, live, peak, 1.3 * live + 2**30 / 1e6)

        start, out = time.perf_counter(), Path(folder, "b")
        peak = peak_bytes(*COMMAND, "sweep", LARGE_SWEEP, "--out", out, "--quiet") / 1e6
        whole = time.perf_counter() - start
        row("10,000 members", 1.0, peak, 2**30 / 1e6)
        loading = f"""
import time, pandas, pyarrow.parquet, scipy.special, ddpg_jax as dj
start = time.perf_counter()
runs = dj.load({str(out)!r})
runs.members, runs.curves, runs.summary, runs.best, runs.policy(9999)
print(time.perf_counter() - start)
"""
        loads = [float(output(sys.executable, "-c", loading)) for _ in range(TURNS)]
        header("10,000 members, s", "Folder, MB", "Report, MB", "Load, s", "At most")
        folder_size = sum(path.stat().st_size for path in out.rglob("*")) / 1e6
        page = (out / report.NAME).stat().st_size / 1e6
        row(whole, folder_size, f"{page:.2f}", f"{statistics.median(loads):.2f}", "2 s")


def coverage():
    """How often a 95% interval holds the true interquartile mean, in 4,000 simulated sweeps."""
    rng, counts = np.random.default_rng(0), (5, 8, 16, 32)

    def mixed(share, low):
        return lambda size: rng.normal(size=size) + np.where(rng.random(size) < share, low, 0)

    header("Scores", "Environments", *(f"{count} seeds" for count in counts))
    for name, draw, strata in [
        ("Normal", mixed(0, 0), 1),
        ("Log-normal", lambda size: -rng.lognormal(size=size), 1),
        ("10% fail", mixed(0.1, -np.inf), 1),
        ("30% stuck far below", mixed(0.3, -10), 1),
        ("Normal", mixed(0, 0), 3),
        ("30% stuck far below", mixed(0.3, -10), 3),
    ]:
        offsets, shares = 0.7 * np.arange(strata)[:, None], []
        truth = stats.interquartile_mean((draw((strata, 10**6)) + offsets).ravel())
        for count in counts:
            ends = np.array(
                [stats.confidence_interval(x + offsets) for x in draw((4000, strata, count))]
            )
            shares.append(f"{np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])):.1%}")
        row(name, strata, *shares)


def learning():
    header("Task", "Steps", "IQM", "95% interval", "Worst", "Seeds that succeed", "Target")
    for env, steps, target, success in [
        (ENV, 10_000, -160, -200),
        ("MountainCarContinuous-v0", 30_000, 93.5, 90),
        ("Reacher-misc", 30_000, 50, 40),
    ]:
        runs = dj.sweep(env, dj.Config(steps, evals=1, eval_episodes=128), seeds=32, quiet=True)
        summary, returns = runs.summary.iloc[0], runs.members.final_return
        interval = f"{summary.iqm_low:.1f} to {summary.iqm_high:.1f}"
        succeed = f"{(returns > success).sum()} of 32 above {success}"
        row(env, f"{steps:,}", f"{summary.iqm:.1f}", interval, returns.min(), succeed, str(target))


def untuned():
    """Tasks that had no say in the defaults."""
    header("Task", "Untrained", "`plain`, 30k", "Default, 30k", "Default, 100k")
    for env, params in [
        ("Swimmer-misc", {}),
        ("PointRobot-misc", {}),
        ("PointRobot-misc", {"dense_reward": True}),
    ]:
        shared = {"steps": 30_000, "evals": 1, "eval_episodes": 128, "env_params": params}
        default = dj.Config(**shared)
        plain = dj.Config.preset("plain", **shared)
        configs = default.replace(actor_lr=0), plain, default, default.replace(steps=100_000)
        scores = (dj.sweep(env, c, seeds=16, quiet=True).summary.iqm.iloc[0] for c in configs)
        row(" ".join([env, *params]), *(f"{score:.1f}" for score in scores))


def packages():
    header("Preset", "Workload", "Package", "Ours", "Theirs", "Ratio")
    wide = WIDE._replace(name="one wide", members=1, updates=600)
    for preset, workload in itertools.product(["plain", "td3", "sac"], [SINGLE, wide]):
        ours = workload.rate(engine(workload, workload.config(preset, steps=10**9)))
        for package in ("sbx", "stable_baselines3"):
            command = [
                *PACKAGES,
                package,
                "rate",
                ENV,
                preset,
                *workload[2:5],
                min(workload.updates, 1000),
            ]
            with serving(command) as theirs:
                row(preset, workload.name, package, *take_turns(ours, theirs))


def crossq():
    """One agent on each side, with actors at most 256 wide. SBX's own critics are 1,024 wide."""
    header("Critics' width", "Batch", "Ours", "SBX", "Ratio")
    for width, batch, updates in [(64, 128, 600), (256, 256, 180), (1024, 256, 24)]:
        workload = SINGLE._replace(hidden=width, batch=batch, updates=updates)
        config = workload.config("crossq", steps=10**9, actor_hidden=(min(width, 256),) * 2)
        ours = workload.rate(engine(workload, config))
        with serving([*PACKAGES, "sbx", "rate", ENV, "crossq", *workload[2:6]]) as theirs:
            our_rate, their_rate, ratio = take_turns(ours, theirs)
        row(width, batch, f"{our_rate:.1f}", f"{their_rate:.1f}", ratio)


def rejax():
    """Set REJAX_PYTHON to an interpreter that has it. A small buffer is its best case."""
    if "REJAX_PYTHON" not in os.environ:
        return print("\nrejax is left out, as REJAX_PYTHON is not set.")
    header("Preset", "Buffer", "Ours", "rejax", "Ratio")
    script = [os.environ["REJAX_PYTHON"], Path(__file__).parent / "baselines" / "rejax_family.py"]
    for preset, buffer in itertools.product(["td3", "sac"], [10_000, 100_000]):
        workload = SMALL._replace(buffer=buffer)
        ours = workload.rate(engine(workload, workload.config(preset, steps=10**9)))
        with serving([*script, preset, *workload[1:5], 100]) as theirs:
            row(preset, f"{buffer:,}", *take_turns(ours, theirs))


def family():
    """Each preset at its own sizes."""
    header("Preset", "Steps", "Median", "Worst")
    for preset in ("plain", "d4pg", "sac", "td3", "paper", "large"):
        steps = 40_000 if preset == "paper" else 25_000
        config = dj.Config.preset(preset, steps=steps, evals=1, eval_episodes=128)
        runs = dj.sweep(ENV, config, seeds=8, quiet=True)
        returns = runs.members.final_return
        row(f"`{preset}`", f"{steps:,}", f"{returns.median():.1f}", returns.min())


def cold():
    """Whole processes, from nothing to a result."""
    scores = []

    def ours():
        printed = output(*COMMAND, "train", ENV, "--seeds", 64, "--steps", 10_000)
        scores.append(re.search(r"Final return (\S+)", printed)[1])

    sides = (
        lambda job=job: seconds(job) for job in (ours, lambda: output(*PACKAGES, "sbx", "zoo"))
    )
    ours_seconds, sbx_seconds, ratio = take_turns(*sides, discard=0)
    header("Ours, 64 seeds", "Its IQM", "SBX, one seed", "Ratio", "At most")
    row(f"{ours_seconds:.1f} s", scores[-1], f"{sbx_seconds:.1f} s", ratio, "0.5x")


SECTIONS = {
    f.__name__: f
    for f in (
        throughput,
        between,
        interfaces,
        cost,
        options,
        waiting,
        breadth.breadth,
        breadth.afterwards,
        overhead,
        scale,
        size,
        coverage,
        learning,
        untuned,
        family,
        packages,
        crossq,
        rejax,
        cold,
        accelerators.processes,
        accelerators.bfloat16,
        environments.hopper,
        environments.workers,
        environments.collecting,
        environments.other_tasks,
        environments.mujoco,
        goals_and_pixels.replay_layouts,
        goals_and_pixels.hindsight_cost,
        goals_and_pixels.hindsight_speed,
        goals_and_pixels.parking,
        goals_and_pixels.pixels,
        searching.methods,
        searching.search_time,
        searching.honesty,
        searching.tracking,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"by default all of: {', '.join(SECTIONS)}")
    names = parser.parse_args().sections or SECTIONS
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    devices = jax.local_devices()
    print(f"jax {jax.__version__}, {len(devices)} x {devices[0].device_kind},", end=" ")
    print(f"{cores()} cores")
    for name in names:
        SECTIONS[name]()
