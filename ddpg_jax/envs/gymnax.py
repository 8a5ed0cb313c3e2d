"""The adapter for gymnax's environments. Importing this module starts JAX's backend."""

import functools
import itertools
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.environment import Environment as GymnaxEnv

from ddpg_jax.backends.programs import as_libraries_expect, is_traced
from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.envs.libraries import checking_options
from ddpg_jax.envs.protocol import Environment, EnvParams, EnvState, Observation, Step
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec, SpecTree

# What gymnax's info repeats of the step itself, and `LogWrapper`'s of earlier episodes.
_BOOKKEEPING = (
    *("discount", "terminated", "truncated", "final_observation", "returned_episode"),
    *("returned_episode_returns", "returned_episode_lengths", "returned_episode_valid"),
)


class GymnaxEnvironment(Environment):
    """A gymnax environment, bare or wrapped, behind the `Environment` protocol."""

    def __init__(self, env: GymnaxEnv) -> None:
        # A wrapper forwards `step_env` to the environment inside, which would bypass the wrapper.
        self.is_bare = all(
            getattr(type(env), method, None) is getattr(GymnaxEnv, method)
            for method in ("reset", "step")
        )
        self.env, self.adapted_class = env, type(env).__name__
        with jax.ensure_compile_time_eval():
            self.default_params = env.default_params

    def observation_spec(self, params: EnvParams) -> SpecTree:
        return _spec(self.env.observation_space(params), "observation")

    def action_spec(self, params: EnvParams) -> BoundedArraySpec:
        return _spec(self.env.action_space(params), "action")

    @as_libraries_expect()
    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        return (self.env.reset_env if self.is_bare else self.env.reset)(key, params)

    @as_libraries_expect()
    def step(self, key: PRNGKey, state: EnvState, action: jax.Array, params: EnvParams) -> Step:
        if self.is_bare:
            obs, state, reward, terminated, info = self.env.step_env(key, state, action, params)
            truncated = self.env.is_truncated(state, params)
        else:
            stepped = _step(self.env, key, state, action, params)
            _, state, reward, terminated, truncated, info = stepped
            obs = info["final_observation"]
        info = {name: x for name, x in (info or {}).items() if name not in _BOOKKEEPING}
        return Step(obs, state, reward, terminated, truncated, info)

    def time_limit(self, params: EnvParams) -> jax.Array:
        # gymnax reports truncation itself, so this is a backstop that must not come first.
        return jnp.maximum(super().time_limit(params), getattr(params, "max_steps_in_episode", 0))

    def render(self, state: EnvState, params: EnvParams) -> np.ndarray | None:
        if not hasattr(self.env, "render"):
            return None
        from matplotlib import pyplot  # Slow to import.

        figure, _ = self.env.render(state, params)
        figure.canvas.draw()
        image = np.array(figure.canvas.buffer_rgba())
        pyplot.close(figure)
        return image


def names() -> list[str]:
    """Returns the names of gymnax's environments."""
    return list(gymnax.registered_envs)


def named(name: str) -> StaticEnv:
    """Makes the gymnax environment of this name."""
    return load(name, {})


def load(name: str, options: dict[str, object]) -> StaticEnv:
    """Like `named`, with arguments for its constructor."""
    with jax.ensure_compile_time_eval(), checking_options(name, options):
        env, _ = gymnax.make(name, **options)
    return adapt(env)


def adapt(env: GymnaxEnv) -> StaticEnv:
    """Adapts a gymnax environment, and checks that any wrapper keeps the final observation."""
    static = StaticEnv.of(adapted := GymnaxEnvironment(env))
    if not adapted.is_bare:
        _check_final_observation(static)
    return static


@functools.lru_cache(maxsize=64)
@as_libraries_expect()
def _check_final_observation(static: Any) -> None:
    """Refuses a wrapper that changes only `obs`: replay would mix two kinds of observation."""
    env, params = static.env.env, static.env.default_params
    with jax.ensure_compile_time_eval():
        key = jax.random.key(0)
        action = env.action_space(params).sample(key)
        obs, _, _, *ends, info = _step(env, key, env.reset(key, params)[1], action, params)
        final = info.get("final_observation")
        if is_traced(obs, ends):
            return
        pairs = itertools.zip_longest(jax.tree.leaves(obs), jax.tree.leaves(final))
        if final is None or not (any(ends) or all(_are_close(*pair) for pair in pairs)):
            raise InputError(
                f"{type(env).__name__}.step must treat info['final_observation'] as it treats the "
                f"observation, since an episode's last one is found only there."
            )


def _step(env: GymnaxEnv, *args: PyTree) -> tuple[PyTree, ...]:
    """Returns `(obs, state, reward, terminated, truncated, info)`.

    It also handles `LegacyStepAPIWrapper`, which returns `done` and moves the two flags to `info`.
    """
    if len(result := env.step(*args)) != 5:
        return result
    *first, done, info = result
    if not {"terminated", "truncated"} <= info.keys():
        raise InputError(
            f"{type(env).__name__}.step gives one `done`, so a time limit cannot be told from a "
            f"real end. Return (obs, state, reward, terminated, truncated, info), as gymnax does."
        )
    is_time_limit = jnp.logical_and(info["truncated"], jnp.logical_not(info["terminated"]))
    return *first, jnp.logical_and(done, ~is_time_limit), info["truncated"], info


def _are_close(a: jax.Array, b: jax.Array) -> bool:
    return jnp.shape(a) == jnp.shape(b) and bool(jnp.allclose(a, b, equal_nan=True))


def _spec(space: spaces.Space, name: str) -> SpecTree:
    match space:
        case spaces.Box():
            return BoundedArraySpec(space.shape, space.dtype, space.low, space.high, name)
        case spaces.Discrete():
            return BoundedArraySpec((), space.dtype, 0, space.n - 1, name)
        case spaces.Dict():
            return {key: _spec(part, f"{name}[{key!r}]") for key, part in space.spaces.items()}
        case spaces.Tuple():
            return tuple(_spec(part, f"{name}[{i}]") for i, part in enumerate(space.spaces))
    raise InputError(f"The {name} space must be a gymnax Box, Discrete, Dict or Tuple: {space!r}.")
