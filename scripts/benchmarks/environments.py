"""The benchmark's sections on physics and host environments."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import jax
import matplotlib
from matplotlib.figure import Figure
from timing import PACKAGES, compiled, header, row, seconds, serving, take_turns

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.cli import sweepfile

ROOT = Path(__file__).parents[2]
# About what DDPG reaches in 1M steps in the TD3 paper, on HalfCheetah, Hopper and Walker2d.
PUBLISHED = 8600, 1860, 3100
ENDLESS = {"steps": 10**9, "buffer_size": 100_000}


def steps_a_second(env, config, members=1, duration=1.5):
    """A function that goes on training on a host environment, as `sweep` does, and times it."""
    population, groups, workers = compiled(config, members, env)
    waves = [population.wave(group) for group in groups]
    for wave in waves:
        wave.train_chunk()  # The evaluation at step 0.

    def turn():
        def work(index):
            wave, first = waves[index], waves[index].step
            while time.perf_counter() < start + duration:
                wave.train_chunk()
            return (wave.step - first) * config.num_envs * len(groups[index])

        with ThreadPoolExecutor(workers) as pool:
            start = time.perf_counter()
            return sum(pool.map(work, range(workers))) / (time.perf_counter() - start)

    return turn


def hopper():
    """One agent with one environment, and one update a step, on every side."""
    header("Preset", "Hidden", "Batch", "Package", "Ours", "Theirs", "Ratio", "Target")
    for preset, hidden, batch in [
        *((x, 256, 256) for x in ("plain", "td3", "sac")),
        ("plain", 64, 128),
    ]:
        sizes = {"hidden": (hidden, hidden), "batch_size": batch, "warmup_steps": 0}
        ours = steps_a_second("gymnasium:Hopper-v4", dj.Config.preset(preset, **sizes, **ENDLESS))
        for package, target in [("sbx", "1.5x"), ("stable_baselines3", "2x")]:
            settings = preset, hidden, batch, ENDLESS["buffer_size"], 500
            with serving([*PACKAGES, package, "rate", "Hopper-v4", *settings]) as theirs:
                row(preset, hidden, batch, package, *take_turns(ours, theirs), target)


class Busy(gymnasium.Wrapper):
    """Pendulum, padded to 1 ms of Python in each step."""

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1", disable_env_checker=True))

    def step(self, action):
        end = time.thread_time() + 1e-3
        result = self.env.step(action)
        while time.thread_time() < end:
            pass
        return result


def serve_busy():
    """Trains on `Busy` with the default `workers`, and prints a rate for each line of input."""
    turn = steps_a_second(Busy, dj.Config(**ENDLESS, warmup_steps=0), duration=3)
    for _ in sys.stdin:
        print(turn(), flush=True)


def workers():
    """Steps a second of one agent whose simulator holds Python's lock, under `taskset`."""
    header("Two cores", "One core", "Ratio", "Target")
    first, second, *_ = sorted(os.sched_getaffinity(0))
    with (
        serving(["taskset", "-c", f"{first},{second}", sys.executable, __file__]) as two,
        serving(["taskset", "-c", first, sys.executable, __file__]) as one,
    ):
        row(*take_turns(two, one), "1.7x")


def collecting():
    """An episode's length of acting, restarting and storing, against stepping and nothing else."""
    header("Task", "Envs", "Ours, ms", "Bare, ms", "Ratio", "With a reset", "At most")
    for name, count in [
        ("playground:CartpoleBalance", 8),
        ("playground:CartpoleBalance", 256),
        ("playground:CheetahRun", 8),
    ]:
        config = dj.Config(**ENDLESS, num_envs=count, warmup_steps=10**8, noise_correlation=None)
        population, (members,), _ = compiled(config, 1, name)
        wave, env = population.wave(members), envs.resolve(name).env.env
        keys = jax.random.split(jax.random.PRNGKey(0), count)
        actions = jax.random.uniform(keys[0], (1000, count, env.action_size), minval=-1)
        reset = jax.jit(jax.vmap(env.reset))

        @jax.jit
        def bare(state, actions, env=env):
            return jax.lax.scan(lambda now, a: (jax.vmap(env.step)(now, a), None), state, actions)[
                0
            ]

        def milliseconds(function, *args):
            return lambda: 1000 * seconds(lambda: function(*args))

        sides = milliseconds(wave.advance, 1000), milliseconds(bare, reset(keys), actions)
        ours, theirs, ratio = take_turns(*sides)
        with_reset = ours / (theirs + milliseconds(reset, keys)())
        row(name, count, ours, theirs, ratio, f"{with_reset:.2f}x", "1.15x")


def other_tasks():
    """`Config()` with only `steps` changed, on discrete actions and on physics."""
    header("Task", "Steps", "Seeds", "Untrained", "IQM", "Worst", "Target")
    for env, steps, seeds, target in [
        ("CartPole-v1", 100_000, 16, "475"),
        ("playground:CartpoleBalance", 200_000, 8, "950"),
        ("Acrobot-v1", 100_000, 8, ""),
        ("Catch-bsuite", 100_000, 8, ""),
        ("playground:CartpoleSwingup", 200_000, 4, ""),
        ("brax:inverted_pendulum", 100_000, 4, ""),
        ("gymnasium:InvertedDoublePendulum-v5", 100_000, 4, ""),
        ("gymnasium:FrozenLake-v1", 100_000, 4, ""),
        ("dm_control:reacher-easy", 200_000, 4, ""),
    ]:
        config = dj.Config(steps, evals=1, eval_episodes=32)
        runs = dj.sweep(env, config, seeds=seeds, quiet=True)
        untrained = dj.learner.policy(config, dj.learner.init(config, 0, *dj.specs_of(env)))
        scores = dj.evaluate(env, untrained, 16).mean(), runs.summary.iqm[0], runs.scores.min()
        row(env, f"{steps:,}", seeds, *(f"{score:.4g}" for score in scores), target)


def mujoco():
    """Trains in runs/mujoco, from which it goes on if stopped, and draws docs/mujoco.svg."""
    arguments = sweepfile.read(ROOT / "examples" / "mujoco.yaml")
    runs = dj.sweep(**arguments, out=ROOT / "runs" / "mujoco")
    figure = Figure((9, 2.8), layout="constrained")
    header("Task", "Mean", "Each seed", "Target")
    for plot, env, target in zip(figure.subplots(1, 3), runs.plan.envs, PUBLISHED, strict=True):
        returns = runs.curves[runs.curves.env == env].pivot(
            index="step", columns="seed", values="return"
        )
        plot.plot(returns.index / 1000, returns, color="#0072b2", alpha=0.3, linewidth=1)
        plot.plot(returns.index / 1000, returns.mean(axis=1), color="#0072b2", linewidth=2)
        plot.axhline(target, color="#d55e00", linestyle="--", linewidth=1)
        plot.set(title=(name := env.partition(":")[2]), xlabel="thousands of steps", ylim=0)
        final = returns.iloc[-1]
        row(name, float(final.mean()), "; ".join(f"{x:,.0f}" for x in final), f"{target:,}")
    figure.axes[0].set_ylabel("return")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ddpg-jax"}):
        figure.savefig(
            ROOT / "docs" / "mujoco.svg",
            metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]),
        )


if __name__ == "__main__":
    serve_busy()
