"""Running a pool of host environments, which are simulators that are stepped in Python.

These are the counterparts of the functions in `rollout.py`. A pool's rows are its members'
environments, one member after another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from ddpg_jax.agent.scores import InfoTotals, Scores, Tally
from ddpg_jax.backends.keys import Purpose
from ddpg_jax.buffers.transitions import Transition
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.pool import Pool
from ddpg_jax.envs.host.stepper import record_dtype
from ddpg_jax.envs.task import Task
from ddpg_jax.spaces import framing

# Each evaluation episode that runs at once needs a simulator of its own, for each member.
_MOST_PLAYING = 16


def playing_at_once(task: Task, episodes: int) -> int:
    """Returns how many of a member's evaluation episodes are played side by side."""
    assert isinstance(task.env, HostEnvironment)
    most = 1 if task.env.single_instance_reason else task.env.vector_size or _MOST_PLAYING
    return min(episodes, most)


class Collected(NamedTuple):
    """One vector step, on the device.

    It travels there as one array of words, since each transfer costs about as much as a small
    simulator's step. A row has the record of the step, that of the episode that goes on from it,
    and the action. Images stay bytes until they arrive, and frames are stacked only then.

    Attributes:
        transition: The step.
        is_idle: Which rows only let a vector environment restart. Their transitions are dropped.
        obs: The observation of the episode that goes on, which is a new one if the last has ended.
        length: The length of that episode.
    """

    transition: Transition
    is_idle: Bool[Array, " envs"]
    obs: Float[Array, "envs obs"]
    length: Int[Array, " envs"]

    @classmethod
    def of(
        cls, task: Task, obs: Float[Array, "envs obs"], rows: UInt32[Array, "envs width"]
    ) -> Self:
        """Unpacks the result of `collect`, given the observations from which it stepped."""
        width = record_dtype(task.frames).itemsize // 4
        stepped, going_on, action = jnp.split(rows, [width, 2 * width], 1)
        (step, frame), (episode, first) = _unpacked(task, stepped), _unpacked(task, going_on)
        next_obs = framing.pushed(task.frames, obs, frame)
        action = jax.lax.bitcast_convert_type(action, jnp.float32)
        outcome = step["terminated"], step["truncated"], step["discount"]
        transition = Transition.of(obs, action, step["reward"], next_obs, *outcome)
        first_obs = framing.stack(task.frames, [first] * task.framing.frame_stack)
        obs = jnp.where(episode["length"][:, None] == 0, first_obs, next_obs)
        return cls(transition, step["is_idle"], obs, episode["length"])

    @staticmethod
    def blank(task: Task, rows: int) -> UInt32[np.ndarray, "envs width"]:
        """Returns zeros in the shape that `collect` gives."""
        width = 2 * record_dtype(task.frames).itemsize // 4 + task.actions.size
        return np.zeros((rows, width), np.uint32)


def _unpacked(
    task: Task, words: UInt32[Array, "envs width"]
) -> tuple[dict[str, Array], Float[Array, "envs frame"]]:
    """Returns the fields of records by name, and their flat frames."""
    fields, count = {}, len(words)
    for name, (dtype, offset, *_) in (record_dtype(task.frames).fields or {}).items():
        covering = words[:, offset // 4 : -(-(offset + dtype.itemsize) // 4)]
        if dtype.base.itemsize == 1:
            values = jax.lax.bitcast_convert_type(covering, jnp.uint8).reshape(count, -1)
            values = values[:, offset % 4 :][:, : dtype.itemsize].astype(dtype.base)
        else:
            values = jax.lax.bitcast_convert_type(covering, dtype.base)
        fields[name] = values.reshape(count, *dtype.shape)
    parts = [fields[part.path].astype(part.read_as) for part in task.frames.parts]
    return fields, task.frames.join(parts, (count,))


def collect(
    pool: Pool, actions: np.ndarray, step: int, num_envs: int
) -> UInt32[np.ndarray, "envs width"]:
    """Takes vector step number `step`, and returns it packed for `Collected.of`.

    An episode restarts if it has ended, or has given an invalid observation or reward.
    """
    pool.step(pool.slots, actions)
    words = pool.records.view(np.uint32).reshape(len(actions), -1)
    rows = np.concatenate([words, words, actions.view(np.uint32)], 1)
    done = pool.terminated | pool.truncated | ~pool.is_valid()
    if slots := done[: len(pool.slots)].nonzero()[0].tolist():
        pool.reset_all(Purpose.TRAIN, {slot: (step + 1, slot % num_envs) for slot in slots})
        rows[:, words.shape[1] : 2 * words.shape[1]] = words
    return rows


def restore_episodes(
    pool: Pool,
    step: int,
    num_envs: int,
    lengths: Int[np.ndarray, " envs"],
    stored: int,
    newest: Callable[[int], Transition],
) -> Bool[np.ndarray, " envs"]:
    """Brings each episode back to where it was at `step`. Returns which had to restart instead.

    A simulator's state is not stored. But its seed is known and its actions are in the replay
    buffer, so it repeats them for as long as the results are the same. A vector environment
    cannot, as it steps all of its episodes or none.

    Args:
        pool: The simulators.
        step: The number of the vector step that is to come.
        num_envs: The number of each member's environments.
        lengths: The agent's steps in each episode.
        stored: How many vector steps the replay buffer has.
        newest: Gives the vector step that was so many steps before `step`.
    """
    assert isinstance(pool.task.env, HostEnvironment)
    slots, lost = np.array(pool.slots), np.zeros(len(lengths), bool)
    lost[slots] = lengths[slots] > (-1 if pool.task.env.vector_size else stored)
    kept = slots[~lost[slots]].tolist()
    pool.reset_all(Purpose.TRAIN, {x: (step - int(lengths[x]), x % num_envs) for x in kept})
    obs = pool.obs()
    for back in range(lengths[kept].max(initial=0), 0, -1):
        begun, expected = lengths >= back, newest(back)
        lost |= begun & (obs != expected.obs).any(1)
        pool.step(slots[(begun & ~lost)[slots]].tolist(), np.asarray(expected.action))
        differs = ((obs := pool.obs()) != expected.next_obs).any(1) | (
            pool.reward != expected.reward
        )
        lost |= begun & (differs | pool.terminated | pool.truncated)
    pool.reset_all(Purpose.TRAIN, {x: (step, x % num_envs) for x in slots[lost[slots]].tolist()})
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
        pool.reset_all(purpose, {slot: (step, first + slot % width) for slot in slots})
        tally = Tally.start(obs := pool.obs())
        tally = tally._replace(running=np.isin(np.arange(len(obs)), slots))
        while tally.running.any():
            actions = np.asarray(act(obs.reshape(members, width, -1))).reshape(len(obs), -1)
            pool.step(np.flatnonzero(tally.running).tolist(), actions, reads_info=True)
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
