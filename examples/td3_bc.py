"""TD3+BC (Fujimoto and Gu 2021): offline RL from logged data, with a sweep over its weight."""

import jax
import jax.numpy as jnp

import ddpg_jax as dj

ENV = "Pendulum-v1"
# For your own data, use dj.Transition.of(obs, action, reward, next_obs, terminated).
log = dj.train(ENV, dj.Config(steps=20_000), 0).transitions


def cloning_loss(weights, config, state, batch):
    loss, info = dj.losses.actor_loss(weights, config, state, batch)
    scale = config.extra["alpha"] / jax.lax.stop_gradient(abs(info["value"]).mean())
    cloning = jnp.mean(batch.weight[:, None] * (info["action"] - batch.action) ** 2)
    return scale * loss + cloning, info | {"cloning": cloning}


config = dj.Config.preset("td3", steps=20_000, hidden=(64, 64), normalize_observations=True)
config = config.replace(num_envs=0, actor_loss=cloning_loss)
runs = dj.sweep(ENV, config, {"extra.alpha": [2.5, 10]}, seeds=2, out="runs/td3_bc", data=log)
print(runs.summary)
score = runs.summary.iqm[0]
