"""Running a pool of host environments: collecting, playing whole episodes, and picking up again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.agent.rollout import Scores, Tally
from ddpg_jax.backends.keys import Purpose
from ddpg_jax.buffers.transitions import Transition, is_sound
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.pool import Pool
from ddpg_jax.envs.task import Task

# Each is a simulator of its own, for each member.
MOST_PLAYING = 16


def playing_at_once(task: Task, episodes: int) -> int:
    assert isinstance(task.env, HostEnvironment)
    return 1 if task.env.only_one_because else min(episodes, MOST_PLAYING)


class Collected(NamedTuple):
    """One vector step. `obs` and `length` are of the episodes that go on, restarted or not.

    It travels as one array, since sending each costs about as much as a small simulator's step.
    """

    reward: Any
    terminated: Any
    truncated: Any
    discount: Any
    length: Any
    next_obs: Any
    obs: Any
    action: Any

    def joined(self) -> np.ndarray:
        return np.concatenate([np.array(self[:5], np.float32).T, *self[5:]], 1)

    @classmethod
    def split(cls, rows: jax.Array, obs_size: int) -> "Collected":
        reward, terminated, truncated, discount, length = rows[:, :5].T
        vectors = jnp.split(rows[:, 5:], [obs_size, 2 * obs_size], 1)
        ends = terminated > 0, truncated > 0
        return cls(reward, *ends, discount, length.astype(jnp.int32), *vectors)

    @staticmethod
    def blank(task: Task, rows: int) -> np.ndarray:
        return np.zeros((rows, 5 + 2 * task.observations.size + task.actions.size), np.float32)


def collect(pool: Pool, actions: np.ndarray, step: int, num_envs: int) -> np.ndarray:
    """Takes vector step number `step`, and restarts the episodes that are over or unsound."""
    pool.step(pool.slots, actions)
    obs = next_obs = pool.obs()
    is_over = pool.terminated | pool.truncated | ~(is_sound(obs).all(1) & is_sound(pool.reward))
    if is_over.any():
        for slot in np.flatnonzero(is_over[: len(pool.slots)]).tolist():
            pool.reset(slot, Purpose.TRAIN, step + 1, slot % num_envs)
        obs = pool.obs()
    outcome = pool.reward, pool.terminated, pool.truncated, pool.discount
    return Collected(*outcome, pool.length, next_obs, obs, actions).joined()


def pick_up(
    pool: Pool, step: int, num_envs: int, lengths: np.ndarray, newest: Transition
) -> np.ndarray:
    """Brings each episode back to where it was at `step`. Returns which had to restart instead.

    A simulator's state is not stored. Its seed is known and its actions are in `newest`, the last
    steps of replay, so it takes them again for as long as it sees just what it saw before.
    """
    depth, slots = len(newest.obs), np.array(pool.slots)
    lost = np.zeros(len(lengths), bool)
    lost[slots] = lengths[slots] > depth
    for slot in slots[~lost[slots]].tolist():
        pool.reset(slot, Purpose.TRAIN, step - int(lengths[slot]), slot % num_envs)
    for back in range(depth, 0, -1):
        going = lengths >= back
        lost |= going & (pool.obs() != newest.obs[-back]).any(1)
        pool.step(slots[(going & ~lost)[slots]].tolist(), newest.action[-back])
        differs = (pool.obs() != newest.next_obs[-back]).any(1) | (
            pool.reward != newest.reward[-back]
        )
        lost |= going & (differs | pool.terminated | pool.truncated)
    for slot in slots[lost[slots]].tolist():
        pool.reset(slot, Purpose.TRAIN, step, slot % num_envs)
    return lost


def play(
    pool: Pool,
    act: Callable[[np.ndarray], Any],
    count: int,
    purpose: Purpose,
    step: int,
    gamma: np.ndarray,
) -> Scores:
    """Plays `count` episodes for each of the members that `gamma` has, as `rollout.play` does.

    Each has an equal share of the pool's rows. `act` maps their observations to actions,
    and the scores are `[members, count]`.
    """
    members, width, rounds = len(gamma), len(pool.reward) // len(gamma), []
    for first in range(0, count, width):
        slots = [slot for slot in pool.slots if first + slot % width < count]
        for slot in slots:
            pool.reset(slot, purpose, step, first + slot % width)
        tally = Tally.start(obs := pool.obs())
        tally = tally._replace(running=np.isin(np.arange(len(obs)), slots))
        while tally.running.any():
            actions = np.asarray(act(obs.reshape(members, width, -1))).reshape(len(obs), -1)
            pool.step(np.flatnonzero(tally.running).tolist(), actions)
            outcome = pool.reward, pool.terminated, pool.truncated
            tally = tally.after(obs := pool.obs(), *outcome, gamma.repeat(width) * pool.discount)
        rounds.append(jax.tree.map(lambda x: x.reshape(members, width, *x.shape[1:]), tally.scores))
    return jax.tree.map(lambda *each: np.concatenate(each, 1)[:, :count], *rounds)
