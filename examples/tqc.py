"""Truncated quantile critics (Kuznetsov et al. 2020), whose outputs are `[batch, 25]`."""

import jax.numpy as jnp
import optax

import ddpg_jax as dj

LEVELS = (jnp.arange(25.0) + 0.5) / 25


def quantile_loss(weights, config, state, batch):
    action, log_prob = dj.losses.next_action(config, state, batch)
    pooled = jnp.hstack(dj.losses.outputs(config, state.critic.target, batch.next_obs, action))
    kept = jnp.sort(pooled)[:, : pooled.shape[1] - config.extra["drop"] * config.critics]
    soft = kept - dj.losses.temperature(config, state) * log_prob[:, None]
    target = batch.reward[:, None] + batch.discount[:, None] * soft
    quantiles = jnp.stack(dj.losses.outputs(config, weights, batch.obs, batch.action), 1)
    error = target[:, None, None, :] - quantiles[..., None]
    slope = jnp.where(error < 0, 1 - LEVELS[None, None, :, None], LEVELS[None, None, :, None])
    loss = (slope * optax.huber_loss(error)).mean((1, 2, 3))
    return jnp.mean(batch.weight * loss), {"spread": quantiles.std(-1).mean()}


def actor_loss(weights, config, state, batch):
    choice = dj.losses.choose(config, state, weights, batch.obs, batch.noise[1])
    q = jnp.hstack(dj.losses.outputs(config, state.critic.weights, batch.obs, choice.action))
    loss = dj.losses.temperature(config, state) * choice.log_prob - q.mean(1)
    return jnp.mean(batch.weight * loss), {"log_prob": choice.log_prob}


config = dj.Config.preset("sac", steps=10_000, hidden=(64, 64), batch_size=64, tau=0.02)
config = config.replace(critic=dj.networks.Critic(atoms=25), actor_lr=1e-3, critic_lr=2e-3)
config = config.replace(critic_loss=quantile_loss, actor_loss=actor_loss, extra={"drop": 2})
runs = dj.sweep("Pendulum-v1", config, seeds=4, out="runs/tqc")
score = runs.summary.iqm[0]
print(f"Final return: {score:.0f}. Spread of the quantiles: {runs.curves.spread.iloc[-1]:.2f}")
