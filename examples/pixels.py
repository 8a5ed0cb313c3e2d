"""Pendulum from rendered frames alone, with DrQ-v2 at a size that suits a CPU."""

import jax.numpy as jnp

import ddpg_jax as dj

SIDE = 24


class Filmed(dj.Wrapper):
    """Shows the pendulum as a grey image of its rod."""

    def observation_spec(self, params):
        return dj.BoundedArraySpec((SIDE, SIDE), jnp.uint8)

    def observation(self, obs, state, params):
        y, x = jnp.meshgrid(*[jnp.linspace(1.2, -1.2, SIDE)] * 2, indexing="ij")
        along = jnp.clip(y * obs[0] + x * obs[1], 0, 1)
        distance = jnp.hypot(y - along * obs[0], x - along * obs[1])
        return (255 * jnp.clip(1.5 - 8 * distance, 0, 1)).astype(jnp.uint8)


env = Filmed("Pendulum-v1")
config = dj.Config.preset(
    "drq",
    steps=8000,
    hidden=(128, 128),
    batch_size=64,
    image_channels=16,
    random_shift=1,
    actor_lr=1e-3,
    critic_lr=1e-3,
    noise_decay_steps=8000,
    reward_scale=0.3,
)

if __name__ == "__main__":
    print(dj.train(env, config, 0).returns)
