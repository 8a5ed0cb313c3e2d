"""One SBX or Stable-Baselines3 DDPG agent on Gymnasium's Pendulum. Prints one number.

    stable_baselines.py PACKAGE rate HIDDEN BATCH CAPACITY UPDATES   updates a second
    stable_baselines.py PACKAGE zoo                                  return of the RL Zoo recipe

PACKAGE is `sbx` or `stable_baselines3`.
"""

import importlib
import sys
import time

import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise


def agent(package, hidden, **settings):
    return importlib.import_module(package).DDPG(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=1e-3,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        policy_kwargs={"net_arch": hidden},
        seed=0,
        **settings,
    )


def rate(package, hidden, batch, capacity, updates):
    model = agent(package, [hidden] * 2, batch_size=batch, buffer_size=capacity, learning_starts=1)
    model.learn(50)  # Compiles.
    start = time.perf_counter()
    model.learn(updates, reset_num_timesteps=False)
    return updates / (time.perf_counter() - start)


def zoo(package):
    # Updating once an episode is the faster of the two schedules that the Zoo has published.
    schedule = {"learning_starts": 10_000, "train_freq": (1, "episode"), "gradient_steps": -1}
    model = agent(package, [400, 300], gamma=0.98, buffer_size=200_000, **schedule)
    model.learn(20_000)
    return evaluate_policy(model, model.get_env(), n_eval_episodes=10)[0]


if __name__ == "__main__":
    package, job, *sizes = sys.argv[1:]
    print({"rate": rate, "zoo": zoo}[job](package, *map(int, sizes)))
