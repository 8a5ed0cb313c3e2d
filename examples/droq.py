"""DroQ (Hiraoka et al. 2022): SAC at a high replay ratio, with dropout in its critics."""

import flax.linen as nn
import jax.numpy as jnp

import ddpg_jax as dj


class DropoutCritic(nn.Module):
    """Dropout is always on, in the targets and the actor's loss too. Each update has new masks."""

    @nn.compact
    def __call__(self, obs, action):
        x = jnp.concatenate([obs, action], -1)
        for _ in range(2):
            x = nn.Dropout(0.01, deterministic=False)(nn.Dense(64)(x))
            x = nn.relu(nn.LayerNorm()(x))
        return nn.Dense(1)(x)


config = dj.Config.preset("sac", steps=4_000, hidden=(64, 64), batch_size=64, actor_lr=1e-3)
config = config.replace(critic=DropoutCritic(), actor_reduction="mean", warmup_steps=400)
# The actor and the targets move once in ten updates, so the targets move ten times as far.
config = config.replace(updates_per_step=10, policy_delay=10, tau=0.05, critic_lr=1e-3)
runs = dj.sweep("Pendulum-v1", config, seeds=4, out="runs/droq")
score = runs.summary.iqm[0]
print(f"Final return: {score:.0f}")
