"""What a run folder records about an environment, to check later that it has not changed.

That includes its behaviour: its observations and rewards for fixed seeds and actions. Each episode
is played twice, and its twin is perturbed by errors the size of rounding. An episode is recorded
only for as long as the two agree, so that chaotic physics on another device is not mistaken for a
change in the environment.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ddpg_jax.backends import digests, keys
from ddpg_jax.backends.digests import Behaviour, Record, fixed
from ddpg_jax.backends.types import AnyArray
from ddpg_jax.config.settings import as_plain, identity
from ddpg_jax.envs import EnvLike, class_name, is_registered
from ddpg_jax.envs.host import provenance
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.pool import Owner, Pool
from ddpg_jax.envs.params import Variation, flatten_params
from ddpg_jax.envs.static_env import StaticEnv, retrace_if_changed
from ddpg_jax.envs.task import Episode, Task, with_variation
from ddpg_jax.errors import SimulatorError

# The first episode is long enough to reach most time limits. The others show how episodes begin.
_LENGTHS = (256, 2, 2, 2)
_SHORT_LENGTH = 16
_PERTURBATION = 2e-6
# The time that a slow simulator gets for the long episode, beyond its first two steps.
_SECONDS = 0.1
# An episode has a row for each step, after one that holds only the first observation. The last
# column is 1 for termination, 2 for truncation and 3 for both.
_COLUMNS = ("observations", "rewards", "episode ends")
type _Rows = Float[np.ndarray, "_ 3"]


def describe(argument: EnvLike, env: StaticEnv, observed: Record | None) -> Record:
    """Returns the description of an environment, as JSON.

    Args:
        argument: What the user passed as `env`.
        env: What that resolved to.
        observed: The result of `observe`, if the environment has been run.
    """
    defaults = flatten_params(env.env.default_params)
    scalars = {
        name: as_plain(value)
        for name, value in defaults.items()
        if isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
        and np.ndim(value) == 0
        and np.isfinite(np.asarray(value))
    }
    arguments = {"arguments": env.env.arguments} if isinstance(env.env, HostEnvironment) else {}
    return {
        "registered_as": argument if is_registered(argument) else None,
        "class": class_name(env),
        "default_params": scalars,
        **(observed or {}),
        "programs": (observed or {}).get("programs", {}) | arguments,
    }


def observe(env: StaticEnv, variation: Variation, stored: Record | None = None) -> Record:
    """Runs the environment on fixed seeds, for the part of its description that needs that.

    A JAX environment's `stored` behaviour is reused if its program is unchanged.
    """
    if isinstance(env.env, HostEnvironment):
        return _on_host(env, variation)

    def summarise(played: Float[np.ndarray, "2 episodes steps 3"]) -> Behaviour:
        episodes, twins = (list(map(_until_end, rows, _LENGTHS)) for rows in played)
        return _behaviour(Task(env.env, variation), episodes, twins)

    env = with_variation(env, variation)
    return digests.recorded(_play_on_device, env, variation, summarise, stored)


def differences(name: str, stored: Record, current: Record) -> Iterator[str]:
    """Yields a phrase for each way in which the environment differs from its stored description."""
    old, new = stored["default_params"], current["default_params"]
    changed = [key for key in old if key in new and identity(old[key]) != identity(new[key])]
    changes = _behaviour_changes(stored, current)
    if stored["class"] != current["class"]:
        yield f"environment {name} was a {stored['class']} and is now a {current['class']}"
    elif changed:
        for key in changed:
            yield f"{name}'s default {key} was {old[key]} and is now {new[key]}"
    elif changes or digests.differ(stored["programs"], current["programs"]):
        details = f": {', '.join(changes)}" if changes else ""
        yield f"the code or attributes of environment {name} have changed{details}"


def _behaviour_changes(stored: Record, current: Record) -> list[str]:
    if "behaviour" not in stored or "behaviour" not in current:
        return []
    series = digests.mismatches(stored["behaviour"], current["behaviour"])
    # Series are named like "rewards: episode 2". Only the first of each kind is reported.
    first = {name.partition(":")[0]: values for name, values in reversed(series.items())}
    changes = [f"its {name} differ ({values})" for name, values in reversed(first.items())]
    repeats = stored.get("repeats", True) and current.get("repeats", True)
    provenances = stored.get("provenance", {}), current.get("provenance", {})
    return changes + provenance.changes(*provenances, repeats)


def _on_host(env: StaticEnv, variation: Variation) -> Record:
    """Records a host environment, with its provenance and whether a seed `repeats` its steps."""
    task = Task(env.env, variation)
    # A discrete action cannot be perturbed, so chaos would go unnoticed in a long episode.
    unit_actions = _unit_actions(task, _SHORT_LENGTH if task.actions.choices else _LENGTHS[0])
    both = np.concatenate([unit_actions, unit_actions + np.float32(_PERTURBATION)])
    actions, perturbed = np.split(np.asarray(jax.jit(task.to_env_action)(both)), 2)
    episodes, facts = _play_on_host(task, actions)
    twins, twin_facts = _play_on_host(task, perturbed)
    # If they diverge, that is either chaos or a source of randomness that has no seed.
    repeats = _are_alike(episodes, twins) or _are_alike(episodes, _play_on_host(task, actions)[0])
    return {
        "behaviour": _behaviour(task, episodes, twins) if repeats else _behaviour(task, [], []),
        "repeats": repeats,
        "provenance": dict(sorted(facts.items() & twin_facts.items())),
    }


def _unit_actions(task: Task, length: int) -> Float[np.ndarray, "steps action"]:
    """Returns fixed actions in [-1, 1], which change slowly so that the state moves far."""
    shape = length, task.actions.size
    return 0.7 * fixed(shape, 1)[np.arange(length) // _SHORT_LENGTH] + 0.25 * fixed(shape, 2)


def _row(obs: Float[AnyArray, " obs"], outcome: Sequence[ArrayLike] = (0, 0, 0)) -> AnyArray:
    """Summarises a step as `_COLUMNS`. Its `outcome` is `(reward, terminated, truncated)`."""
    xp = obs.__array_namespace__()
    # On a logarithmic scale, so that a large entry does not hide the others.
    summary = xp.sum(xp.arcsinh(obs) * (1.5 + fixed(obs.shape)))
    reward, terminated, truncated = map(xp.float32, outcome)
    return xp.stack([summary, reward, terminated + 2 * truncated])


@retrace_if_changed
def _play_on_device(env: StaticEnv, variation: Variation) -> Float[Array, "2 episodes steps 3"]:
    """Plays the episodes, and then their perturbed twins."""
    task, count = Task(env.env, variation), len(_LENGTHS)
    length = _SHORT_LENGTH if env.env.costly_reset else _LENGTHS[0]

    def play(words: keys.KeyData, error: Float[AnyArray, ""]) -> Float[Array, "steps 3"]:
        def perturb(x: jax.Array) -> jax.Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            # A whole number may be a counter or a flag, which no device rounds.
            return jnp.where(x == jnp.round(x), x, x + x * error.astype(x.dtype))

        def step(episode: Episode, inputs: tuple[keys.KeyData, AnyArray]) -> tuple[Episode, Array]:
            episode = episode.replace(state=jax.tree.map(perturb, episode.state))
            action = task.to_env_action(inputs[1] + error)
            episode, *outcome, _ = task.step(keys.wrap(inputs[0]), episode, action)
            return episode, _row(episode.obs, outcome)

        start = task.reset(keys.wrap(words[0]))
        _, rows = jax.lax.scan(step, start, (words[1:], _unit_actions(task, length)))
        return jnp.concatenate([_row(start.obs)[None], rows])

    words = np.arange(count * (length + 1) * 2, dtype=np.uint32).reshape(count, -1, 2)
    errors = np.array([0, _PERTURBATION], np.float32).repeat(count)
    rows = jax.vmap(play)(np.tile(words, (2, 1, 1)), errors)
    return rows.reshape(2, count, *rows.shape[1:])


def _play_on_host(task: Task, actions: np.ndarray) -> tuple[list[_Rows], dict[str, str]]:
    """Plays the episodes in a new simulator, and returns them with its provenance."""
    pool = Pool(task, [Owner(keys.root(0), task.variation)], 1)
    episodes, facts = list[list[np.ndarray]](), dict[str, str]()

    def play(index: int) -> None:
        episodes.append(rows := [_row(pool.obs()[0])])
        deadline = time.perf_counter() + _SECONDS
        for step in range(min(_LENGTHS[index], len(actions))):
            if rows[-1][2] or (step >= _LENGTHS[-1] and time.perf_counter() > deadline):
                break
            pool.step([0], actions[step : step + 1])
            outcome = pool.reward[0], pool.terminated[0], pool.truncated[0]
            rows.append(_row(pool.obs()[0], outcome))

    # Training will meet the same error, and report it with the member that it stops.
    with contextlib.closing(pool), contextlib.suppress(SimulatorError):
        for index in range(len(_LENGTHS)):
            pool.reset(0, keys.Purpose.REEVALUATE, 1, index)
            open_envs = pool.open_envs[0]
            facts = facts or open_envs.thread.call(provenance.of, open_envs.envs[-1])
            pool.thread.call(play, index)
    return [np.array(rows) for rows in episodes], facts


def _until_end(rows: _Rows, max_steps: int) -> _Rows:
    return rows[: min([*np.flatnonzero(rows[:, 2]), max_steps]) + 1]


def _agreeing_length(rows: _Rows, twin: _Rows) -> int:
    """Counts the leading rows in which an episode and its twin agree."""
    pairs = zip(rows[: len(twin)].T, twin[: len(rows)].T, strict=True)
    agree = np.all([digests.agree(*pair, digests.TOLERANCE / 4) for pair in pairs], 0)
    return int(np.cumprod(agree).sum())


def _are_alike(episodes: Sequence[_Rows], twins: Sequence[_Rows]) -> bool:
    pairs = zip(episodes, twins, strict=False)
    return all(_agreeing_length(*pair) == min(map(len, pair)) for pair in pairs)


def _behaviour(task: Task, episodes: Sequence[_Rows], twins: Sequence[_Rows]) -> Behaviour:
    series = {
        "sizes": [task.observations.size, task.actions.size],
        "action bounds": [task.bounds.low, task.bounds.high],
        "time limits": task.env.time_limit(task.params),
    }
    for index, (rows, twin) in enumerate(zip(episodes, twins, strict=False)):
        columns = zip(_COLUMNS, rows[: _agreeing_length(rows, twin)].T, strict=True)
        series |= {f"{name}: episode {index}": column for name, column in columns}
    return digests.as_behaviour(series)
