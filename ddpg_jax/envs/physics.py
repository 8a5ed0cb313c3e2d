"""The adapter that Playground's and Brax's environments share, as they have one interface.

The libraries' training wrappers are left out: those fold the time limit into `done`, lose an
episode's last observation and always reset to one cached state.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.tree_util import KeyPath
from mujoco import MjModel, mjx

from ddpg_jax.backends.keys import KeyData
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.backends.types import PRNGKey, PyTree, Scalar
from ddpg_jax.envs import mjx_models, mjx_warp
from ddpg_jax.envs.mjx_models import SCALED_FIELDS, Randomizer
from ddpg_jax.envs.protocol import Environment, EnvParams, EnvState, Observation, Step
from ddpg_jax.envs.slim_state import Kept, Slimming, pose_field, zeros
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec, SpecTree

# Playground's `MjxEnv` or Brax's `PipelineEnv`, of which only one may be installed.
type PhysicsEnv = Any

_TRAINING_WRAPPERS = ("AutoReset", "Episode", "Vmap")


class _Variant(NamedTuple):
    """How one episode's model differs from the environment's own.

    Attributes:
        factors: Only those that may differ from 1, so the rest of the model is constant for XLA.
        key: The randomiser's key. Each step draws the same model from it, which is never stored.
    """

    factors: dict[str, Scalar]
    key: KeyData | None


class _Extras(NamedTuple):
    """The last entry of a state. Checkpoints store these names, and older ones lack the arrays."""

    for_metrics: Kept
    model_key: KeyData | None


class PhysicsEnvironment(Environment):
    """A Playground or Brax environment behind the `Environment` protocol.

    Its state is a list of the arrays that the dynamics need, followed by `_Extras`.

    Args:
        env: The library's environment, perhaps in wrappers.
        mj_model: Its MuJoCo model, for rendering.
        model_attr: The attribute of `env.unwrapped` that holds its MJX model, if that can vary.
        limit: The time limit, in the library's steps.
        repeat: The number of the library's steps for which each action is held.
        randomizer: Draws a model for each episode.
    """

    costly_reset = True

    @as_libraries_expect()
    def __init__(
        self,
        env: PhysicsEnv,
        mj_model: MjModel,
        model_attr: str | None,
        limit: int,
        repeat: int,
        randomizer: Randomizer | None,
    ) -> None:
        self.env, self.adapted_class = env, type(env.unwrapped).__name__
        self._mj_model, self._model_attr, self._randomizer = mj_model, model_attr, randomizer
        self._limit, self._repeat, self.step_seconds = limit, repeat, float(env.dt) * repeat
        self._is_warp = mjx_warp.runs(getattr(env, "mjx_model", None))
        # Tracing physics takes seconds, and `jit` remembers a trace.
        self._reset = _jit_physics(lambda variant, key: self._varied_env(variant).reset(key))
        self._step = _jit_physics(lambda variant, *args: self._varied_env(variant).step(*args))

        def is_scratch(path: KeyPath) -> bool:
            return self._is_warp and mjx_warp.is_shared(path)

        key = np.zeros(2, np.uint32)
        variant = _Variant({}, key if randomizer else None)
        action = jax.ShapeDtypeStruct((env.action_size,), jnp.float32)
        self._shapes = self._step.eval_shape(variant, self._reset.eval_shape(variant, key), action)
        step = functools.partial(self._step, variant)
        self._slimming = Slimming.of(self._shapes, step, action, is_scratch)
        can_vary = model_attr and _reads_model(env, model_attr, self._shapes, action)
        self.default_params = dict.fromkeys(SCALED_FIELDS, 1.0) if can_vary else {}
        if randomizer and not can_vary:
            raise InputError(
                f"{type(env).__name__} cannot be randomised, as its MJX model cannot be replaced. "
                f"Each step must read `_mjx_model` (in Brax, `sys`), and a wrapper's must call "
                f"`self.env.step`."
            )

    def observation_spec(self, params: EnvParams) -> SpecTree:
        return jax.tree.map(lambda x: BoundedArraySpec(x.shape, x.dtype), self._shapes.obs)

    def action_spec(self, params: EnvParams) -> BoundedArraySpec:
        return BoundedArraySpec((self.env.action_size,), np.float32, -1, 1, "action")

    def time_limit(self, params: EnvParams) -> int:
        return -(-self._limit // self._repeat)

    @as_libraries_expect()
    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        words, model_key = jax.random.key_data(key), None
        if self._randomizer:
            words, model_key = jax.random.key_data(jax.random.split(key))
        state = self._reset(*self._aligned(_Variant(_factors(params), model_key), words))
        return state.obs, self._compress(state, model_key)

    @as_libraries_expect()
    def step(self, key: PRNGKey, state: EnvState, action: jax.Array, params: EnvParams) -> Step:
        variant = _Variant(_factors(params), state[-1].model_key)
        variant, state, action = self._aligned(variant, state, action)

        def substep(_: int, so_far: Step) -> Step:
            after = self._step(variant, self._expand(so_far.state), action)
            reward = so_far.reward + after.reward
            if self._is_warp:  # The trainer drops such a step, and restarts the episode.
                reward = jnp.where(mjx_warp.has_lost_contacts(after.data), np.nan, reward)
            # If the episode ends while the action is held, its metrics are those of its end.
            until_end = functools.partial(jnp.where, so_far.terminated)
            info = jax.tree.map(until_end, so_far.info, after.metrics)
            is_done = so_far.terminated | (after.done != 0)
            return Step(after.obs, self._compress(after, variant.key), reward, is_done, info=info)

        obs, reward, info = zeros((self._shapes.obs, self._shapes.reward, self._shapes.metrics))
        start = Step(obs, state, reward, jnp.bool_(False), info=info)
        if self._repeat == 1:
            return substep(0, start)
        return jax.lax.fori_loop(0, self._repeat, substep, start)

    def render(self, state: EnvState, params: EnvParams) -> np.ndarray:
        data = mujoco.MjData(self._mj_model)
        for path, leaf in jax.tree.leaves_with_path(self._expand(state)):
            if field := pose_field(path):
                getattr(data, field)[:] = leaf
        mujoco.mj_forward(self._mj_model, data)
        renderer = _renderer(self._mj_model)
        renderer.update_scene(data, camera=0 if self._mj_model.ncam else -1)
        return renderer.render()

    def _aligned(self, variant: _Variant, *inputs: PyTree) -> tuple[PyTree, ...]:
        """Returns its arguments, batched as Warp needs if they vary the model."""
        if self._is_warp and jax.tree.leaves(variant):
            return mjx_warp.batched_together((variant, *inputs))
        return variant, *inputs

    def _varied_env(self, variant: _Variant) -> PhysicsEnv:
        """Returns the library's environment, with its MJX model randomised and then scaled."""
        if not self._model_attr:
            return self.env
        model = getattr(self.env.unwrapped, self._model_attr)
        if self._is_warp:
            model = mjx_warp.with_wide_masks(model)
        if self._randomizer and variant.key is not None:
            model = mjx_models.randomized(model, self._randomizer, variant.key)
        return _with_model(self.env, self._model_attr, mjx_models.scaled(model, variant.factors))

    def _compress(self, state: PyTree, model_key: KeyData | None) -> EnvState:
        for_dynamics, for_metrics = self._slimming.compress(state)
        return [*for_dynamics, _Extras(for_metrics, model_key)]

    def _expand(self, state: EnvState) -> PyTree:
        return self._slimming.expand(state[:-1], state[-1].for_metrics)


def adapt(
    env: PhysicsEnv,
    mj_model: MjModel,
    model_attr: str | None,
    limit: int,
    repeat: int = 1,
    randomizer: Randomizer | None = None,
) -> StaticEnv:
    """Builds a `PhysicsEnvironment`, and refuses an environment inside a training wrapper."""
    for wrapper in _wrappers(env):
        if any(word in type(wrapper).__name__ for word in _TRAINING_WRAPPERS):
            raise InputError(
                f"Pass the environment without its {type(wrapper).__name__}, as `env.unwrapped`: "
                f"the trainer batches and restarts episodes itself. For domain randomisation, use "
                f"`dj.make(env, randomize=...)`."
            )
    return StaticEnv.of(PhysicsEnvironment(env, mj_model, model_attr, limit, repeat, randomizer))


def _factors(params: EnvParams) -> dict[str, Scalar]:
    """Returns the `*_scale` parameters that may differ from 1. A `Wrapper` may add others."""
    factors = {name: params[name] for name in SCALED_FIELDS if name in params}
    return {name: x for name, x in factors.items() if not (type(x) is float and x == 1)}


def _wrappers(env: PhysicsEnv) -> Iterator[PhysicsEnv]:
    while env is not env.unwrapped:
        yield env
        env = env.env


def _with_model(env: PhysicsEnv, model_attr: str, model: mjx.Model | None) -> PhysicsEnv:
    """Returns a copy of the environment and its wrappers, which steps another model."""
    clone = copy.copy(env)
    if env is env.unwrapped:
        setattr(clone, model_attr, model)
    else:
        clone.env = _with_model(env.env, model_attr, model)
    return clone


def _reads_model(env: PhysicsEnv, model_attr: str, state: PyTree, action: PyTree) -> bool:
    """Whether a step fails without the model, and so would use a varied one.

    It would not if, say, a wrapper holds `jax.jit(env.step)` of the original environment.
    """
    try:
        _jit_physics(_with_model(env, model_attr, None).step).eval_shape(state, action)
    except Exception:
        return True
    return False


def _jit_physics(function: Callable[..., PyTree]) -> Any:
    """Like `jit`, with full-precision matmuls and the threefry generator.

    Playground's authors found that physics in TF32, a GPU's default, can harm training. Both
    libraries keep keys as raw words, which JAX reads as keys of its default generator.
    """

    def traced(*args: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"), jax.default_prng_impl("threefry2x32"):
            return function(*args)

    return jax.jit(traced)


@functools.lru_cache(maxsize=1)
def _renderer(mj_model: MjModel) -> mujoco.Renderer:
    return mujoco.Renderer(mj_model)
