"""TD7's encoder (Fujimoto et al. 2023) learns the dynamics, and the critic reads a slow copy."""

import flax.linen as nn
import jax.numpy as jnp

import ddpg_jax as dj


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, obs, action):
        z = nn.standardize(nn.Dense(16)(nn.elu(nn.Dense(64)(obs))))
        return z, nn.Dense(16)(nn.elu(nn.Dense(64)(jnp.hstack([z, action]))))


class Critic(nn.Module):
    @nn.compact
    def __call__(self, obs, action):
        encoder = Encoder(parent=None)  # Its weights are in a collection that is not trained.
        new = lambda: encoder.init(self.make_rng("params"), obs, action)
        embeddings = encoder.apply(self.variable("fixed", "encoder", new).value, obs, action)
        return dj.networks.Critic(layer_norm=True)(jnp.hstack([obs, *embeddings]), action)


def init_state(key, config, state):
    return dj.learner.Network.of(config, state.critic.weights[0]["fixed"]["encoder"], True)


def train_encoder(config, state, batch):
    next_z, _ = Encoder().apply(state.extra.weights, batch.next_obs, batch.action)
    loss = lambda x: jnp.mean((Encoder().apply(x, batch.obs, batch.action)[1] - next_z) ** 2)
    encoder, _ = dj.learner.minimize(config, loss, state.extra, lr=1e-3, tau=0.004)
    weights = tuple(x | {"fixed": {"encoder": encoder.target}} for x in state.critic.weights)
    return state.replace(extra=encoder, critic=state.critic.replace(weights=weights))


config = dj.Config(15_000, critic=Critic(), init_state=init_state, after_update=train_encoder)
score = dj.sweep("Pendulum-v1", config, seeds=4, out="runs/td7").summary.iqm[0]
print(f"Final return: {score:.0f}")
