"""Optuna driving SBX's DDPG on Pendulum, over the ranges and sizes of ../search.yaml.

    optuna_sbx.py TRIALS

It prints each trial's seconds. A trial trains as `Config(steps=10_000)` does, with eight
environments and one update for each vector step, and is evaluated once.
"""

import sys
import time
from pathlib import Path

import numpy as np
import optuna
import sbx
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

FILE = yaml.safe_load((Path(__file__).parents[2] / "search.yaml").read_text())


def objective(trial):
    start, values = time.perf_counter(), {}
    for name, given in FILE["space"].items():
        ((kind, ends),) = given.items()
        values[name] = trial.suggest_float(name, *map(float, ends), log=kind == "log_uniform")
    model = sbx.DDPG(
        "MlpPolicy",
        make_vec_env("Pendulum-v1", 8, seed=0),
        learning_rate=values["actor_lr"],
        qf_learning_rate=values["critic_lr"],
        tau=values["tau"],
        gamma=values["gamma"],
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, values["noise_scale"])),
        learning_starts=1000,
        batch_size=128,
        buffer_size=FILE["config"]["steps"],
        n_steps=3,
        policy_kwargs={"net_arch": [64, 64]},
        seed=0,
    )
    model.learn(FILE["config"]["steps"])
    score, _ = evaluate_policy(model, model.get_env(), n_eval_episodes=16)
    print(time.perf_counter() - start, flush=True)
    return score


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optuna.create_study(direction="maximize").optimize(objective, int(sys.argv[1]))
