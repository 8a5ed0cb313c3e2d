"""Kills sweeps and searches at random moments and compares their bits, then trains for long.

python .ci/soak.py [--kills 100] [--steps 10000000]
"""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import ddpg_jax as dj

CONFIG = dj.Config(steps=40_000, hidden=(16, 16), batch_size=16, buffer_size=10_000)
RANGES = {"actor_lr": {"log_uniform": [1e-4, 1e-2]}}
FINALS = {"finalists": 2, "final_seeds": 2, "confirm_seeds": 2}
SWEEPS = {
    "grid": {"space": {"tau": [0.01, 0.1]}, "seeds": 8, "keep_state": True},
    "halving": {"space": RANGES, "search": {"trials": 27, "halving": 3, **FINALS}},
    "pbt": {"space": RANGES, "search": {"method": "pbt", "trials": 8, **FINALS}},
    "optuna": {"space": RANGES, "search": {"method": "optuna", "trials": 9, "batch": 3, **FINALS}},
}


def run(name, out, quiet=True):
    settings = {"out": out, "checkpoint_seconds": 0.02, "quiet": quiet}
    return dj.sweep("Pendulum-v1", CONFIG, **SWEEPS[name], **settings)


def bits(runs):
    every = [runs, *runs.stages.values()]
    policies = [each.policy(member) for each in every for member in each.members.member]
    curves = [each.curves.to_numpy(float) for each in every]
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves((policies, curves))]


def is_killed(name, out, rng):
    """Half of the time in the middle of a write, which a random moment would seldom hit."""
    command = [sys.executable, __file__, "--child", name, out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next((line for line in process.stderr if "Compiled" in line), None)
        time.sleep(rng.uniform(0, 1))
        waits = rng.random() < 0.5
        while waits and process.poll() is None and not has_partial(out):
            pass
        process.kill()
        if process.wait() > 0:
            sys.exit(process.stderr.read())
    return process.returncode != 0


def has_partial(out):
    return any(next(out.glob(f"{where}*.partial"), None) for where in ("", "checkpoints/"))


def kill(count, folder):
    rng, kills = random.Random(0), 0
    expected = {name: bits(run(name, None if name != "grid" else folder / name)) for name in SWEEPS}
    for turn, name in enumerate(itertools.cycle(SWEEPS)):
        out = folder / str(turn)
        while kills < count and is_killed(name, out, rng):
            kills += 1
        if bits(run(name, out)) != expected[name]:
            sys.exit(f"{name} ended in other bits.")
        print(f"{name}: the same bits. {kills} kills so far.", flush=True)
        if kills >= count:
            return


def last(steps):
    """Pendulum's observations are bounded, and its rewards lie between -17 and 0."""
    result = dj.train("Pendulum-v1", dj.Config(steps, eval_episodes=64), 0)
    learner = result.state.agent.learner
    seen, rewards = learner.units.observations, learner.units.rewards
    updates = int(learner.critic.optimizer[0].count)
    print(f"{steps:,} steps, {updates:,} updates, returns {result.returns.round().tolist()}")
    assert (result.steps[-1], seen.count, updates) == (steps, steps, (steps - 1000) // 8)
    assert np.isclose((seen.variance + seen.mean**2)[:2].sum(), 1, atol=0.02)  # cos² + sin²
    assert -17 < rewards.mean < 0 < rewards.variance
    assert (result.diverged, result.metrics["dropped"][-1]) == (False, 0)
    assert result.returns.min() > -250


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=10**7)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        jax.config.update("jax_compilation_cache_dir", str(Path(given.child[1]).parent / "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        run(*given.child, quiet=False)
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        kill(given.kills, Path(scratch))
    last(given.steps)
