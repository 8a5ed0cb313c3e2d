"""A new loss term, whose weight is swept: actions should change little from step to step."""

import jax.numpy as jnp

import ddpg_jax as dj


def roughness(weights, config, state, batch):
    now = dj.losses.choose(config, state, weights, batch.obs).action
    later = dj.losses.choose(config, state, weights, batch.next_obs).action
    return jnp.mean(batch.weight[:, None] * (now - later) ** 2)


def smooth_loss(weights, config, state, batch):
    loss, info = dj.losses.actor_loss(weights, config, state, batch)
    return loss + config.extra["smoothness"] * roughness(weights, config, state, batch), info


def metrics(config, state, batch):
    return {"roughness": roughness(state.actor.weights, config, state, batch)}


config = dj.Config(steps=10_000, actor_loss=smooth_loss, metrics=metrics)
space = {"extra.smoothness": [0, 0.1, 1]}  # All three share one compiled program.
runs = dj.sweep("Pendulum-v1", config, space, seeds=5, out="runs/smooth")

table = runs.members.assign(roughness=runs.curves.groupby("member").roughness.last())
print(table.groupby("extra.smoothness")[["final_return", "roughness"]].median())
score = runs.summary.iqm.max()
