"""Hindsight experience replay, with the `future` strategy (Andrychowicz et al. 2017).

A relabelled sample pursues the goal that its episode achieved at the same step or a later one. Its
n-step window ends at that step at the latest, since what the episode did next had another aim.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from ddpg_jax.algorithm import noise
from ddpg_jax.backends.types import Scalar
from ddpg_jax.buffers.priorities import Rows
from ddpg_jax.buffers.replay import Cursor, Relabelling, Replay
from ddpg_jax.buffers.transitions import Obs, Outcome, Transition, is_valid
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing, Part

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"

type _Goal = Float[Array, "*batch goal"]
# Maps rows of achieved and of desired goals, in their declared shape and dtype, to rewards.
type GoalReward = Callable[[Array, Array], Float[Array, " rows"]]


@dataclasses.dataclass(frozen=True)
class Goals:
    """The goals in an agent's observations, and the reward for them.

    Attributes:
        observations: The packing of the agent's observation.
        frames: The packing of one frame of it.
    """

    observations: Packing
    frames: Packing
    reward: GoalReward

    def __post_init__(self) -> None:
        achieved, desired = (goal_part(self.frames, key) for key in (_ACHIEVED, _DESIRED))
        if (achieved.shape, achieved.choices) != (desired.shape, desired.choices):
            raise InputError(
                f"hindsight needs goals that are alike, but has {achieved} and {desired}."
            )

    def relabelling(
        self,
        replay: Replay,
        cursor: Cursor,
        rows: Rows,
        bits: UInt32[Array, "2 batch"],
        share: Scalar,
    ) -> Relabelling:
        """Picks a future goal for each of `rows` with probability `share`."""
        offset, future = replay.future(cursor, rows, bits[0])
        is_relabelled = (noise.uniform(bits[1]) < share) & (
            future.outcome != float(Outcome.DROPPED)
        )
        goal = self._latest(future.next_obs, _ACHIEVED)
        apply = functools.partial(self._relabelled, goal=goal, is_relabelled=is_relabelled)
        return Relabelling(apply, jnp.where(is_relabelled, offset + 1, replay.capacity))

    def for_statistics(self, step: Transition, is_relabelled: Bool[Array, ""]) -> Transition:
        """Returns a vector step on the scale of relabelled samples, for the normalisers.

        The environment's own steps may hardly ever earn a reward, and may all have one goal.
        """
        reached = self._relabelled(step, self._latest(step.next_obs, _ACHIEVED), jnp.bool_(True))
        reward = jnp.where(abs(reached.reward) > abs(step.reward), reached.reward, step.reward)
        return step._replace(obs=jnp.where(is_relabelled, reached.obs, step.obs), reward=reward)

    def _relabelled(self, old: Transition, goal: _Goal, is_relabelled: Array) -> Transition:
        """Replaces only the goal's share of the reward, so that a penalty for a crash stays."""
        achieved, desired = (self._latest(old.next_obs, key) for key in (_ACHIEVED, _DESIRED))
        goal = jnp.broadcast_to(goal, desired.shape)
        is_relabelled = jnp.broadcast_to(is_relabelled, old.reward.shape)
        before, after = self._rewards(jnp.stack([achieved] * 2), jnp.stack([desired, goal]))
        reward = jnp.where(is_relabelled, old.reward - before + after, old.reward)
        return old._replace(
            obs=self._with_goal(old.obs, goal, is_relabelled),
            reward=jnp.where(is_valid(reward), reward, 0),
            outcome=jnp.where(is_valid(reward), old.outcome, int(Outcome.DROPPED)),
            next_obs=self._with_goal(old.next_obs, goal, is_relabelled),
        )

    def _rewards(self, achieved: _Goal, desired: _Goal) -> Float[Array, "*batch"]:
        part = goal_part(self.frames, _DESIRED)
        rows = (part.unflat(goals.reshape(-1, part.size)) for goals in (achieved, desired))
        return self.reward(*rows).reshape(achieved.shape[:-1])

    def _latest(self, obs: Obs, key: str) -> _Goal:
        """Returns a goal of the newest frame."""
        stacked = self.observations.pieces(obs)[goal_part(self.observations, key)]
        return stacked[..., -goal_part(self.frames, key).size :]

    def _with_goal(self, obs: Obs, goal: _Goal, is_relabelled: Bool[Array, "*batch"]) -> Obs:
        pieces, part = self.observations.pieces(obs), goal_part(self.observations, _DESIRED)
        in_each_frame = jnp.concatenate([goal] * (part.size // goal.shape[-1]), -1)
        pieces[part] = jnp.where(is_relabelled[..., None], in_each_frame, pieces[part])
        return jnp.concatenate(list(pieces.values()), -1)


def goal_part(observations: Packing, key: str = _DESIRED) -> Part:
    """Returns the part of an observation that holds a goal, or raises if there is none."""
    if len(parts := observations.under(key)) != 1:
        raise InputError(
            f"hindsight needs a dict observation with one array under {_ACHIEVED!r} and one under "
            f"{_DESIRED!r}, but there is {observations}."
        )
    return parts[0]
