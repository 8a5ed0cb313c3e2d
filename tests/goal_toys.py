"""Environments with goals."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import ddpg_jax as dj

GOAL_KEYS = "observation", "achieved_goal", "desired_goal"


def is_near(achieved, desired):
    return jnp.linalg.norm(achieved - desired) < 0.1


def sparse_reward(achieved, desired):
    return jnp.where(is_near(achieved, desired), 0.0, -1.0)


class Reach(dj.Environment):
    """A point must come within 0.1 of a goal in a cube of side 2, which chance hardly ever does."""

    def __init__(self, size=6, limit=40):
        self.size, self.limit = size, limit

    def observation_spec(self, params):
        return dict.fromkeys(GOAL_KEYS, dj.BoundedArraySpec((self.size,), np.float32, -1, 1))

    def action_spec(self, params):
        return dj.BoundedArraySpec((self.size,), np.float32, -1, 1)

    def time_limit(self, params):
        return self.limit

    def reset(self, key, params):
        position, goal = jax.random.uniform(key, (2, self.size), jnp.float32, -0.8, 0.8)
        return dict(zip(GOAL_KEYS, (position, position, goal), strict=True)), (position, goal)

    def step(self, key, state, action, params):
        position, goal = jnp.clip(state[0] + 0.1 * action, -1, 1), state[1]
        obs = dict(zip(GOAL_KEYS, (position, position, goal), strict=True))
        info = {"success": is_near(position, goal)}
        return dj.Step(obs, (position, goal), sparse_reward(position, goal), False, info=info)


class HostReach(gymnasium.Env):
    """A goal environment whose one goal never changes, and whose reward is 1 near it.

    Its `compute_reward` takes a batch, one row, or the info too, or it has none.
    """

    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Dict(dict.fromkeys(GOAL_KEYS, action_space))

    def __init__(self, reach=0.1, style="batch"):
        self.reach, self.goal = reach, np.float32([0.5, 0.5])
        styles = {
            "batch": lambda a, b, info: np.float32(abs(a - b).max(-1) < reach),
            "row": lambda a, b, info: float(abs(a - b).max() < reach),
            "info": lambda a, b, info: info["distance"],
        }
        if style in styles:
            self.compute_reward = styles[style]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = np.float32(self.np_random.uniform(-1, 1, 2)), 0
        return self.observe(), {}

    def step(self, action):
        self.position, self.time = np.clip(self.position + 0.2 * action, -1, 1), self.time + 1
        reward = float(abs(self.position - self.goal).max() < self.reach)
        return self.observe(), reward, False, self.time == 20, {}

    def observe(self):
        return dict(zip(GOAL_KEYS, (self.position, self.position, self.goal), strict=True))
