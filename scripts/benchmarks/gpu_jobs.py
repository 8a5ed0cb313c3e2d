"""The jobs of gpu_check.py. Each compiles, then returns the function that measures its row.

With JAX_PLATFORMS=cpu they are cut to a size that only shows that they run.
"""

import functools
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from baselines import textbook
from breadth import Drift
from timing import COLD, COMMAND, ENV, compiled, seconds, take_turns
from workloads import SMALL, WIDE, started

import ddpg_jax as dj
from ddpg_jax.population import kernel_choice
from ddpg_jax.population.kernel_trial import Trial

IS_REHEARSAL = os.environ.get("JAX_PLATFORMS") == "cpu"
TESTS = [
    Path(__file__).parents[2] / "tests" / f"{name}.py"
    for name in (
        "backends/test_fused_kernels",
        "backends/test_fused_training",
        "agent/test_gpu_loop",
        "population/test_kernel_choice",
    )
]
CHEETAH = {"num_envs": 128, "batch_size": 512, "updates_per_step": 8, "hidden": (256, 256)}


def the_card(scratch):
    """Held by whatever is busy on the card. XLA's autotuning and our trial are timings too."""
    return filelock.FileLock(scratch / "card.lock")


def share_the_card(scratch):
    for name in ("check", "seconds"):
        setattr(Trial, name, the_card(scratch)(getattr(Trial, name)))


def tests(scratch):
    """They run in their turn, so as to hold up no timing and disturb none."""
    command = [sys.executable, "-m", "pytest", "-q", "--maxprocesses", "8", *TESTS]
    command += ["-k", "cycle"] if IS_REHEARSAL else []

    def verdict():
        ended = subprocess.run(command, capture_output=True, text=True)
        if ended.returncode:
            print(ended.stdout, ended.stderr, file=sys.stderr)
        return ["FAILED: " * bool(ended.returncode) + ended.stdout.strip().splitlines()[-1]]

    return verdict


def resume(scratch):
    """The command with no flags of XLA's, killed after its first checkpoint."""
    steps = "3000" if IS_REHEARSAL else "20000"
    command = [*COMMAND, "train", ENV, "--preset", "d4pg", "--hidden", "64", "64", "--seeds", "4"]
    command += ["--steps", steps, "--checkpoint-seconds", "0.2", "--out"]
    whole, killed = scratch / "whole", scratch / "killed"
    # Each compiles anew, as a kept program would hide a compiler that does not repeat itself.
    quiet = {"env": COLD | {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}, "text": True}
    first = subprocess.run([*command, whole], check=True, capture_output=True, **quiet)
    with subprocess.Popen([*command, killed], stderr=subprocess.DEVNULL, **quiet) as victim:
        while victim.poll() is None and not any(killed.glob("checkpoints/*[0-9]")):
            time.sleep(0.01)
        victim.kill()
    assert victim.returncode == -signal.SIGKILL, "the sweep ended before it could be killed"
    subprocess.run([*command, killed], check=True, capture_output=True, **quiet)
    runs = dj.load(whole), dj.load(killed)
    assert runs[0].curves.equals(runs[1].curves), "the resumed sweep has other scores"
    for member in range(4):
        jax.tree.map(np.testing.assert_array_equal, *(each.policy(member) for each in runs))
    return lambda: [f"the same bits. {training_line(first.stderr)}"]


def training_line(said):
    return re.search(r"Training .*", said)[0]


def prepared(workload, config, env=ENV):
    """A function that starts our side, and why it has the kernels that it has."""
    population, groups, workers = compiled(config, workload.members, env)
    own, device = population.example.config, population.placement.devices[0]
    choice = kernel_choice.choose(population.env, own, population.placement.tile, device)
    note = f"{choice} {choice.tiling or ''}" if choice.reason else "XLA kernels"
    return lambda: workload.rate(started(workload, population, groups, workers)), note


def sized(workload, members):
    """Turns of about a fifth of a second for the baseline, in whole blocks of steps."""
    updates = {1: 1024, 64: 512, 1024: 256}[members] // (4 if workload.hidden > 64 else 1)
    if IS_REHEARSAL:
        members, updates = min(members, 2), 16
    return workload._replace(members=members, buffer=100_000, updates=updates)


def against_baseline(workload, members, target, scratch):
    share_the_card(scratch)
    workload = sized(workload, members)
    ours, note = prepared(workload, workload.config(steps=10**9))
    init, run = textbook.programs(*workload[2:6])
    keys = jax.random.split(jax.random.key(0), workload.members)
    init, run = init.lower(keys).compile(), run.lower(init.eval_shape(keys))
    with the_card(scratch):
        run = run.compile()

    def measure():
        states = [init(keys)]

        def advance():
            states.append(run(states.pop()))
            return states

        return *take_turns(ours(), workload.rate(advance)), target, note

    return measure


def against_xla(preset, scratch):
    """With 17 observations and 6 actions, for which there is no hand-written baseline."""
    share_the_card(scratch)
    config = dj.Config.preset(preset, steps=10**9, warmup_steps=0, buffer_size=20_000)
    workload = sized(WIDE if config.hidden[0] > 64 else SMALL, 1024)
    ours, note = prepared(workload, config, Drift(17, 6))
    on_xla, _ = prepared(workload, config.replace(kernels="xla"), Drift(17, 6))
    return lambda: (*take_turns(ours(), on_xla()), "", f"Against kernels='xla'. {note}")


def cheetah(scratch):
    """Steps a second of one SAC agent, with the same sizes and updates on both sides."""
    from brax.training.agents.sac import networks, train
    from mujoco_playground import registry, wrapper

    share_the_card(scratch)
    sizes = CHEETAH | ({"num_envs": 2, "batch_size": 8} if IS_REHEARSAL else {})
    envs, steps = sizes["num_envs"], 4 if IS_REHEARSAL else 64
    config = dj.Config.preset("sac", **sizes, steps=10**9, warmup_steps=0)
    workload = SMALL._replace(members=1, updates=steps)
    ours, note = prepared(workload, config, "playground:CheetahRun")
    # Brax 0.14 calls this, which JAX has dropped. There is one device.
    jax.device_put_replicated = lambda tree, _: jax.tree.map(lambda x: jnp.asarray(x)[None], tree)
    rates, turns = queue.Queue(), threading.Semaphore(0)

    def after_an_epoch(_step, metrics):
        if "training/sps" in metrics:
            rates.put(float(metrics["training/sps"]))
            turns.acquire()

    def brax():
        try:
            train.train(
                registry.load("CheetahRun", config_overrides={"impl": "jax"}),
                wrap_env_fn=wrapper.wrap_for_brax_training,
                network_factory=functools.partial(
                    networks.make_sac_networks, hidden_layer_sizes=sizes["hidden"]
                ),
                episode_length=steps,  # Its evaluations are not timed, and this keeps them short.
                num_timesteps=(10 * steps + 1) * envs,
                num_evals=11,
                num_eval_envs=1,
                num_envs=envs,
                batch_size=sizes["batch_size"],
                grad_updates_per_step=sizes["updates_per_step"],
                min_replay_size=envs,
                max_replay_size=config.buffer_size,
                progress_fn=after_an_epoch,
            )
        except Exception as error:
            rates.put(error)

    def next_rate():
        if isinstance(rate := rates.get(), Exception):
            raise rate
        return rate

    threading.Thread(target=brax, daemon=True).start()
    next_rate()  # The first epoch compiles.

    def measure():
        own = ours()
        figures = take_turns(lambda: envs * own(), lambda: turns.release() or next_rate())
        return *figures, "", f"Steps a second, against Brax's SAC. {note}"

    return measure


def cold(scratch):
    """The whole command, with empty caches."""
    seeds = 4 if IS_REHEARSAL else 4096
    command = [*COMMAND, "train", ENV, "--seeds", str(seeds), "--steps", "10000", "--out"]

    def measure():
        ended, out = [], scratch / "cold"
        run = functools.partial(subprocess.run, check=True, capture_output=True, text=True)
        taken = seconds(lambda: ended.append(run([*command, out])))
        score, said = dj.load(out).summary.iqm[0], training_line(ended[0].stderr)
        return f"{taken:.0f} s", "", "", "", f"{seeds:,} seeds to an IQM of {score:.0f}. {said}"

    return measure


TARGETS = {1024: ("4x", "2.5x"), 64: ("3x", "2x"), 1: ("2x", "1.3x")}
# In the order of their turns.
JOBS = {
    "resume": resume,
    **{
        f"{workload.name}-{members}": functools.partial(against_baseline, workload, members, target)
        for members, targets in TARGETS.items()
        for workload, target in zip((SMALL, WIDE), targets, strict=True)
    },
    **{f"{name}-17x6": functools.partial(against_xla, name) for name in ("default", "sac")},
    "cheetah": cheetah,
    "tests": tests,
    "cold": cold,
}
# What a job's turn needs, which is kept free for it.
TURN_SECONDS = dict.fromkeys(JOBS, 6) | {"resume": 1, "tests": 80, "cold": 80}
