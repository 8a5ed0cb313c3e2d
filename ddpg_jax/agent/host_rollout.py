"""Running a pool of host environments, which are simulators that are stepped in Python.

These are the counterparts of the functions in `rollout.py`. A pool's rows are its members'
environments, one member after another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ddpg_jax.agent.scores import InfoTotals, Scores, Tally
from ddpg_jax.backends.keys import Purpose
from ddpg_jax.buffers.transitions import Transition, is_valid
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.pool import Pool
from ddpg_jax.envs.task import Task

# Each evaluation episode that runs at once needs a simulator of its own, for each member.
_MOST_PLAYING = 16


def playing_at_once(task: Task, episodes: int) -> int:
    """Returns how many of a member's evaluation episodes are played side by side."""
    assert isinstance(task.env, HostEnvironment)
    return 1 if task.env.single_instance_reason else min(episodes, _MOST_PLAYING)


class Collected(NamedTuple):
    """One vector step, in NumPy's arrays on the host and in JAX's on the device.

    `next_obs` is what the action led to. `obs` and `length` belong to the episode that continues,
    which is a new one if the last has ended. The fields travel to the device as one array, since
    each transfer costs about as much as a small simulator's step.
    """

    reward: Float[Any, " envs"]
    terminated: Bool[Any, " envs"]
    truncated: Bool[Any, " envs"]
    discount: Float[Any, " envs"]
    length: Int[Any, " envs"]
    next_obs: Float[Any, "envs obs"]
    obs: Float[Any, "envs obs"]
    action: Float[Any, "envs action"]

    def joined(self) -> Float[np.ndarray, "envs width"]:
        """Packs the fields into one array."""
        return np.concatenate([np.array(self[:5], np.float32).T, *self[5:]], 1)

    @classmethod
    def split(cls, rows: Float[Array, "envs width"], obs_size: int) -> "Collected":
        """The inverse of `joined`."""
        reward, terminated, truncated, discount, length = rows[:, :5].T
        vectors = jnp.split(rows[:, 5:], [obs_size, 2 * obs_size], 1)
        ends = terminated > 0, truncated > 0
        return cls(reward, *ends, discount, length.astype(jnp.int32), *vectors)

    @staticmethod
    def blank(task: Task, rows: int) -> Float[np.ndarray, "envs width"]:
        """Returns zeros in the shape that `joined` gives."""
        return np.zeros((rows, 5 + 2 * task.observations.size + task.actions.size), np.float32)


def collect(pool: Pool, actions: np.ndarray, step: int, num_envs: int) -> np.ndarray:
    """Takes vector step number `step`, and returns it as `Collected.joined` packs it.

    An episode restarts if it has ended, or has given an invalid observation or reward.
    """
    pool.step(pool.slots, actions)
    obs = next_obs = pool.obs()
    done = pool.terminated | pool.truncated | ~(is_valid(obs).all(1) & is_valid(pool.reward))
    if done.any():
        for slot in np.flatnonzero(done[: len(pool.slots)]).tolist():
            pool.reset(slot, Purpose.TRAIN, step + 1, slot % num_envs)
        obs = pool.obs()
    outcome = pool.reward, pool.terminated, pool.truncated, pool.discount
    return Collected(*outcome, pool.length, next_obs, obs, actions).joined()


def restore_episodes(
    pool: Pool, step: int, num_envs: int, lengths: Int[np.ndarray, " envs"], newest: Transition
) -> Bool[np.ndarray, " envs"]:
    """Brings each episode back to where it was at `step`. Returns which had to restart instead.

    A simulator's state is not stored. But its seed is known and its actions are in `newest`, the
    last steps of the replay buffer, so it repeats them for as long as the results are the same.
    """
    depth, slots = len(newest.obs), np.array(pool.slots)
    lost = np.zeros(len(lengths), bool)
    lost[slots] = lengths[slots] > depth
    for slot in slots[~lost[slots]].tolist():
        pool.reset(slot, Purpose.TRAIN, step - int(lengths[slot]), slot % num_envs)
    for back in range(depth, 0, -1):
        begun = lengths >= back
        lost |= begun & (pool.obs() != newest.obs[-back]).any(1)
        pool.step(slots[(begun & ~lost)[slots]].tolist(), np.asarray(newest.action[-back]))
        differs = (pool.obs() != newest.next_obs[-back]).any(1)
        differs |= pool.reward != newest.reward[-back]
        lost |= begun & (differs | pool.terminated | pool.truncated)
    for slot in slots[lost[slots]].tolist():
        pool.reset(slot, Purpose.TRAIN, step, slot % num_envs)
    return lost


def play(
    pool: Pool,
    act: Callable[[np.ndarray], Any],
    count: int,
    purpose: Purpose,
    step: int,
    gamma: Float[np.ndarray, " members"],
) -> Scores:
    """Plays `count` episodes for each member, as `rollout.play` does.

    Each member has an equal share of the pool's rows. `act` maps observations
    `[members, share, obs]` to actions, and the scores have the leading axes `[members, count]`.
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
            tally = tally.after(
                obs := pool.obs(), *outcome, gamma.repeat(width) * pool.discount, pool.info()
            )
        rounds.append(jax.tree.map(lambda x: x.reshape(members, width, *x.shape[1:]), tally.scores))
    # A name may have been reported in only some of the rounds.
    absent = InfoTotals(*np.full((3, members, width), np.nan, np.float32))
    unreported = {name: absent for scores in rounds for name in scores.info}
    rounds = [scores._replace(info=unreported | scores.info) for scores in rounds]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, 1)[:, :count], *rounds)
