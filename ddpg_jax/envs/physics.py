"""Playground's and Brax's bare environments, which share an interface, translated to ours.

Their own wrappers are left out: those fold a time limit into `done`, lose an episode's last
observation and restart from one cached state.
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

from ddpg_jax.backends.jax_internals import without_dead_code
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.envs.protocol import Environment, Step
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec

# Each parameter is a factor on these fields of the MJX model, to this power.
_SCALED = {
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
_POSE = {"qpos": "qpos", "q": "qpos", "mocap_pos": "mocap_pos", "mocap_quat": "mocap_quat"}
_TRAINING_WRAPPERS = ("AutoReset", "Episode", "Vmap")


class PhysicsEnvironment(Environment):
    """Its state is only those of the simulator's hundred or so arrays that a later step reads.

    Attributes:
        model: The attribute of `env` that holds its MJX model, if it has one.
    """

    costly_reset = True

    @as_libraries_expect()
    def __init__(self, env: Any, mj_model: Any, model: str | None, limit: int, repeat: int) -> None:
        self.env, self.adapted_class = env, type(env.unwrapped).__name__
        self.default_params = dict.fromkeys(_SCALED, 1.0) if model else {}
        self._mj_model, self._model, self._limit, self._repeat = mj_model, model, limit, repeat
        self.step_seconds = float(env.dt) * repeat
        # Tracing physics takes seconds, and `jit` remembers a trace.
        self._reset = jax.jit(
            _with_our_settings(lambda factors, key: self._with(factors).reset(key))
        )
        self._step = jax.jit(
            _with_our_settings(lambda factors, *args: self._with(factors).step(*args))
        )

        start = self._reset.eval_shape({}, np.zeros(2, np.uint32))
        action = jax.ShapeDtypeStruct((env.action_size,), jnp.float32)
        self._like = self._step.eval_shape({}, start, action)
        self._kept = _read_later(self._like, functools.partial(self._step, {}), action)

    def observation_spec(self, params: Any) -> Any:
        return jax.tree.map(lambda x: BoundedArraySpec(x.shape, x.dtype), self._like.obs)

    def action_spec(self, params: Any) -> BoundedArraySpec:
        return BoundedArraySpec((self.env.action_size,), np.float32, -1, 1, "action")

    def time_limit(self, params: Any) -> int:
        return -(-self._limit // self._repeat)

    @as_libraries_expect()
    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        state = self._reset(self._factors(params), jax.random.key_data(key))
        return state.obs, self._slim(state)

    @as_libraries_expect()
    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Step:
        def once(_: Any, so_far: Step) -> Step:
            after = self._step(self._factors(params), self._whole(so_far.state), action)
            is_done = so_far.terminated | (after.done != 0)
            return Step(after.obs, self._slim(after), so_far.reward + after.reward, is_done)

        start = Step(_zeros(self._like.obs), state, _zeros(self._like.reward), jnp.bool_(False))
        return (
            once(0, start) if self._repeat == 1 else jax.lax.fori_loop(0, self._repeat, once, start)
        )

    def render(self, state: Any, params: Any) -> np.ndarray:
        data = mujoco.MjData(self._mj_model)
        for path, leaf in jax.tree.leaves_with_path(self._whole(state)):
            if field := _pose_field(path):
                getattr(data, field)[:] = leaf
        mujoco.mj_forward(self._mj_model, data)
        renderer = _renderer(self._mj_model)
        renderer.update_scene(data, camera=0 if self._mj_model.ncam else -1)
        return renderer.render()

    def _factors(self, params: Any) -> dict[str, Any]:
        """Only those that were given, so that the rest of the model stays constant for XLA."""
        return {name: x for name, x in params.items() if x is not self.default_params[name]}

    def _with(self, factors: dict[str, Any]) -> Any:
        if not factors or not self._model:
            return self.env
        env = copy.copy(self.env)
        model = getattr(env, self._model)
        for name, factor in factors.items():
            for field, power in _SCALED[name].items():
                value = functools.reduce(getattr, field.split("."), model)
                scaled = jnp.where(_is_shape(model, field), value, value * factor**power)
                model = model.tree_replace({field: scaled})
        setattr(env, self._model, model)
        return env

    def _slim(self, state: Any) -> list[jax.Array]:
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(self._like), strict=True)
        return [jnp.asarray(x, like.dtype) for x, like in itertools.compress(pairs, self._kept)]

    def _whole(self, slim: list[jax.Array]) -> Any:
        (likes, structure), kept = jax.tree.flatten(self._like), iter(slim)
        pairs = zip(likes, self._kept, strict=True)
        return jax.tree.unflatten(structure, [next(kept) if k else _zeros(x) for x, k in pairs])


def adapted(env: Any, mj_model: Any, model: str | None, limit: int, repeat: int = 1) -> StaticEnv:
    layer = env
    while layer is not env.unwrapped:
        if any(word in type(layer).__name__ for word in _TRAINING_WRAPPERS):
            raise InputError(
                f"Pass the environment without its {type(layer).__name__}, as `env.unwrapped`: "
                f"the trainer batches and restarts episodes itself."
            )
        layer = layer.env
    own = PhysicsEnvironment(env, mj_model, model if env is layer else None, limit, repeat)
    return StaticEnv.of(own)


def _is_shape(model: Any, field: str) -> Any:
    """Which of the field's numbers give the shape of a muscle's curves, and so never scale."""
    if field == "actuator_gainprm":
        is_muscle = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE.value
    elif field == "actuator_biasprm":
        is_muscle = model.actuator_biastype == mujoco.mjtBias.mjBIAS_MUSCLE.value
    else:
        return False
    columns = np.arange(getattr(model, field).shape[1])
    return is_muscle[:, None] & ~np.isin(columns, _MUSCLE_FORCES)[None]


def _with_our_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """Playground's authors found that physics in a GPU's default of TF32 can harm training.

    Both libraries keep keys as raw words, which JAX reads as those of its default generator.
    """

    def traced(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"), jax.default_prng_impl("threefry2x32"):
            return function(*args)

    return traced


def _read_later(like: Any, step: Callable[..., Any], action: Any) -> list[bool]:
    """For each leaf of a state, whether a picture, or any later observation or reward, needs it."""

    def outputs(state: Any, action: Any) -> Any:
        after = step(state, action)
        return after, after.obs, after.reward, after.done

    jaxpr = jax.make_jaxpr(outputs)(like, action).jaxpr
    kept = [bool(_pose_field(path)) for path, _ in jax.tree.leaves_with_path(like)]
    while True:
        _, read = without_dead_code(jaxpr, kept + [True] * (len(jaxpr.outvars) - len(kept)))
        more = [a or b for a, b in zip(kept, read, strict=False)]
        if more == kept:
            return kept
        kept = more


def _pose_field(path: Any) -> str | None:
    """The field of `MjData` that this leaf of a state's physics gives."""
    return _POSE.get(getattr(path[-1], "name", "")) if len(path) == 2 else None


def _zeros(like: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)


@functools.lru_cache(maxsize=1)
def _renderer(mj_model: Any) -> Any:
    return mujoco.Renderer(mj_model)
