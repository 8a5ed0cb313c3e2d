"""TD3+BC (Fujimoto and Gu 2021): offline RL from logged data, in a custom training loop."""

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
    return scale * loss + cloning, info


config = dj.Config.preset("td3", hidden=(64, 64), normalize_observations=True, buffer_size=20_000)
config = config.replace(actor_loss=cloning_loss, extra={"alpha": 2.5})
state, steps = dj.learner.init(config, 0, *dj.specs_of(ENV)), log.as_steps(config.num_envs)
state, buffer = dj.learner.observe(config, state, steps), dj.Buffer.empty(config, state).add(steps)


def update(step, state):
    batch = buffer.sample(config, jax.random.fold_in(jax.random.key(0), step))
    return dj.learner.update(config, state, batch, step)[0]


state = jax.lax.fori_loop(0, 20_000, update, state)
score = dj.evaluate(ENV, dj.learner.policy(config, state)).mean()
print(f"Mean return: {score:.0f}")
