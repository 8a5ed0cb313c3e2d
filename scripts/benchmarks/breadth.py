"""The benchmark's section on sizes that nothing was tuned to, through each interface."""

import dataclasses
import functools
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from timing import COMMAND, ENV, header, output, row, seconds
from workloads import matmul_peak

import ddpg_jax as dj
from ddpg_jax.config.presets import PRESETS
from ddpg_jax.results import report

# Each timed call would take this long at its limit.
IDEAL_SECONDS = 0.8


@dataclasses.dataclass
class Drift(dj.Environment):
    """Next to no work of its own, with an observation of any size."""

    size: int
    actions: int = 4

    def observation_spec(self, params):
        return dj.BoundedArraySpec((self.size,), np.float32)

    def action_spec(self, params):
        return dj.BoundedArraySpec((self.actions,), np.float32, -1, 1)

    def time_limit(self, params):
        return 100

    def reset(self, key, params):
        return (obs := jnp.sin(jnp.arange(self.size) + jax.random.normal(key))), obs

    def step(self, key, obs, action, params):
        obs = 0.9 * jnp.roll(obs, 1) + 0.1 * action.sum()
        return dj.Step(obs, obs, -abs(obs[0]), False)


DRIFT = Drift(400)
# A name, an environment, a preset, its changes and a count of members.
CASES = [
    *(("Pendulum", ENV, "default", {}, count) for count in (1, 3, 100, 3000)),
    ("1 environment", ENV, "default", {"num_envs": 1}, 2),
    ("1,024 environments", ENV, "default", {"num_envs": 1024}, 2),
    *(("400 observed numbers", "breadth:DRIFT", "default", {}, count) for count in (1, 4)),
    *((f"`{name}`", ENV, name, {}, 2) for name in PRESETS if name != "default"),
    *(("Hopper, on the host", "gymnasium:Hopper-v5", "default", {}, count) for count in (1, 4)),
    ("CartPole, on the host", "gymnasium:CartPole-v1", "default", {}, 1),
]


def flops_of_a_step(env, config):
    """XLA's count for one update and for acting."""
    state, rows = dj.learner.init(config, 0, *dj.specs_of(env)), config.batch_size
    obs, action = (
        np.zeros((rows, x.size), np.float32) for x in (state.observations, state.actions)
    )
    ones, numbers = np.ones(rows, np.float32), config.replace(policy_delay=1).as_arrays()
    batch = dj.Batch(obs, action, ones, ones, obs, ones, noise=np.stack([action, action]))

    def flops(function, *args):
        return jax.jit(function).lower(*args).cost_analysis()["flops"]

    gradient = jax.grad(dj.learner.critic_loss, has_aux=True)
    critic = flops(gradient, state.critic.weights, numbers, state, batch)
    actor = flops(dj.learner.update, numbers, state, batch) - critic
    acting = flops(dj.learner.behaviour_action, numbers, state, obs) * config.num_envs / rows
    return critic + actor / config.policy_delay + acting


def bare_steps_a_second(name):
    env = gymnasium.make(name)
    actions = [env.action_space.sample() for _ in range(5000)]
    env.reset(seed=0)

    def step_all():
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    return len(actions) / median_seconds(step_all)


def median_seconds(job):
    job()
    return statistics.median(seconds(job) for _ in range(3))


def breadth():
    """Whole calls, with set-up and one evaluation. The command's rate is the one that it prints."""
    peak = matmul_peak()
    header("Case", "Members", "Updates each", "`train`", "`sweep`", "Command", "Limit", "Best")
    for case in CASES:
        row(case[0], f"{case[-1]:,}", *rates(peak, *case[1:]))
        jax.clear_caches()


def rates(peak, env, preset, changes, count):
    """Several members of `train` are under `jit` and `vmap`, which no host environment takes."""
    config, is_hosted = dj.Config.preset(preset, **changes), env.startswith("gymnasium:")
    limit = peak / flops_of_a_step(env, config)
    if is_hosted:  # Simulators take turns, as they hold Python's lock.
        limit = 1 / (1 / limit + config.num_envs / bare_steps_a_second(env.partition(":")[2]))
        changes = changes | {"eval_episodes": 1}  # The usual 16 could outlast so short a run.
    updates = max(int(IDEAL_SECONDS * limit / count), 20)
    changes = changes | {"steps": updates * config.num_envs, "evals": 1, "warmup_steps": 0}
    config = config.replace(**changes)

    def rate(job):
        return count * updates / median_seconds(job)

    def train(seed):
        return dj.train(env, config, seed).returns

    mapped, trained = jax.jit(jax.vmap(train)), 0.0
    if count == 1 or not is_hosted:
        trained = rate(lambda: train(0) if count == 1 else mapped(np.arange(count)))
    swept = rate(lambda: dj.sweep(env, config, seeds=count, quiet=True))
    flags = [word for name, x in changes.items() for word in (f"--{name}", x)]
    command = *COMMAND, "train", env, "--preset", preset, "--seeds", count, *flags
    printed = output(*command, PYTHONPATH=str(Path(__file__).parent))
    commanded = float(re.search(r"([\d,]+) a second", printed)[1].replace(",", ""))
    best = max(trained, swept, commanded) / limit
    return f"{updates:,}", trained or "", swept, commanded, limit, f"{best:.0%}"


def afterwards():
    """In a process that has done it before, and as a whole command with its programs cached."""
    header("Task", "Members", "In Python, s", "Command, s")
    for count in (3, 3000):
        with tempfile.TemporaryDirectory() as scratch:
            cached = {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": scratch}
            for name, call, words in tasks(Path(scratch), count):
                command = functools.partial(output, *COMMAND, *words, **cached)
                whole = f"{median_seconds(command):.1f}" if words else ""
                row(name, f"{count:,}", f"{median_seconds(call):.2f}", whole)
    bare = median_seconds(lambda: output(sys.executable, "-c", "import jax, flax.linen, optax"))
    row("Importing jax, flax and optax", "", "", f"{bare:.1f}")


def tasks(scratch, count):
    """Each one's name, call and command. The folder is stopped half-way, and then finished."""
    out, stopped, file = scratch / "whole", scratch / "stopped", scratch / "a.onnx"

    def sweep(folder, **options):
        config = dj.Config(steps=100 if count > 100 else 100_000)
        return dj.sweep(ENV, config, seeds=count, out=folder, quiet=True, **options)

    def resume():
        shutil.rmtree(copy := scratch / "copy", ignore_errors=True)
        sweep(shutil.copytree(stopped, copy), callback=lambda x: x["step"] > 0)

    steps = sweep(out).best.steps
    sweep(stopped, callback=lambda x: x["member"] >= count // 2 and x["step"] >= steps // 2)
    again = "train", ENV, "--steps", steps, "--seeds", count, "--out", out
    return [
        ("Resume, train a moment, save and report", resume, ""),
        ("Repeat a finished sweep", lambda: sweep(out), again),
        ("Load", lambda: dj.load(out).summary, ""),
        ("Report", lambda: report.write(dj.load(out), out), ["report", out]),
        ("Export", lambda: dj.export(dj.load(out).policy(1), file), ["export", out, "--out", file]),
    ]
