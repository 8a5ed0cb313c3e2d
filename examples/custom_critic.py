"""A custom critic: any flax module from a batch of observations and actions to their values."""

import flax.linen as nn
import jax.numpy as jnp

import ddpg_jax as dj


class FourierCritic(nn.Module):
    """Its first layer gives learned sines and cosines."""

    width: int = 64

    @nn.compact
    def __call__(self, obs, action):
        angles = nn.Dense(self.width // 2)(jnp.concatenate([obs, action], -1))
        x = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        x = nn.relu(nn.LayerNorm()(nn.Dense(self.width)(x)))
        return nn.Dense(1)(x)


config = dj.Config(steps=15_000, critic=FourierCritic(), critics=2)
runs = dj.sweep("Pendulum-v1", config, seeds=4, out="runs/fourier")
score = runs.summary.iqm[0]
print(f"Final return: {score:.0f}")
