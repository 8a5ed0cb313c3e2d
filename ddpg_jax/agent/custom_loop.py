"""For a custom training loop: its replay buffer and specs. Also starting a run from logged data."""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax import envs
from ddpg_jax.agent import agent, custom_parts, goals
from ddpg_jax.agent.logged_data import check_actions
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm import learner, sampling
from ddpg_jax.algorithm.losses import Info
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import keys, programs
from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.buffers.layout import Layout
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.buffers.transitions import Batch, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import BoundedArraySpec


class Buffer(struct.PyTreeNode):
    """A replay buffer that keeps the newest transitions.

    It is a pytree, and its methods are pure: they return a new buffer. Under `jax.lax.scan` it is
    updated in place.
    """

    replay: Replay
    cursor: Cursor
    actions: Packing = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, config: Config, state: LearnerState) -> Self:
        """Returns a buffer for `config.buffer_size` transitions of the shapes in `state`."""
        num_envs = config.vector_size
        capacity = Schedule.capacity_for(config.replace(num_envs=num_envs), config.buffer_size)
        layout = Layout.for_any_transitions(config, state.observations, state.actions)
        replay = Replay.empty(capacity, num_envs, layout, config.priority_exponent is not None)
        return cls.around(replay, state.actions)

    @classmethod
    def around(cls, replay: Replay, actions: Packing) -> Self:
        """Wraps existing storage, to be written from its first row."""
        return cls(replay, Cursor(jnp.int32(0), jnp.int32(0)), actions)

    def add(self, transitions: Transition) -> Self:
        """Adds one vector step `[envs]`, or a stack of them `[steps, envs]`."""
        replay = self.replay
        transitions.check(replay.num_envs, replay.layout.observations.size, self.actions.size)
        if transitions.reward.ndim == 1:
            transitions = jax.tree.map(lambda x: x[None], transitions)
        if transitions.reward.size > replay.capacity:
            raise InputError(
                f"These {transitions.reward.size:,} transitions do not fit in a buffer_size of "
                f"{replay.capacity:,}."
            )
        return type(self)(*replay.extended(self.cursor, transitions), self.actions)

    def sample(
        self, config: Config, key: int | PRNGKey, state: LearnerState | None = None
    ) -> Batch:
        """Samples `config.batch_size` n-step transitions, with the noise that an update needs.

        Args:
            config: Gives the batch size, `n_step`, `gamma` and the settings of prioritised replay.
            key: A PRNG key or an integer seed.
            state: With discrete actions, a window ends before one that this learner would not take.
        """
        if not isinstance(self.cursor.filled, jax.core.Tracer) and not int(self.cursor.filled):
            raise InputError("The buffer is empty. Add transitions before sampling.")
        words = keys.words(keys.key_of(key), *sampling.shapes(config, self.actions))
        draws = sampling.draws(config, self.replay.capacity, *words)
        layout = self.replay.layout
        if config.hindsight is not None and not layout.has_hindsight:
            raise InputError("For hindsight, make the buffer with a config that has hindsight.")
        run_goals = goals.of_config(config, layout.observations, layout.frames)
        return sampling.sample(config, self.replay, self.cursor, draws, state, goals=run_goals)

    def reprioritize(self, config: Config, batch: Batch, info: Info) -> Self:
        """Sets priorities from the `info` that `update` returned. Uniform replay ignores it."""
        return self.replace(replay=sampling.reprioritize(config, self.replay, batch, info))


def specs_of(
    env: object, env_params: Mapping[str, object] | None = None
) -> tuple[PyTree, BoundedArraySpec]:
    """Returns an environment's observation spec and action spec, as `learner.init` takes them."""
    task = Task.from_input(envs.resolve(env), Variation(dict(env_params or {}), {}))
    return task.observation_spec, task.action_spec


def prefill(env: object, config: Config, seed: int | PRNGKey, log: Transition) -> agent.TrainState:
    """Returns a state for `train`, with logged transitions in its replay buffer and statistics.

    Args:
        env: The environment, in any form that `train` takes.
        config: The configuration that the run will have.
        seed: The seed of the new agent.
        log: Transitions with one leading axis, whose actions are within the environment's bounds.
    """
    if config.is_offline:
        raise InputError("With num_envs=0 there is no replay buffer. Pass the log as `data`.")
    env, steps = envs.resolve(env), log.as_steps(config.num_envs)
    prepared = agent.prepare(env, config)
    capacity = Schedule.capacity_for(config, len(steps.reward))
    state = agent.init(custom_parts.keyed(env, prepared), capacity, prepared, keys.root(seed))
    _check_room_for_ends(state.replay, steps)
    replay = Buffer.around(state.replay, state.learner.actions).add(steps).replay
    check_actions(log, Task.of(env, prepared).bounds)
    state = state.replace(learner=learner.observe(prepared, state.learner, steps), replay=replay)
    return agent.TrainState(state.without_records(), 0, Cursor().advance(capacity, capacity))


def _check_room_for_ends(replay: Replay, steps: Transition) -> None:
    """Refuses a log, such as a shuffled one, that would lose final observations at once."""
    if replay.layout.is_packed or programs.is_traced(steps):
        return
    assert replay.episodes is not None
    if (ends := int(steps.has_finished.sum(0).max())) >= replay.episodes.slots:
        raise InputError(
            f"The log's episodes, or its runs of consecutive rows, last about "
            f"{len(steps.reward) / ends:.1f} steps, and replay would lose most of their final "
            f"observations. Set mean_episode_length=1, in the run's config too."
        )
