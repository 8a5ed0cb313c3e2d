"""The adapter that Playground's and Brax's environments share, as they have one interface.

The libraries' training wrappers are left out: those fold the time limit into `done`, lose an
episode's last observation and always reset to one cached state.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Bool
from mujoco import MjModel, mjx

from ddpg_jax.backends.jax_internals import without_dead_code
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.backends.types import AnyArray, PRNGKey, PyTree, Scalar
from ddpg_jax.envs.protocol import Environment, EnvParams, EnvState, Observation, Step
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec, SpecTree

# Playground's `MjxEnv` or Brax's `PipelineEnv`, of which only one may be installed.
type PhysicsEnv = Any

# Each parameter, raised to the given power, multiplies these fields of the MJX model.
_SCALED_FIELDS = {
    "gravity_scale": {"opt.gravity": 1},
    "friction_scale": {"geom_friction": 1, "pair_friction": 1},
    "damping_scale": {"dof_damping": 1, "tendon_damping": 1},
    "strength_scale": {
        **dict.fromkeys(["actuator_gainprm", "actuator_biasprm"], 1),
        **dict.fromkeys(["actuator_forcerange", "jnt_actfrcrange", "tendon_actfrcrange"], 1),
    },
    "mass_scale": {
        **dict.fromkeys(["body_mass", "body_subtreemass", "body_inertia"], 1),
        **dict.fromkeys(["dof_armature", "tendon_armature"], 1),
        **dict.fromkeys(["body_invweight0", "dof_invweight0", "tendon_invweight0"], -1),
    },
}
# Of a muscle's gain and bias parameters, these give its force. The others are lengths and ratios.
_MUSCLE_FORCES = [2, 3]
_POSE_FIELDS = {"qpos": "qpos", "q": "qpos", "mocap_pos": "mocap_pos", "mocap_quat": "mocap_quat"}
_TRAINING_WRAPPERS = ("AutoReset", "Episode", "Vmap")


class PhysicsEnvironment(Environment):
    """A Playground or Brax environment behind the `Environment` protocol.

    The library's state has a hundred or so arrays. This one's is a list of only those that a later
    step or a rendering reads.

    Args:
        env: The library's environment.
        mj_model: Its MuJoCo model, for rendering.
        model_attr: The attribute of `env` that holds its MJX model, if that can be scaled.
        limit: The time limit, in the library's steps.
        repeat: The number of the library's steps for which each action is held.
    """

    costly_reset = True

    @as_libraries_expect()
    def __init__(
        self, env: PhysicsEnv, mj_model: MjModel, model_attr: str | None, limit: int, repeat: int
    ) -> None:
        self.env, self.adapted_class = env, type(env.unwrapped).__name__
        self.default_params = dict.fromkeys(_SCALED_FIELDS, 1.0) if model_attr else {}
        self._mj_model, self._model_attr = mj_model, model_attr
        self._limit, self._repeat, self.step_seconds = limit, repeat, float(env.dt) * repeat
        # Tracing physics takes seconds, and `jit` remembers a trace.
        self._reset = _jit_physics(lambda factors, key: self._scaled_env(factors).reset(key))
        self._step = _jit_physics(lambda factors, *args: self._scaled_env(factors).step(*args))

        start = self._reset.eval_shape({}, np.zeros(2, np.uint32))
        action = jax.ShapeDtypeStruct((env.action_size,), jnp.float32)
        self._shapes = self._step.eval_shape({}, start, action)
        self._is_kept = _needed_leaves(self._shapes, functools.partial(self._step, {}), action)

    def observation_spec(self, params: EnvParams) -> SpecTree:
        return jax.tree.map(lambda x: BoundedArraySpec(x.shape, x.dtype), self._shapes.obs)

    def action_spec(self, params: EnvParams) -> BoundedArraySpec:
        return BoundedArraySpec((self.env.action_size,), np.float32, -1, 1, "action")

    def time_limit(self, params: EnvParams) -> int:
        return -(-self._limit // self._repeat)

    @as_libraries_expect()
    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        state = self._reset(self._factors(params), jax.random.key_data(key))
        return state.obs, self._compress(state)

    @as_libraries_expect()
    def step(self, key: PRNGKey, state: EnvState, action: jax.Array, params: EnvParams) -> Step:
        def substep(_: int, carry: Step) -> Step:
            after = self._step(self._factors(params), self._expand(carry.state), action)
            is_done = carry.terminated | (after.done != 0)
            return Step(after.obs, self._compress(after), carry.reward + after.reward, is_done)

        start = Step(_zeros(self._shapes.obs), state, _zeros(self._shapes.reward), jnp.bool_(False))
        if self._repeat == 1:
            return substep(0, start)
        return jax.lax.fori_loop(0, self._repeat, substep, start)

    def render(self, state: EnvState, params: EnvParams) -> np.ndarray:
        data = mujoco.MjData(self._mj_model)
        for path, leaf in jax.tree.leaves_with_path(self._expand(state)):
            if field := _pose_field(path):
                getattr(data, field)[:] = leaf
        mujoco.mj_forward(self._mj_model, data)
        renderer = _renderer(self._mj_model)
        renderer.update_scene(data, camera=0 if self._mj_model.ncam else -1)
        return renderer.render()

    def _factors(self, params: EnvParams) -> dict[str, Scalar]:
        """Returns the factors that may differ from 1, so the rest of the model is constant."""
        factors = {name: params[name] for name in _SCALED_FIELDS if name in params}
        return {name: x for name, x in factors.items() if not (type(x) is float and x == 1)}

    def _scaled_env(self, factors: dict[str, Scalar]) -> PhysicsEnv:
        """Returns the library's environment, with its MJX model scaled by these factors."""
        if not factors or not self._model_attr:
            return self.env
        env = copy.copy(self.env)
        model = getattr(env, self._model_attr)
        for name, factor in factors.items():
            for field, power in _SCALED_FIELDS[name].items():
                value = functools.reduce(getattr, field.split("."), model)
                scaled = jnp.where(_is_muscle_shape(model, field), value, value * factor**power)
                model = model.tree_replace({field: scaled})
        setattr(env, self._model_attr, model)
        return env

    def _compress(self, state: PyTree) -> list[jax.Array]:
        """Keeps only the leaves of the library's state that are read later."""
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(self._shapes), strict=True)
        return [jnp.asarray(x, like.dtype) for x, like in itertools.compress(pairs, self._is_kept)]

    def _expand(self, state: list[jax.Array]) -> PyTree:
        """Rebuilds the library's state, with zeros for the leaves that were not kept."""
        (shapes, structure), kept = jax.tree.flatten(self._shapes), iter(state)
        pairs = zip(shapes, self._is_kept, strict=True)
        return jax.tree.unflatten(structure, [next(kept) if k else _zeros(x) for x, k in pairs])


def adapt(
    env: PhysicsEnv, mj_model: MjModel, model_attr: str | None, limit: int, repeat: int = 1
) -> StaticEnv:
    """Builds a `PhysicsEnvironment`, and refuses an environment inside a training wrapper."""
    layer = env
    while layer is not env.unwrapped:
        if any(word in type(layer).__name__ for word in _TRAINING_WRAPPERS):
            raise InputError(
                f"Pass the environment without its {type(layer).__name__}, as `env.unwrapped`: "
                f"the trainer batches and restarts episodes itself."
            )
        layer = layer.env
    model_attr = model_attr if env is env.unwrapped else None
    return StaticEnv.of(PhysicsEnvironment(env, mj_model, model_attr, limit, repeat))


def _is_muscle_shape(model: mjx.Model, field: str) -> Bool[AnyArray, "actuators columns"] | bool:
    """Marks the numbers in a field that give the shape of a muscle's curves, and so never scale."""
    if field == "actuator_gainprm":
        is_muscle = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE.value
    elif field == "actuator_biasprm":
        is_muscle = model.actuator_biastype == mujoco.mjtBias.mjBIAS_MUSCLE.value
    else:
        return False
    columns = np.arange(getattr(model, field).shape[1])
    return is_muscle[:, None] & ~np.isin(columns, _MUSCLE_FORCES)[None]


def _jit_physics(function: Callable[..., PyTree]) -> Any:
    """Like `jit`, with full-precision matmuls and the threefry generator.

    Playground's authors found that physics in TF32, a GPU's default, can harm training. Both
    libraries keep keys as raw words, which JAX reads as keys of its default generator.
    """

    def traced(*args: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"), jax.default_prng_impl("threefry2x32"):
            return function(*args)

    return jax.jit(traced)


def _needed_leaves(shapes: PyTree, step: Callable[..., PyTree], action: PyTree) -> list[bool]:
    """Marks the leaves of a state that rendering, or any later observation or reward, depends on.

    It starts from the pose, and adds whatever a step reads to compute the marked leaves, until a
    fixed point is reached.
    """

    def outputs(state: PyTree, action: jax.Array) -> PyTree:
        after = step(state, action)
        return after, after.obs, after.reward, after.done

    jaxpr = jax.make_jaxpr(outputs)(shapes, action).jaxpr
    kept = [bool(_pose_field(path)) for path, _ in jax.tree.leaves_with_path(shapes)]
    while True:
        _, read = without_dead_code(jaxpr, kept + [True] * (len(jaxpr.outvars) - len(kept)))
        needed = [a or b for a, b in zip(kept, read, strict=False)]
        if needed == kept:
            return kept
        kept = needed


def _pose_field(path: KeyPath) -> str | None:
    """Returns the pose field of `MjData` that this leaf of a state holds, if any."""
    return _POSE_FIELDS.get(getattr(path[-1], "name", "")) if len(path) == 2 else None


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


@functools.lru_cache(maxsize=1)
def _renderer(mj_model: MjModel) -> mujoco.Renderer:
    return mujoco.Renderer(mj_model)
