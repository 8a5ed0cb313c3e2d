"""The benchmark's sections on search and trackers."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from timing import COMMAND, ENV, header, output, row, seconds, take_turns

import ddpg_jax as dj
from ddpg_jax.backends.devices import cores
from ddpg_jax.cli import sweepfile
from ddpg_jax.results import stats
from ddpg_jax.runs.search_spec import Search

FILE = Path(__file__).parent / "search.yaml"
TASKS = {ENV: 10_000, "Reacher-misc": 10_000, "MountainCarContinuous-v0": 10_000}
SEARCH_SEEDS = 3
FINALS = {"finalists": 4, "final_seeds": 4}


def methods():
    """Each winner is scored on the same fresh seeds, whose updates are not counted."""
    arguments = sweepfile.read(FILE)
    searches = {
        "Random, 256": {"method": "random", "trials": 256, "finalists": 1},
        "Random, 64": {"method": "random", "trials": 64, "finalists": 1},
        "Sobol, 48, finals": {"method": "sobol", "trials": 48, **FINALS},
        "Halving, 160, finals": arguments["search"],
        "Optuna, 48, finals": {"method": "optuna", "trials": 48, "batch": 8, **FINALS},
        "Population, 48, finals": {"method": "pbt", "trials": 48, **FINALS},
    }
    for env, steps in TASKS.items():
        header(env, "Updates", "Fresh seeds", "For each search seed", "In the search")
        baseline = None
        for name, search in searches.items():
            found = [
                dj.sweep(
                    env,
                    {"steps": steps},
                    arguments["space"],
                    search=search | {"seed": seed},
                    quiet=True,
                )
                for seed in range(SEARCH_SEEDS)
            ]
            parts = [(runs, runs.stages.get("finalists")) for runs in found]
            updates = sum(each.cost.updates for both in parts for each in both if each)
            baseline = baseline or updates
            fresh, claimed = np.transpose(
                [(x.confirmed.iqm, x.confirmed.search_iqm) for x in found]
            )
            each = ", ".join(f"{score:.1f}" for score in fresh)
            row(
                name,
                f"{updates / baseline:.0%}",
                f"{fresh.mean():.1f}",
                each,
                f"{claimed.mean():.1f}",
            )


def search_time():
    """Our whole command, cold, against a sample of SBX's trials scaled to as many steps."""
    script, workers, steps = (
        Path(__file__).parent / "baselines" / "optuna_sbx.py",
        cores(),
        [],
    )

    def ours():
        with tempfile.TemporaryDirectory() as out:
            taken = seconds(lambda: output(*COMMAND, "sweep", FILE, "--out", out))
            every = (runs := dj.load(out)), *runs.stages.values()
            steps.append(sum(each.curves.groupby("member").step.max().sum() for each in every))
        return taken

    def theirs():
        """A process on each core, without its start and its first trial."""
        with ThreadPoolExecutor(workers) as pool:
            printed = pool.map(
                lambda _: output(sys.executable, script, 4).split()[1:], range(workers)
            )
            return np.float64(list(printed)).mean() / workers * steps[0] / TASKS[ENV]

    ours()
    sbx_seconds, our_seconds, ratio = take_turns(theirs, ours, discard=0)
    header("Steps", "Ours, s", "Optuna and SBX, s", "Ratio", "Target")
    row(f"{steps[0]:,}", f"{our_seconds:.1f}", sbx_seconds, ratio, "10x")


def honesty():
    """4,000 simulated searches of 64 trials, with the default finals and a luck of deviation 1."""
    rng, search = np.random.default_rng(0), Search.of({}, {})
    header("Luck", "Spread of truths", "Naive best", "Best finalist", "Confirmed", "Coverage")
    for name, luck in [
        ("Normal", lambda size: rng.normal(size=size)),
        ("Log-normal", lambda size: -rng.lognormal(size=size) / 2.16),
        ("10% fail", lambda size: np.where(rng.random(size) < 0.1, -np.inf, rng.normal(size=size))),
    ]:
        centre = stats.interquartile_mean(luck(10**6))
        for spread in (0, 1):
            errors, covered = [], []
            for truth in spread * rng.normal(size=(4000, 64)):
                first = truth[:, None, None] + luck((64, 1, 1))
                best = stats.ranking(first)[: search.finalists]
                second = truth[best, None, None] + luck((len(best), 1, search.final_seeds))
                winner = stats.ranking(second)[0]
                third = truth[best[winner]] + luck((1, search.confirm_seeds))
                claims = first[best[0]], second[winner], third
                scores = [stats.interquartile_mean(each.ravel()) for each in claims]
                errors.append(np.subtract(scores, truth[best[[0, winner, winner]]] + centre))
                low, high = stats.confidence_interval(third)
                covered.append(low <= truth[best[winner]] + centre <= high)
            biases = np.mean(errors, 0, where=np.isfinite(errors))
            row(name, spread, *(f"{bias:+.2f}" for bias in biases), f"{np.mean(covered):.1%}")


def tracking():
    """Whole sweeps with a folder. Members are short, so that there is much to log for the work."""

    def swept(is_logged):
        with tempfile.TemporaryDirectory() as out:
            board = Path(out, "board") if is_logged else None
            settings = {"seeds": 1000, "out": out, "tensorboard": board, "quiet": True}
            return seconds(lambda: dj.sweep(ENV, dj.Config(steps=2000), **settings))

    dj.sweep(ENV, dj.Config(steps=2000), seeds=4, quiet=True)
    logged, plain, ratio = take_turns(lambda: swept(True), lambda: swept(False), discard=0)
    header("1,000 members with TensorBoard, s", "Without, s", "Ratio", "At most")
    row(f"{logged:.1f}", f"{plain:.1f}", ratio, "1.1x")
