"""One SBX or Stable-Baselines3 agent on a Gymnasium environment.

    stable_baselines.py PACKAGE rate ENV PRESET HIDDEN BATCH CAPACITY UPDATES
    stable_baselines.py PACKAGE zoo
    stable_baselines.py PACKAGE hindsight ENV HIDDEN BATCH STEPS

PACKAGE is `sbx` or `stable_baselines3`. `rate` prints updates a second for each line of its input,
and `zoo` the return of the RL Zoo's DDPG recipe on Pendulum. `hindsight` prints steps a second
as `rate` does, for SAC with `HerReplayBuffer`.
"""

import importlib
import sys
import time

import gymnasium
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise


def agent(package, env, hidden, preset="plain", policy="MlpPolicy", **settings):
    if preset not in ("sac", "crossq"):
        shape = gymnasium.make(env).action_space.shape
        settings["action_noise"] = NormalActionNoise(np.zeros(shape), np.full(shape, 0.1))
    name = {"plain": "DDPG", "crossq": "CrossQ"}.get(preset, preset.upper())
    if preset == "crossq":
        hidden = {"pi": [min(width, 256) for width in hidden], "qf": hidden}
    return getattr(importlib.import_module(package), name)(
        policy,
        env,
        learning_rate=1e-3,
        policy_kwargs={"net_arch": hidden},
        seed=0,
        **settings,
    )


def rate(package, env, preset, *sizes):
    hidden, batch, capacity, updates = map(int, sizes)
    model = agent(
        package,
        env,
        [hidden] * 2,
        preset,
        batch_size=batch,
        buffer_size=capacity,
        learning_starts=1,
    )
    serve(model, updates)


def hindsight(package, env, *sizes):
    hidden, batch, steps = map(int, sizes)
    settings = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 100_000, "batch_size": batch}
    # It can sample only finished episodes.
    model = agent(
        package, env, [hidden] * 2, "sac", "MultiInputPolicy", learning_starts=600, **settings
    )
    model.learn(600)
    serve(model, steps)


def serve(model, steps):
    for _ in sys.stdin:
        start = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        print(steps / (time.perf_counter() - start), flush=True)


def zoo(package):
    # Updating once an episode is the faster of the two schedules that the Zoo has published.
    schedule = {"learning_starts": 10_000, "train_freq": (1, "episode"), "gradient_steps": -1}
    model = agent(package, "Pendulum-v1", [400, 300], gamma=0.98, buffer_size=200_000, **schedule)
    model.learn(20_000)
    print(evaluate_policy(model, model.get_env(), n_eval_episodes=10)[0])


if __name__ == "__main__":
    package, job, *arguments = sys.argv[1:]
    {"rate": rate, "hindsight": hindsight, "zoo": zoo}[job](package, *arguments)
