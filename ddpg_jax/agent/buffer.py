"""Replay for a loop of the user's own."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm import sampling
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import keys
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Batch, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing


class Buffer(struct.PyTreeNode):
    """The newest transitions. A pytree whose methods are pure; under `scan` it changes in place."""

    replay: Replay
    cursor: Cursor
    actions: Packing = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, config: Config, state: LearnerState) -> Self:
        """With room for `config.buffer_size` transitions of the shapes that `state` takes."""
        sizes = config.num_envs, state.observations.size, state.actions.size
        capacity = Schedule.capacity_for(config, config.buffer_size)
        replay = Replay.empty(capacity, *sizes, config.priority_exponent is not None)
        return cls.around(replay, state.actions)

    @classmethod
    def around(cls, replay: Replay, actions: Packing) -> Self:
        """Starting from the first row."""
        return cls(replay, Cursor(jnp.int32(0), jnp.int32(0)), actions)

    def add(self, transitions: Transition) -> Self:
        """With one more vector step, or a stack of them."""
        replay = self.replay
        transitions.check(replay.num_envs, replay.obs_size, replay.action_size)
        if transitions.reward.ndim == 1:
            cursor = self.cursor.moved(replay.num_envs, replay.capacity)
            return self.replace(replay=replay.add(self.cursor, transitions), cursor=cursor)
        if transitions.reward.size > replay.capacity:
            raise InputError(
                f"These {transitions.reward.size:,} transitions do not fit in a buffer_size of "
                f"{replay.capacity:,}."
            )
        return jax.lax.scan(lambda buffer, step: (buffer.add(step), None), self, transitions)[0]

    def sample(self, config: Config, key: Any, state: LearnerState | None = None) -> Batch:
        """A batch of n-step windows, with every random number that an update needs.

        Given `state`, a window of discrete actions ends where its policy would have left it.
        """
        if not isinstance(self.cursor.filled, jax.core.Tracer) and not int(self.cursor.filled):
            raise InputError("The buffer is empty. Add transitions before sampling.")
        key = keys.wrap(keys.root(key))
        drawn = sampling.draws_from(config, self.replay.capacity, self.actions, key)
        return sampling.sample(config, self.replay, self.cursor, drawn, state)

    def reprioritize(self, config: Config, batch: Batch, info: dict[str, jax.Array]) -> Self:
        """With the errors that `update` returned for `batch`. Uniform replay ignores them."""
        return self.replace(replay=sampling.reprioritized(config, self.replay, batch, info))
