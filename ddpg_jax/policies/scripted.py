"""Evaluating a scripted policy: any function of the user's, such as a baseline controller.

It is called from Python on one observation at a time, and on one episode after another, so it may
use `if`, NumPy and state of its own.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float

from ddpg_jax.agent.rollout import Scores, Tally
from ddpg_jax.backends.types import AnyArray, PRNGKey, PyTree
from ddpg_jax.envs.protocol import Observation
from ddpg_jax.envs.task import Episode, Task
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Part

# Maps one observation, as the environment gives it, to one action.
Script: TypeAlias = Callable[[Observation], Any]


def acting(task: Task, script: Script) -> Callable[[AnyArray], np.ndarray]:
    """Wraps a script as a function from a flat observation to a flat action within the bounds.

    The observation may have leading axes of length one, which the action then has too.
    """
    structure, (part,) = jax.tree.structure(task.observation_spec), task.actions.parts
    low, high = np.asarray(task.bounds.low), np.asarray(task.bounds.high)

    def act(obs: Float[AnyArray, "*ones obs"]) -> Float[np.ndarray, "*ones action"]:
        with np.errstate(invalid="ignore"):  # An invalid step may have NaN for an integer.
            arrays = [x[()] for x in task.observations.split(np.ravel(obs))]
        action = np.asarray(result := script(jax.tree.unflatten(structure, arrays)))
        if action.dtype.kind in "biuf" and action.size == np.prod(part.shape):
            flat = _flat(part, action)
            if not np.isfinite(obs).all():  # Then the step is at fault, and not the script.
                flat = np.where(np.isnan(flat), low / 2 + high / 2, flat)
            if not np.isnan(flat).any():
                return np.float32(flat.clip(low, high)).reshape(*obs.shape[:-1], -1)
        raise InputError(f"The policy gave {result!r:.200}, but the action is {task.action_spec}.")

    return act


def _flat(part: Part, action: np.ndarray) -> Float[np.ndarray, " action"]:
    """Flattens an action, with NaN for a discrete value that is not one of the choices."""
    values = action.reshape(part.shape).astype(np.float64)
    return part.flat(np.where(values % 1 == 0, values, np.nan) if part.choices else values, ())


def play(task: Task, key: PRNGKey, script: Script, count: int) -> Scores:
    """Plays the same `count` episodes that `rollout.play` would for this key."""
    (reset_key, step_key), act = jax.random.split(key), acting(task, script)

    @jax.jit
    def reset(index: int) -> Episode:
        return task.reset(jax.random.split(reset_key, count)[index])

    @jax.jit
    def step(index: int, episode: Episode, action: Float[Array, " action"]) -> PyTree:
        keys = jax.random.split(jax.random.fold_in(step_key, episode.length), count)
        return task.step(keys[index], episode, action)

    def play_one(index: int) -> Scores:
        episode = reset(index)
        tally = Tally.start(obs := np.asarray(episode.obs)[None])
        while tally.running[0]:
            episode, *outcome = step(index, episode, act(obs[0]))
            obs, reward, *ends = (np.asarray(x)[None] for x in (episode.obs, *outcome))
            tally = tally.after(obs, reward, ends[0], ends[1], 1.0)
        return tally.scores

    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *map(play_one, range(count)))
