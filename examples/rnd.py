"""Random network distillation (Burda et al. 2019): a reward for states that are new."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import ddpg_jax as dj

NETWORK = nn.Sequential((nn.Dense(64), jnp.sin, nn.Dense(16)))


def init_state(key, config, state):
    obs = jnp.zeros((1, state.observations.size))
    fixed, predictor = (NETWORK.init(key, obs) for key in jax.random.split(key))
    return {"fixed": fixed, "predictor": dj.learner.Network.of(config, predictor)}


def novelty(predictor, state, obs):
    return ((NETWORK.apply(predictor, obs) - NETWORK.apply(state.extra["fixed"], obs)) ** 2).mean(1)


def curious_loss(weights, config, state, batch):
    bonus = novelty(state.extra["predictor"].weights, state, batch.next_obs)
    batch = batch._replace(reward=batch.reward + config.extra["curiosity"] * bonus)
    loss, info = dj.losses.critic_loss(weights, config, state, batch)
    return loss, info | {"novelty": bonus.mean()}


def distil(config, state, batch):
    loss = lambda weights: novelty(weights, state, batch.next_obs).mean()
    predictor, _ = dj.learner.minimize(config, loss, state.extra["predictor"], lr=1e-3)
    return state.replace(extra=state.extra | {"predictor": predictor})


config = dj.Config(init_state=init_state, critic_loss=curious_loss, after_update=distil)
config = config.replace(noise_correlation=None, noise_scale=0.3)  # Too little to reach the goal.
runs = dj.sweep("MountainCarContinuous-v0", config, {"extra.curiosity": [0, 30]}, 4, "runs/rnd")
print(runs.summary)
score = runs.summary.iqm[1]
