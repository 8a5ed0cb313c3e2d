"""`make`, which gives any JAX environment as an `Environment`, and a base class to wrap one."""

import copy
from typing import Any, Self

import jax
from jax.typing import ArrayLike

from ddpg_jax.backends.types import PRNGKey
from ddpg_jax.envs import EnvLike, resolve
from ddpg_jax.envs.libraries import LIBRARIES
from ddpg_jax.envs.protocol import Environment, EnvParams, EnvState, Hosted, Observation, Step
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec, SpecTree


def make(env: EnvLike, /) -> Environment:
    """Returns a JAX environment as a `dj.Environment`, to wrap or to step yourself.

    Args:
        env: A name, such as "Pendulum-v1" or "playground:CheetahRun", or an object from gymnax,
            Playground or Brax. A `dj.Environment` is returned as it is.

    Raises:
        InputError: If it is a host environment, which has no pure `reset` and `step`.
    """
    if isinstance(env, Environment):
        return env
    library = LIBRARIES.get(env.partition(":")[0]) if isinstance(env, str) else None
    if (library and not library.base) or isinstance(made := resolve(env).env, Hosted):
        raise InputError(
            f"{env!r} is a host environment, and `make` and `Wrapper` are for those in JAX. Wrap "
            f"it with its own library's wrappers, and train on a function that makes it, as in "
            f"`lambda: MyWrapper(gymnasium.make(...))`."
        )
    return copy.copy(made)  # Those made by name are cached.


class _Forwarded:
    """An attribute that is read from the environment inside, unless a wrapper assigns its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: "Wrapper | None", owner: type) -> Any:
        return self if wrapper is None else getattr(wrapper.env, self._name)


class Wrapper(Environment):
    """An environment that passes every call on to another. Override what you want to change.

    Args:
        env: The environment inside, in any form that `make` takes.

    Attributes:
        env: That environment, as a `dj.Environment`.
    """

    default_params = _Forwarded()
    costly_reset = _Forwarded()
    step_seconds = _Forwarded()

    def __init__(self, env: EnvLike) -> None:
        self.env = make(env)

    @property
    def adapted_class(self) -> str:
        """The name that messages and run folders use, such as "Pixels(Pendulum)"."""
        inner = getattr(self.env, "adapted_class", type(self.env).__name__)
        return f"{type(self).__name__}({inner})"

    def observation(self, obs: Observation, state: EnvState, params: EnvParams) -> Observation:
        """Changes each observation, from `reset` and `step` alike. `state` is that of `env`."""
        return obs

    def observation_spec(self, params: EnvParams) -> SpecTree:
        return self.env.observation_spec(params)

    def action_spec(self, params: EnvParams) -> BoundedArraySpec:
        return self.env.action_spec(params)

    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        obs, state = self.env.reset(key, params)
        return self.observation(obs, state, params), state

    def step(self, key: PRNGKey, state: EnvState, action: jax.Array, params: EnvParams) -> Step:
        step = Step(*self.env.step(key, state, action, params))
        return step._replace(obs=self.observation(step.obs, step.state, params))

    def time_limit(self, params: EnvParams) -> int | jax.Array:
        return self.env.time_limit(params)

    def render(self, state: EnvState, params: EnvParams) -> ArrayLike | None:
        return self.env.render(state, params)

    def __copy__(self) -> Self:
        """Copies every layer, so that a later change to an inner one does not reach a run."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), env=copy.copy(self.env))
        return clone
