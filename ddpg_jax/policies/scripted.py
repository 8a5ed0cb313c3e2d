"""Playing a function of the user's own, such as a controller that serves as a baseline.

It is called from Python on one observation at a time, and on one episode after another, so it may
use `if`, NumPy and memory of its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ddpg_jax.agent.rollout import Scores, Tally
from ddpg_jax.envs.task import Episode, Task
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Part


def acting(task: Task, script: Callable[[Any], Any]) -> Callable[[Any], np.ndarray]:
    """From one flat observation, with any leading axes of one, to a flat action within bounds."""
    structure, (part,) = jax.tree.structure(task.observation_spec), task.actions.parts
    low, high = np.asarray(task.bounds.low), np.asarray(task.bounds.high)

    def act(obs: Any) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # A broken step may show NaN for an integer.
            arrays = [x[()] for x in task.observations.split(np.ravel(obs))]
        action = np.asarray(given := script(jax.tree.unflatten(structure, arrays)))
        if action.dtype.kind in "biuf" and action.size == np.prod(part.shape):
            flat = _flat(part, action)
            if not np.isfinite(obs).all():  # Then the step is at fault, and not the script.
                flat = np.where(np.isnan(flat), low / 2 + high / 2, flat)
            if not np.isnan(flat).any():
                return np.float32(flat.clip(low, high)).reshape(*obs.shape[:-1], -1)
        raise InputError(f"The policy gave {given!r:.200}, but the action is {task.action_spec}.")

    return act


def _flat(part: Part, action: np.ndarray) -> np.ndarray:
    """With NaN for a discrete value that is none of the choices."""
    values = action.reshape(part.shape).astype(np.float64)
    return part.flat(np.where(values % 1 == 0, values, np.nan) if part.choices else values, ())


def play(task: Task, key: jax.Array, script: Callable[[Any], Any], count: int) -> Scores:
    """The episodes of `rollout.play` for this key."""
    (reset_key, step_key), act = jax.random.split(key), acting(task, script)

    @jax.jit
    def reset(number: int) -> Episode:
        return task.reset(jax.random.split(reset_key, count)[number])

    @jax.jit
    def step(number: int, episode: Episode, action: jax.Array) -> Any:
        keys = jax.random.split(jax.random.fold_in(step_key, episode.length), count)
        return task.step(keys[number], episode, action)

    def play_one(number: int) -> Scores:
        episode = reset(number)
        tally = Tally.start(obs := np.asarray(episode.obs)[None])
        while tally.running[0]:
            episode, *outcome = step(number, episode, act(obs[0]))
            obs, reward, *ends = (np.asarray(x)[None] for x in (episode.obs, *outcome))
            tally = tally.after(obs, reward, ends[0], ends[1], 1.0)
        return tally.scores

    return jax.tree.map(lambda *each: np.concatenate(each), *map(play_one, range(count)))
