"""TD7's encoder (Fujimoto et al. 2023) learns the dynamics, and the critic reads a slow copy."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import ddpg_jax as dj


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, obs, action):
        z = jax.nn.standardize(nn.Dense(16)(nn.elu(nn.Dense(64)(obs))))
        return z, nn.Dense(16)(nn.elu(nn.Dense(64)(jnp.hstack([z, action]))))


class Critic(nn.Module):
    @nn.compact
    def __call__(self, obs, action):
        new = lambda: ENCODER.init(self.make_rng("params"), obs, action)  # noqa: E731
        embeddings = ENCODER.apply(self.variable("fixed", "encoder", new).value, obs, action)
        return dj.networks.Critic(layer_norm=True)(jnp.hstack([obs, *embeddings]), action)


def init_state(key, config, state):
    return dj.learner.Network.of(config, state.critic.weights[0]["fixed"]["encoder"], True)


def update(config, state, batch, step):
    def loss(weights, b=dj.learner.normalize(config, state, batch)):
        target = ENCODER.apply(state.extra.weights, b.next_obs, b.action)[0]
        return jnp.mean((ENCODER.apply(weights, b.obs, b.action)[1] - target) ** 2)

    encoder, _ = dj.learner.minimize(config, loss, state.extra, lr=1e-3, tau=0.004)
    weights = tuple(x | {"fixed": {"encoder": encoder.target}} for x in state.critic.weights)
    state = state.replace(extra=encoder, critic=state.critic.replace(weights=weights))
    return dj.learner.update(config, state, batch, step)


ENCODER = Encoder()
config = dj.Config(steps=15_000, critic=Critic(), init_state=init_state, update=update)
score = dj.sweep("Pendulum-v1", config, seeds=4, out="runs/td7").summary.iqm[0]
