"""An environment bound to its parameters, with flat arrays and a time limit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ddpg_jax.backends import keys
from ddpg_jax.backends.programs import is_traced, is_under_jit, is_under_shard_map
from ddpg_jax.envs import validity
from ddpg_jax.envs.params import Variation, flattened, overridden
from ddpg_jax.envs.protocol import Environment, Hosted, Step
from ddpg_jax.envs.static_env import StaticEnv, up_to_date
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import flat_bounds


class Episode(struct.PyTreeNode):
    """An episode under way. `obs` is flat, and `drawn` holds its values from `env_ranges`."""

    state: Any
    obs: jax.Array
    length: jax.Array
    drawn: dict[str, Any]


class Task:
    """Everything the trainer asks of an environment, checked against the environment's specs."""

    def __init__(self, env: Environment, variation: Variation) -> None:
        self.env, self.variation = env, variation
        with jax.ensure_compile_time_eval():  # Bounds that can be known now get checked now.
            self.params = overridden(env.default_params, variation.env_params)
            self.action_spec = env.action_spec(self.params)
            self.observation_spec = env.observation_spec(self.params)
        self.observations = Packing.of_observation(self.observation_spec)
        self.actions = Packing.of_action(self.action_spec)
        if not self.observations.size or not self.actions.size:
            raise InputError("The observation and the action each need at least one number.")

    @classmethod
    def of(cls, env: StaticEnv, config: Any) -> "Task":
        """For a prepared configuration."""
        return cls(env.env, Variation.of(config))

    @classmethod
    def checked(cls, env: StaticEnv, given: Variation) -> "Task":
        """For training, with parameters as the user gave them: its first steps are tried too."""
        task = cls.given(env, given)
        if fault := _fault(env, task):
            raise InputError(fault)
        return task

    @classmethod
    def given(cls, env: StaticEnv, given: Variation) -> "Task":
        """For parameters as the user gave them."""
        with jax.ensure_compile_time_eval():
            variation = given.checked(env.env.default_params, isinstance(env.env, Hosted))
        task = cls(env.env, variation)
        for name, ends in variation.env_ranges.items():
            for end in ends if isinstance(ends, np.ndarray) else ():
                spec = cls(env.env, Variation(variation.env_params | {name: end}, {})).action_spec
                if not spec.is_traced and spec != task.action_spec:
                    raise InputError(
                        f"env_ranges.{name} would change the action's bounds between episodes, and "
                        f"a policy has one set of them. Sweep it as env_params.{name} instead."
                    )
        return task

    @property
    def bounds(self) -> AffineBijector:
        """The map from [-1, 1] onto the flat action's bounds."""
        return AffineBijector(*flat_bounds(self.action_spec, self.actions.size))

    @property
    def param_names(self) -> list[str]:
        return list(flattened(self.params))

    def executable(self, choice: jax.Array) -> jax.Array:
        """A valid flat action from about [-1, 1], even if the actor has diverged."""
        choice = jnp.where(jnp.isnan(choice), 0, choice)
        if self.actions.choices:
            return self.actions.choices.best(choice)
        return self.bounds.forward(jnp.clip(choice, -1, 1))

    def params_of(self, episode: Episode) -> Any:
        return overridden(self.params, episode.drawn)

    def reset(self, key: jax.Array) -> Episode:
        drawn = {}
        if ranges := self.variation.env_ranges:
            key, *own = jax.random.split(key, 1 + len(ranges))
            drawn = self.variation.drawn(lambda shape: jax.random.uniform(own.pop(), shape))
        obs, state = self.env.reset(key, overridden(self.params, drawn))
        episode = Episode(state, self.observations.pack(obs), jnp.int32(0), drawn)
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
        params = self.params_of(episode)
        step = Step(*self.env.step(key, episode.state, self.actions.unpack(action), params))
        length = episode.length + 1
        late = length >= self.env.time_limit(params)
        state = jax.tree.map(_strongly_typed, step.state)
        return (
            Episode(state, self.observations.pack(step.obs), length, episode.drawn),
            _scalar("reward", step.reward, jnp.float32),
            _scalar("terminated", step.terminated, jnp.bool_),
            _scalar("truncated", step.truncated, jnp.bool_) | late,
        )


def _fault(env: StaticEnv, task: Task) -> str | None:
    """Of the environment's first steps, where they can be had at once."""
    if is_traced(task.variation):
        return None
    if isinstance(env.env, Hosted):
        return env.env.fault(overridden(env.env.default_params, task.variation.typical()))
    # Physics takes many seconds to compile, so it is tried only once training drops every step.
    # Nothing runs on one device under `shard_map`.
    if env.env.costly_reset or is_under_shard_map():
        return None
    return fault_of_first_steps(env, task)


def fault_of_first_steps(env: StaticEnv, task: Task) -> str | None:
    """What makes training on a JAX environment pointless, if anything does."""
    given = task.variation.typical()
    generator = np.random.default_rng(0)
    words = generator.integers(2**32, size=(validity.STEPS, 2, 2), dtype=np.uint32)
    choices = np.float32(generator.uniform(-1, 1, (validity.STEPS, task.actions.size)))
    if is_under_jit():
        with jax.ensure_compile_time_eval():
            steps = _nested(env, given, words, choices)
    else:
        steps = _outermost(env, given, words, choices)
    if is_traced(steps):  # The environment holds a tracer of the user's.
        return None
    *observations, reward = jax.device_get(steps)
    obs, next_obs = map(task.observations.entries, observations)
    return validity.fault(task.observations, validity.Steps(obs, next_obs, reward))


@up_to_date
def _first_steps(env: StaticEnv, given: Any, words: jax.Array, choices: jax.Array) -> Any:
    """The observations before and after one step of each episode, unrounded, and the rewards."""
    task = Task(env.env, Variation(given, {}))

    def arrays(obs: Any) -> list[jax.Array]:
        task.observations.pack(obs)  # Checks the shapes.
        return list(map(jnp.asarray, task.observations.leaves(obs)))

    def first_step(words: jax.Array, choice: jax.Array) -> Any:
        obs, state = task.env.reset(keys.wrap(words[0]), task.params)
        before, action = arrays(obs), task.actions.unpack(task.executable(choice))
        step = Step(*task.env.step(keys.wrap(words[1]), state, action, task.params))
        return before, arrays(step.obs), _scalar("reward", step.reward, jnp.float32)

    return jax.lax.map(lambda each: first_step(*each), (words, choices))


# It runs once, so only the time to compile it counts. Only an outermost `jit` takes options.
_nested = jax.jit(_first_steps, static_argnums=0)
_outermost = jax.jit(
    _first_steps, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0}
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
