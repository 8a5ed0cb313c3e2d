"""An environment bound to its parameters, with flat observations and actions and a time limit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.fingerprints import Fingerprint, traced
from ddpg_jax.backends.programs import is_traced, is_under_jit, is_under_shard_map
from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.buffers.transitions import Action, Obs
from ddpg_jax.config.config import Config
from ddpg_jax.envs import validity
from ddpg_jax.envs.params import Overrides, Variation, override
from ddpg_jax.envs.protocol import Environment, EnvParams, EnvState, Hosted, Observation, Step
from ddpg_jax.envs.static_env import StaticEnv, read_specs, retrace_if_changed
from ddpg_jax.errors import InputError
from ddpg_jax.spaces import framing
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.framing import Framing
from ddpg_jax.spaces.packing import SMALLEST_IMAGE, Packing
from ddpg_jax.spaces.specs import flat_bounds

_NO_LIMIT = 2**30
# The parameters that hold the time limit in gymnax, Gymnasium and dm_control.
_TIME_LIMITS = ("max_steps_in_episode", "max_episode_steps", "time_limit")


class Episode(struct.PyTreeNode):
    """An episode in progress.

    Attributes:
        state: The environment's own state.
        obs: The latest observation, flattened.
        length: The number of steps that the environment has taken so far.
        drawn: The parameters that were sampled from `env_ranges` for this episode.
    """

    state: EnvState
    obs: Float[Array, " obs"]
    length: Int[Array, ""]
    drawn: Overrides


class Stepped(NamedTuple):
    """The result of one of the agent's steps.

    Attributes:
        info: The single numbers in the environment's info. A nested one has a name such as "a/b".
    """

    episode: Episode
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]
    truncated: Bool[Array, ""]
    info: dict[str, Float[Array, ""]]


class Task:
    """An environment as the trainer sees it, with every result checked against the specs.

    Attributes:
        params: The environment's default parameters, with `env_params` applied.
        frames: Converts between the environment's observations and flat vectors.
        observations: The same for the agent's observations, which may be stacks of those frames.
        actions: Converts between the environment's actions and flat vectors.
    """

    def __init__(
        self, env: Environment, variation: Variation, framing: Framing | None = None
    ) -> None:
        self.env, self.variation, self.framing = env, variation, framing or Framing()
        self.params, specs = read_specs(env, variation.env_params)
        self.frame_spec, self.action_spec = specs
        self.frames = Packing.of_observation(self.frame_spec)
        self.observation_spec = self.framing.stacked_spec(self.frame_spec)
        self.observations = Packing.of_observation(self.observation_spec)
        self.actions = Packing.of_action(self.action_spec)
        for frame, stack in zip(self.frames.parts, self.observations.parts, strict=True):
            if stack != frame and stack.image_axes and stack.image_axes[0] == 0:
                raise InputError(
                    f"A stack of {stack.shape[0]} frames of {frame} would be taken for an image "
                    f"whose height is time. Set frame_stack below {SMALLEST_IMAGE}."
                )
        if not self.observations.size or not self.actions.size:
            raise InputError("The observation and the action each need at least one number.")

    @classmethod
    def of(cls, env: StaticEnv, config: Config) -> "Task":
        """Builds the task for a prepared config, whose parameters have already been validated."""
        return cls(env.env, Variation.of(config), config.framing)

    @classmethod
    def checked(cls, env: StaticEnv, variation: Variation) -> "Task":
        """Like `from_input`, but also refuses an environment whose first steps are unusable."""
        task = cls.from_input(env, variation)
        if problem := _diagnose_before_training(env, task):
            raise InputError(problem)
        return task

    @classmethod
    def from_input(cls, env: StaticEnv, variation: Variation) -> "Task":
        """Builds the task from parameters as the user gave them, and validates those."""
        with jax.ensure_compile_time_eval():
            variation = variation.validated(env.env.default_params, isinstance(env.env, Hosted))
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
        """The affine map from [-1, 1] onto the bounds of the flat action."""
        return AffineBijector(*flat_bounds(self.action_spec, self.actions.size))

    @property
    def stated_time_limit(self) -> int:
        """The most steps of the agent in an episode, as far as that is known when compiling.

        It is 1 if the run sets the limit, since that number is traced.
        """
        params = self.env.default_params
        if any(name.endswith(_TIME_LIMITS) for given in self.variation for name in given):
            return 1
        with jax.ensure_compile_time_eval():
            # Libraries truncate by themselves, and `time_limit` is then only a backstop.
            of_libraries = (
                getattr(self.env, "max_episode_steps", None),
                getattr(params, "max_steps_in_episode", None),
            )
            limits = [x for x in (self.env.time_limit(params), *of_libraries) if not is_traced(x)]
            limit = min((int(x) for x in limits if x and x < _NO_LIMIT), default=_NO_LIMIT)
        return max(-(-limit // self.framing.action_repeat), 1)

    def to_env_action(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch action"]:
        """Maps an action in about [-1, 1] to a valid flat action, even if the actor has diverged.

        A continuous action is clipped and rescaled to its bounds. A discrete one becomes one-hot.
        """
        action = jnp.where(jnp.isnan(action), 0, action)
        if self.actions.choices:
            return self.actions.choices.one_hot_argmax(action)
        return self.bounds.forward(jnp.clip(action, -1, 1))

    def params_of(self, episode: Episode) -> EnvParams:
        """Returns the parameters of an episode, including those that were sampled for it."""
        return override(self.params, episode.drawn)

    def reset(self, key: PRNGKey) -> Episode:
        """Starts an episode, with new samples from `env_ranges`."""
        drawn = {}
        if ranges := self.variation.env_ranges:
            key, *subkeys = jax.random.split(key, 1 + len(ranges))
            drawn = self.variation.sample(lambda shape: jax.random.uniform(subkeys.pop(), shape))
        obs, state = self.env.reset(key, override(self.params, drawn))
        obs = framing.stack(self.frames, [self.frames.pack(obs)] * self.framing.frame_stack)
        episode = Episode(state, obs, jnp.int32(0), drawn)
        # A loop's carry needs one type, and `reset` often gives 0 where `step` gives a float.
        stepped = jax.eval_shape(self._take, key, episode, self.bounds.low, obs).episode.state
        before: object = jax.tree.structure(state)
        if before != (after := jax.tree.structure(stepped)):
            raise InputError(
                f"The environment's state is {before} after reset, but {after} after a step."
            )
        return episode.replace(state=jax.tree.map_with_path(_as_stepped, state, stepped))

    def step(self, key: PRNGKey, episode: Episode, action: Float[Array, " action"]) -> Stepped:
        """Holds a flat action for `action_repeat` steps, or to the episode's end.

        The rewards of those steps are summed, and the info is that of the last.
        """

        def take(key: PRNGKey, before: Episode) -> Stepped:
            return self._take(key, before, action, episode.obs)

        def repeat(index: Int[Array, ""], so_far: Stepped) -> Stepped:
            after = take(jax.random.fold_in(key, index), so_far.episode)
            after = after._replace(reward=so_far.reward + after.reward)
            return loops.kept_if(so_far.terminated | so_far.truncated, so_far, after)

        if self.framing.action_repeat == 1:
            return take(key, episode)
        # Every step is in the loop, so that physics is compiled once.
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(take, key, episode)[1:])
        return jax.lax.fori_loop(0, self.framing.action_repeat, repeat, Stepped(episode, *blank))

    def _take(self, key: PRNGKey, episode: Episode, action: Action, stack: Obs) -> Stepped:
        """Takes one step of the environment, and pushes its frame onto `stack`."""
        params = self.params_of(episode)
        step = Step(*self.env.step(key, episode.state, self.actions.unpack(action), params))
        obs = framing.pushed(self.frames, stack, self.frames.pack(step.obs))
        state, length = jax.tree.map(_strongly_typed, step.state), episode.length + 1
        is_out_of_time = length >= self.env.time_limit(params)
        return Stepped(
            Episode(state, obs, length, episode.drawn),
            _scalar("reward", step.reward, jnp.float32),
            _scalar("terminated", step.terminated, jnp.bool_),
            _scalar("truncated", step.truncated, jnp.bool_) | is_out_of_time,
            _numbers_in(step.info),
        )


def with_variation(env: StaticEnv, variation: Variation) -> StaticEnv:
    """Also keys the environment's compiled programs on its trace with these parameters as tracers.

    Its own fingerprint uses the defaults, and a default of 0 can hide a term from that trace.
    """

    def first_step(root: keys.KeyData, variation: Variation) -> PyTree:
        task, key = Task(env.env, variation), keys.wrap(root)
        return task.bounds, task.step(key, episode := task.reset(key), task.bounds.low), episode

    if isinstance(env.env, Hosted) or not any(variation):
        return env
    fingerprint = Fingerprint.of(lambda: traced(first_step, keys.root(0), variation)[0])
    return env.with_fingerprint(fingerprint)


def _diagnose_before_training(env: StaticEnv, task: Task) -> str | None:
    """Diagnoses the environment's first steps, if they can be computed now and cheaply."""
    if is_traced(task.variation):
        return None
    if isinstance(env.env, Hosted):
        return env.env.diagnose(override(env.env.default_params, task.variation.midpoint()))
    # Physics takes many seconds to compile, so it is tried only once training drops every step.
    # Nothing runs on one device under `shard_map`.
    if env.env.costly_reset or is_under_shard_map():
        return None
    return diagnose_first_steps(env, task)


def diagnose_first_steps(env: StaticEnv, task: Task) -> str | None:
    """Returns why a JAX environment's first steps are unusable for training, or None."""
    overrides = task.variation.midpoint()
    generator = np.random.default_rng(0)
    words = generator.integers(2**32, size=(validity.STEPS, 2, 2), dtype=np.uint32)
    actions = np.float32(generator.uniform(-1, 1, (validity.STEPS, task.actions.size)))
    if is_under_jit():
        with jax.ensure_compile_time_eval():
            steps = _nested_jit(env, overrides, words, actions)
    else:
        steps = _outermost_jit(env, overrides, words, actions)
    if is_traced(steps):  # The environment holds a tracer of the user's.
        return None
    *observations, reward = jax.device_get(steps)
    obs, next_obs = map(task.observations.entries, observations)
    return validity.diagnose(task.observations, obs, next_obs, reward)


@retrace_if_changed
def _first_steps(
    env: StaticEnv, overrides: Overrides, words: keys.KeyData, actions: Float[Array, "steps action"]
) -> PyTree:
    """Takes one step in each of several episodes, and returns `(obs, next_obs, reward)`.

    The observations keep their own dtypes, so that a loss of precision in float32 can be seen.
    """
    task = Task(env.env, Variation(overrides, {}))

    def arrays(obs: Observation) -> list[jax.Array]:
        task.observations.pack(obs)  # Checks the shapes.
        return list(map(jnp.asarray, task.observations.leaves(obs)))

    def first_step(words: keys.KeyData, unit_action: Float[Array, " action"]) -> PyTree:
        obs, state = task.env.reset(keys.wrap(words[0]), task.params)
        before, action = arrays(obs), task.actions.unpack(task.to_env_action(unit_action))
        step = Step(*task.env.step(keys.wrap(words[1]), state, action, task.params))
        return before, arrays(step.obs), _scalar("reward", step.reward, jnp.float32)

    return jax.lax.map(lambda inputs: first_step(*inputs), (words, actions))


# It runs once, so only the time to compile it counts. Only an outermost `jit` takes options.
_nested_jit = jax.jit(_first_steps, static_argnums=0)
_outermost_jit = jax.jit(
    _first_steps, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0}
)


def _scalar(name: str, value: ArrayLike, dtype: DTypeLike) -> Shaped[Array, ""]:
    if jnp.size(value) != 1:
        raise InputError(f"{name} must have shape () or (1,), but has shape {jnp.shape(value)}.")
    return jnp.asarray(value).astype(dtype).reshape(())


def _numbers_in(info: PyTree) -> dict[str, Float[Array, ""]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): _scalar("info", x, jnp.float32)
        for path, x in jax.tree.leaves_with_path(dict(info or {}))
        if jnp.size(x) == 1 and not keys.is_key(jnp.asarray(x))
    }


def _strongly_typed(leaf: ArrayLike) -> jax.Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype) if leaf.weak_type else leaf


def _as_stepped(path: KeyPath, leaf: ArrayLike, stepped: jax.ShapeDtypeStruct) -> jax.Array:
    """Casts a leaf of the initial state to the dtype that it has after a step."""
    leaf = _strongly_typed(leaf)
    if leaf.shape != stepped.shape:
        raise InputError(
            f"The environment's state{jax.tree_util.keystr(path)} has shape {leaf.shape} "
            f"after reset, but {stepped.shape} after a step."
        )
    return leaf if leaf.dtype == stepped.dtype else leaf.astype(stepped.dtype)
