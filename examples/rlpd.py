"""RLPD (Ball et al. 2023): half of each batch is logged data, and targets use a few critics."""

import jax
import jax.numpy as jnp

import ddpg_jax as dj

ENV = "Pendulum-v1"
log = dj.train(ENV, dj.Config(steps=16_000), 0).transitions  # Or data="minari:ID".


def subset_loss(weights, config, state, batch):
    action, log_prob = dj.losses.next_action(config, state, batch)
    values = jnp.stack(dj.losses.outputs(config, state.critic.target, batch.next_obs, action))
    # A shape needs a static number, and so "subset" is one.
    subset = jax.random.choice(batch.key, values, (config.extra["subset"],), replace=False)
    soft = subset.min(0) - dj.losses.temperature(config, state) * log_prob
    target = batch.reward + batch.discount * soft
    q = jnp.stack(dj.losses.outputs(config, weights, batch.obs, batch.action), 1)
    return jnp.mean(batch.weight[:, None] * (q - target[:, None]) ** 2)


config = dj.Config.preset("sac", steps=2_000, warmup_steps=100, hidden=(64, 64), batch_size=64)
config = config.replace(architecture="layer_norm", critics=5, actor_reduction="mean")
config = config.replace(updates_per_step=4, actor_lr=1e-3, critic_lr=1e-3, tau=0.02)
config = config.replace(critic_loss=subset_loss, extra={"subset": 2}, data_share=0.5)
runs = dj.sweep(ENV, config, seeds=4, out="runs/rlpd", data=log)
score = runs.summary.iqm[0]
print(f"Final return: {score:.0f}")
