"""An environment with an image. Stored folders were made with it, so it must not change."""

import jax.numpy as jnp
import numpy as np

import ddpg_jax as dj

ACTION = dj.BoundedArraySpec((2,), np.float32, -1, 1)


class Camera(dj.Environment):
    """Its image and its clock both show the time. The reward is the time too."""

    def observation_spec(self, params):
        image = dj.BoundedArraySpec((17, 18, 2), np.uint8)
        return {"clock": dj.BoundedArraySpec((1,), np.float32), "image": image}

    def action_spec(self, params):
        return ACTION

    def time_limit(self, params):
        return 7

    def reset(self, key, params):
        return self.observe(0), 0

    def step(self, key, time, action, params):
        return dj.Step(self.observe(time + 1), time + 1, time + 1, False, info={"time": time + 1})

    def observe(self, time):
        pattern = np.random.default_rng(0).integers(200, size=(17, 18, 2), dtype=np.int32)
        return {"clock": jnp.float32(time)[None], "image": jnp.uint8(pattern + time)}
