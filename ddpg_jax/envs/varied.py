"""Keying an environment's programs on the parameters that a run sets, too."""

from typing import Any

import jax

from ddpg_jax.backends import keys
from ddpg_jax.backends.fingerprints import Fingerprint, traced
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.protocol import Hosted
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.envs.task import Task


def varied(env: StaticEnv, variation: Variation) -> StaticEnv:
    """With those parameters traced, since a default of 0 can hide a term from its own trace."""

    def first_step(root: jax.Array, variation: Variation) -> Any:
        task, key = Task(env.env, variation), keys.wrap(root)
        return task.bounds, task.step(key, episode := task.reset(key), task.bounds.low), episode

    if isinstance(env.env, Hosted) or not any(variation):
        return env
    return env.with_version(Fingerprint.of(lambda: traced(first_step, keys.root(0), variation)[0]))
