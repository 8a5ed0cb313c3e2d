"""An environment bound to its parameters, with flat arrays and a time limit."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.bijectors import AffineBijector
from ddpg_jax.envs.params import overridden
from ddpg_jax.envs.protocol import Environment, Step
from ddpg_jax.errors import InputError
from ddpg_jax.specs import Packing, check_action_spec, flat_bounds


class Episode(struct.PyTreeNode):
    """An episode under way: the environment's state, its flat observation and the steps taken."""

    state: Any
    obs: jax.Array
    length: jax.Array


class Task:
    """Everything the trainer asks of an environment, checked against the environment's specs."""

    def __init__(self, env: Environment, overrides: Mapping[str, Any]) -> None:
        self.env = env
        with jax.ensure_compile_time_eval():  # Bounds that can be known now get checked now.
            self.params = overridden(env.default_params, overrides)
            self.action_spec = env.action_spec(self.params)
            self.observation_spec = env.observation_spec(self.params)
        self.observations = Packing.of("observation", self.observation_spec)
        check_action_spec(self.action_spec)
        self.actions = Packing.of("action", self.action_spec)
        if not self.observations.size or not self.actions.size:
            raise InputError("The observation and the action each need at least one number.")

    @property
    def bounds(self) -> AffineBijector:
        """The map from [-1, 1] onto the flat action's bounds."""
        return AffineBijector(*flat_bounds(self.action_spec))

    def reset(self, key: jax.Array) -> Episode:
        obs, state = self.env.reset(key, self.params)
        episode = Episode(state, self.observations.pack(obs), jnp.int32(0))
        # A loop's carry needs one type, and `reset` often gives 0 where `step` gives a float.
        stepped = jax.eval_shape(self.step, key, episode, self.bounds.low)[0].state
        structures: list[Any] = [jax.tree.structure(state), jax.tree.structure(stepped)]
        if structures[0] != structures[1]:
            raise InputError(
                f"The environment's state is {structures[0]} after reset, "
                f"but {structures[1]} after a step."
            )
        return episode.replace(state=jax.tree.map_with_path(_as_stepped, state, stepped))

    def step(
        self, key: jax.Array, episode: Episode, action: jax.Array
    ) -> tuple[Episode, jax.Array, jax.Array, jax.Array]:
        """Returns the episode, the reward, and whether it terminated and was truncated."""
        step = Step(*self.env.step(key, episode.state, self.actions.unpack(action), self.params))
        length = episode.length + 1
        late = length >= self.env.time_limit(self.params)
        state = jax.tree.map(_strongly_typed, step.state)
        return (
            Episode(state, self.observations.pack(step.obs), length),
            _scalar("reward", step.reward, jnp.float32),
            _scalar("terminated", step.terminated, jnp.bool_),
            _scalar("truncated", step.truncated, jnp.bool_) | late,
        )


def _scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    if jnp.size(value) != 1:
        raise InputError(f"{name} must have shape () or (1,), but has shape {jnp.shape(value)}.")
    return jnp.asarray(value).astype(dtype).reshape(())


def _strongly_typed(leaf: Any) -> jax.Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype) if leaf.weak_type else leaf


def _as_stepped(path: Any, leaf: Any, stepped: jax.ShapeDtypeStruct) -> jax.Array:
    leaf = _strongly_typed(leaf)
    if leaf.shape != stepped.shape:
        raise InputError(
            f"The environment's state{jax.tree_util.keystr(path)} has shape {leaf.shape} "
            f"after reset, but {stepped.shape} after a step."
        )
    return leaf if leaf.dtype == stepped.dtype else leaf.astype(stepped.dtype)
