"""What an environment gives for fixed seeds and actions.

Each episode is played twice, once with errors the size of rounding. It is kept for as long as the
two agree, so chaotic physics is not mistaken for a change on another device.
"""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.backends import behaviour, digests, keys
from ddpg_jax.backends.behaviour import Behaviour, fixed
from ddpg_jax.backends.digests import Record
from ddpg_jax.envs.host import provenance
from ddpg_jax.envs.host.pool import Owner, Pool
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import StaticEnv, up_to_date
from ddpg_jax.envs.task import Episode, Task
from ddpg_jax.errors import SimulatorError

# One is long enough to reach most time limits. The others show how episodes begin.
_LENGTHS = (256, 2, 2, 2)
_SHORT = 16
_NUDGE = 2e-6
# For a slow simulator's long episode, beyond its first two steps.
_SECONDS = 0.1
# A row of an episode. The first has only the observation, and an end is 1, 2 or both.
_COLUMNS = ("observations", "rewards", "episode ends")


def on_device(env: StaticEnv, variation: Variation, stored: Record | None) -> Record:
    def summarise(played: np.ndarray) -> Behaviour:
        rows = [[_until_end(x[: n + 1]) for x, n in zip(y, _LENGTHS, strict=True)] for y in played]
        return _behaviour(Task(env.env, variation), *rows)

    return digests.recorded(_played, env, variation, summarise, stored)


def on_host(env: StaticEnv, variation: Variation) -> Record:
    """With how it was made, and whether it `repeats` its steps for the same seeds."""
    task = Task(env.env, variation)
    # A discrete action cannot be nudged, so chaos would go unnoticed in a long episode.
    choices = _choices(task, _SHORT if task.actions.choices else _LENGTHS[0])
    both = np.concatenate([choices, choices + np.float32(_NUDGE)])
    actions, nudged = np.split(np.asarray(jax.jit(task.executable)(both)), 2)
    (first, made), (twin, made_again) = _simulated(task, actions), _simulated(task, nudged)
    # If they part, that is either chaos or a source of randomness that has no seed.
    repeats = _are_alike(first, twin) or _are_alike(first, _simulated(task, actions)[0])
    return {
        "behaviour": _behaviour(task, first, twin) if repeats else _behaviour(task, [], []),
        "repeats": repeats,
        "provenance": dict(sorted(made.items() & made_again.items())),
    }


def _choices(task: Task, length: int) -> np.ndarray:
    """For each step, in [-1, 1]. Each is held for a while, so that the state moves far."""
    shape = length, task.actions.size
    return 0.7 * fixed(shape, 1)[np.arange(length) // _SHORT] + 0.25 * fixed(shape, 2)


def _row(obs: Any, reward: Any = 0, terminated: Any = False, truncated: Any = False) -> Any:
    xp = obs.__array_namespace__()
    # On a logarithmic scale, so that a large entry does not hide the others.
    seen = xp.sum(xp.arcsinh(obs) * (1.5 + fixed(obs.shape)))
    reward, terminated, truncated = map(xp.float32, (reward, terminated, truncated))
    return xp.stack([seen, reward, terminated + 2 * truncated])


@up_to_date
def _played(env: StaticEnv, variation: Variation) -> jax.Array:
    """`[2, episodes, steps, columns]`, with the nudged twins second."""
    task, count = Task(env.env, variation), len(_LENGTHS)
    length = _SHORT if env.env.costly_reset else _LENGTHS[0]

    def play(words: Any, nudge: Any) -> jax.Array:
        def nudged(x: jax.Array) -> jax.Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            # A whole number may be a counter or a flag, which no device rounds.
            return jnp.where(x == jnp.round(x), x, x + x * nudge.astype(x.dtype))

        def step(episode: Episode, inputs: Any) -> tuple[Episode, jax.Array]:
            episode = episode.replace(state=jax.tree.map(nudged, episode.state))
            action = task.executable(inputs[1] + nudge)
            episode, *outcome = task.step(keys.wrap(inputs[0]), episode, action)
            return episode, _row(episode.obs, *outcome)

        start = task.reset(keys.wrap(words[0]))
        _, rows = jax.lax.scan(step, start, (words[1:], _choices(task, length)))
        return jnp.concatenate([_row(start.obs)[None], rows])

    words = np.arange(count * (length + 1) * 2, dtype=np.uint32).reshape(count, -1, 2)
    rows = jax.vmap(play)(
        np.tile(words, (2, 1, 1)), np.array([0, _NUDGE], np.float32).repeat(count)
    )
    return rows.reshape(2, count, *rows.shape[1:])


def _simulated(task: Task, actions: np.ndarray) -> tuple[list[np.ndarray], dict[str, str]]:
    """The episodes of a new simulator, and how that was made."""
    pool = Pool(task, [Owner(keys.root(0), task.variation)], 1)
    episodes, made = list[list[Any]](), dict[str, str]()

    def play(index: int) -> None:
        episodes.append(rows := [_row(pool.obs()[0])])
        deadline = time.perf_counter() + _SECONDS
        for step in range(min(_LENGTHS[index], len(actions))):
            if rows[-1][2] or (step >= _LENGTHS[-1] and time.perf_counter() > deadline):
                break
            pool.step([0], actions[step : step + 1])
            rows.append(_row(pool.obs()[0], pool.reward[0], pool.terminated[0], pool.truncated[0]))

    # Training will meet the same error, and report it with the member that it stops.
    with contextlib.closing(pool), contextlib.suppress(SimulatorError):
        for index in range(len(_LENGTHS)):
            pool.reset(0, keys.Purpose.REEVALUATE, 1, index)
            made = made or pool.opened[0].home.call(provenance.of, pool.opened[0].envs[-1])
            pool.home.call(play, index)
    return [np.array(rows) for rows in episodes], made


def _until_end(rows: np.ndarray) -> np.ndarray:
    return rows[: min([*np.flatnonzero(rows[:, 2]), len(rows)]) + 1]


def _agreeing(rows: np.ndarray, twin: np.ndarray) -> int:
    """For how many rows."""
    pairs = zip(rows[: len(twin)].T, twin[: len(rows)].T, strict=True)
    agree = np.all([behaviour.agree(*pair, behaviour.TOLERANCE / 4) for pair in pairs], 0)
    return int(np.cumprod(agree).sum())


def _are_alike(episodes: Sequence[np.ndarray], twins: Sequence[np.ndarray]) -> bool:
    pairs = zip(episodes, twins, strict=False)
    return all(_agreeing(*pair) == min(map(len, pair)) for pair in pairs)


def _behaviour(
    task: Task, episodes: Sequence[np.ndarray], twins: Sequence[np.ndarray]
) -> Behaviour:
    series = {
        "sizes": [task.observations.size, task.actions.size],
        "action bounds": [task.bounds.low, task.bounds.high],
        "time limits": task.env.time_limit(task.params),
    }
    for index, (rows, twin) in enumerate(zip(episodes, twins, strict=False)):
        columns = zip(_COLUMNS, rows[: _agreeing(rows, twin)].T, strict=True)
        series |= {f"{name}: episode {index}": column for name, column in columns}
    return behaviour.of(series)
