"""Reading logged transitions, from a `Transition`, a Minari data set or a NumPy archive."""

import os
import sys
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ddpg_jax.backends import programs
from ddpg_jax.backends.types import PyTree
from ddpg_jax.buffers.replay import Replay
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError, require_extra
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.packing import Packing

_MINARI = "minari:"
# The arrays of an archive, named as in D4RL. "timeouts" may follow.
_ARCHIVE = ("observations", "actions", "rewards", "next_observations", "terminals")


class Arrays(NamedTuple):
    """Logged transitions whose observations and actions have the environment's own structure."""

    obs: PyTree
    action: PyTree
    reward: np.ndarray
    next_obs: PyTree
    terminated: np.ndarray
    truncated: np.ndarray


type Log = Transition | Arrays


def read(data: object) -> Log:
    """Reads the argument `data`."""
    if isinstance(data, str) and data.startswith(_MINARI):
        data = _load_minari(data.removeprefix(_MINARI))
    if isinstance(data, str | os.PathLike):
        return _from_archive(Path(data).expanduser())
    if (minari := sys.modules.get("minari")) and isinstance(data, minari.MinariDataset):
        return _from_minari(data)
    if not isinstance(data, Transition):
        raise InputError(
            f"data must be a `dj.Transition`, such as `result.transitions`, a Minari data set, "
            f"'minari:ID' or an .npz file; got a {type(data).__name__}."
        )
    return data


def as_replay(log: Log, task: Task) -> Replay:
    """Checks a log's shapes against a task, and packs it for sampling."""
    log = _flattened(log, task) if isinstance(log, Arrays) else log
    rows, obs, action = np.shape(log.reward)[:1], task.observations.size, task.actions.size
    shapes = (*rows, obs), (*rows, action), rows, rows, (*rows, obs)
    for name, array, shape in zip(log._fields, log, shapes, strict=True):
        if np.shape(array) != shape or rows in ((), (0,)):
            raise InputError(
                f"The data does not fit this environment: its {name} is {np.shape(array)} and "
                f"should be {shape}, with a row for each transition and discrete values one-hot."
            )
    if not programs.is_traced(log) and (np.asarray(log.outcome) == Outcome.DROPPED).all():
        raise InputError("Every transition of the data has a number that is NaN or too large.")
    return Replay.of_log(log, task.observations)


def check_actions(log: Transition, bounds: AffineBijector) -> None:
    """Refuses a log with an action that the environment would not have taken."""
    if programs.is_traced(log, bounds):
        return
    action, low, high = (np.asarray(x) for x in (log.action, bounds.low, bounds.high))
    rounding = 1e-5 * np.maximum(abs(low), abs(high))
    is_outside = (action < low - rounding) | (action > high + rounding)
    is_outside[np.asarray(log.outcome) == Outcome.DROPPED] = False
    if is_outside.any():
        row, column = np.argwhere(is_outside)[0]
        raise InputError(
            f"Row {row} of the log has the action {action[row, column]:g}, outside the bounds "
            f"[{low[column]:g}, {high[column]:g}]. Clip the actions if the environment did, or "
            f"leave such rows out."
        )


def _load_minari(name: str) -> Any:
    require_extra("minari", "Reading a Minari data set", "minari")
    import minari

    try:
        return minari.load_dataset(name)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"Minari cannot open {name!r} ({error}). If it is not here: minari download {name}"
        ) from error


def _from_minari(dataset: Any) -> Arrays:
    """An episode has one more observation than it has steps."""
    episodes = []
    for episode in dataset.iterate_episodes():
        obs, next_obs = (
            jax.tree.map(lambda x, rows=rows: x[rows], episode.observations)
            for rows in (slice(-1), slice(1, None))
        )
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        ends = episode.terminations, episode.truncations | is_last
        episodes.append((obs, episode.actions, episode.rewards, next_obs, *ends))
    if not episodes:
        raise InputError(f"The Minari data set {dataset.id} has no episodes.")
    return Arrays(*jax.tree.map(lambda *arrays: np.concatenate(arrays), *episodes))


def _from_archive(path: Path) -> Arrays:
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"data must be 'minari:ID' or an .npz file, and {path} cannot be read as one: {error}"
        ) from error
    if missing := [name for name in _ARCHIVE if name not in arrays]:
        raise InputError(f"{path} lacks the array {missing[0]!r}. It has {', '.join(arrays)}.")
    timeouts = arrays.get("timeouts", np.zeros_like(arrays["terminals"]))
    return Arrays._make([*(arrays[name] for name in _ARCHIVE), timeouts])


def _flattened(log: Arrays, task: Task) -> Transition:
    def flat(packing: Packing, tree: PyTree) -> jax.Array:
        try:
            return packing.pack(tree, batched=True)
        except InputError as error:
            raise InputError(f"The data does not fit this environment: {error}") from None

    if not np.size(log.reward) == np.size(log.terminated) == np.size(log.truncated):
        raise InputError("The data needs a reward and an end-of-episode flag for each transition.")
    obs, next_obs = (flat(task.observations, x) for x in (log.obs, log.next_obs))
    action = flat(task.actions, log.action)
    return Transition.of(obs, action, log.reward, next_obs, log.terminated, log.truncated)
