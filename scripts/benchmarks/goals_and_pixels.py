"""The benchmark's sections on replay's layouts, hindsight and images."""

import functools
import runpy
import time

import jax.numpy as jnp
import numpy as np
from breadth import Drift
from environments import ENDLESS, ROOT, steps_a_second
from timing import PACKAGES, compiled, header, row, seconds, serving, take_turns
from workloads import SINGLE, started

import ddpg_jax as dj

PARKING, MAZE = "highway_env:parking-v0", "gymnasium_robotics:PointMaze_UMaze-v3"
SIZES = (64, 128), (256, 256)


class DriftToGoal(Drift):
    """With the sizes of FetchReach."""

    def observation_spec(self, params):
        sizes = {"observation": self.size, "achieved_goal": 3, "desired_goal": 3}
        return {key: dj.BoundedArraySpec((n,), np.float32) for key, n in sizes.items()}

    def reset(self, key, params):
        obs, state = super().reset(key, params)
        return self.with_goals(obs), state

    def step(self, key, state, action, params):
        step = super().step(key, state, action, params)
        return step._replace(obs=self.with_goals(step.obs))

    def with_goals(self, obs):
        return {"observation": obs, "achieved_goal": obs[:3], "desired_goal": jnp.ones(3)}


def sparse_reward(achieved, desired):
    return -jnp.float32(jnp.linalg.norm(achieved - desired) > 0.05)


def sac(hidden, batch):
    sizes = {"hidden": (hidden, hidden), "batch_size": batch}
    return dj.Config.preset("sac", **sizes, **ENDLESS, warmup_steps=0)


def update_seconds(env, config, updates):
    advance = started(SINGLE._replace(updates=updates), *compiled(config, 1, env))
    return lambda: 1e6 * seconds(advance) / updates


def replay_layouts():
    """A step and its update with each frame stored once, against packed rows."""
    header("Observation", "Preset", "Once, us", "Packed, us", "Ratio")
    for size in (17, 376):
        for preset in ("default", "plain"):
            config = dj.Config.preset(preset, steps=10**9, buffer_size=10**6, warmup_steps=0)
            sides = (config.replace(mean_episode_length=x) for x in (None, 1))
            times = [update_seconds(Drift(size, 6), x, 60_000 // (size + 10)) for x in sides]
            row(size, preset, *take_turns(*times))


def hindsight_cost():
    """The time of a step and its update with hindsight, against that without."""
    header("Task", "Preset", "With, us", "Without, us", "Ratio", "At most")
    for preset, updates in [("default", 3000), ("plain", 3000), ("sac", 150)]:
        config = dj.Config.preset(preset, **ENDLESS, warmup_steps=0)
        sides = config.replace(hindsight=0.8, goal_reward=sparse_reward), config
        times = [update_seconds(DriftToGoal(10), x, updates) for x in sides]
        row("In JAX", preset, *take_turns(*times), "1.3x")
    for hidden, batch in SIZES:
        config = sac(hidden, batch)
        rates = [
            steps_a_second(f"gymnasium:{MAZE}", config.replace(hindsight=x)) for x in (0.8, None)
        ]
        times = [lambda rate=rate, n=config.num_envs: 1e6 * n / rate() for rate in rates]
        row("PointMaze", f"sac, {hidden} wide", *take_turns(*times), "1.3x")


def hindsight_speed():
    """SAC with one environment and one update a step, against Stable-Baselines3's."""
    header("Task", "Hidden", "Batch", "Ours", "Theirs", "Ratio", "Target")
    for name in (MAZE, PARKING):
        for hidden, batch in SIZES:
            ours = steps_a_second(f"gymnasium:{name}", sac(hidden, batch).replace(hindsight=0.8))
            command = [*PACKAGES, "stable_baselines3", "hindsight", name, hidden, batch, 50]
            with serving(command) as theirs:
                row(name.partition(":")[2], hidden, batch, *take_turns(ours, theirs), "3x")


def parking():
    """examples/parking.py, which prints its own score."""
    runpy.run_path(str(ROOT / "examples" / "parking.py"))


def pixels():
    """examples/pixels.py, scored on 100 fresh episodes."""
    example, start = runpy.run_path(str(ROOT / "examples" / "pixels.py")), time.perf_counter()
    runs = dj.sweep(example["env"], example["config"], seeds=2, quiet=True)
    taken, score = time.perf_counter() - start, functools.partial(dj.evaluate, example["env"])
    header("Seed", "Return", "Seconds, for all")
    for member in runs.members.index:
        row(member, float(score(runs.policy(member)).mean()), taken)
