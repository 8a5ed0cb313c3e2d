"""`make`, which gives any JAX environment as an `Environment`, and a base class to wrap one."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.typing import ArrayLike

from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.envs import EnvLike, resolve
from ddpg_jax.envs.libraries import GYMNAX, LIBRARIES, Library, descends_from
from ddpg_jax.envs.protocol import Environment, EnvParams, EnvState, Hosted, Observation, Step
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec, SpecTree


def make(
    env: EnvLike, /, *, randomize: Callable[..., PyTree] | bool = False, **options: object
) -> Environment:
    """Returns a JAX environment as a `dj.Environment`, to train on, to wrap or to step yourself.

    Args:
        env: A name, such as "Pendulum-v1" or "playground:CheetahRun", or an object from gymnax,
            Playground or Brax. A `dj.Environment` is returned as it is.
        randomize: For Playground and Brax, a domain randomiser in their form, which then draws a
            model for each episode. True takes Playground's own for that name.
        **options: With a name, overrides of Playground's config, such as `impl="warp"`, or
            arguments for the constructor in gymnax or Brax.

    Raises:
        InputError: If it is a host environment, which has no pure `reset` and `step`.
    """
    prefix, colon, name = env.partition(":") if isinstance(env, str) else ("", "", "")
    library = LIBRARIES.get(prefix) if colon else _library_of(env)
    if library and not library.base:
        raise _host_error(env)
    if randomize is not False:
        _check_randomizer(randomize, library, prefix)
    elif not options:
        return _as_it_is(env)

    if library and name:
        return library.adapter().load(name, randomize or None, options).env
    if library and not options:
        return library.adapter().adapt(env, randomize).env
    if prefix in GYMNAX.adapter().names():
        return GYMNAX.adapter().load(env, options).env
    _as_it_is(env)  # A misspelt name has a better error.
    raise InputError(
        f"Options such as {next(iter(options))} need a name from gymnax, Playground or Brax; "
        f"got {env!r}."
    )


def _as_it_is(env: EnvLike) -> Environment:
    if isinstance(env, Environment):
        return env
    if isinstance(made := resolve(env).env, Hosted):
        raise _host_error(env)
    made = copy.copy(made)  # Those made by name are cached.
    made.default_params = copy.copy(made.default_params)
    return made


def _library_of(env: EnvLike) -> Library | None:
    """Returns the physics library of an object, which may be in that library's wrappers."""
    inner = getattr(env, "unwrapped", None)
    return next((x for x in LIBRARIES.values() if x.base and descends_from(inner, x.base)), None)


def _check_randomizer(randomize: object, library: Library | None, prefix: str) -> None:
    if not library:
        raise InputError(
            "randomize is for a name or an object from Playground or Brax, before any dj.Wrapper. "
            "To randomise another environment's parameters, set `env_ranges`."
        )
    if not callable(randomize) and not (randomize is True and prefix == "playground"):
        raise InputError(
            f"randomize must be a function, such as `registry.get_domain_randomizer(name)` gives "
            f"for some names, or True with a name such as 'playground:Go1Getup'; got {randomize!r}."
        )


def _host_error(env: EnvLike) -> InputError:
    return InputError(
        f"{env!r} is a host environment, and `make` and `Wrapper` are for those in JAX. Wrap it "
        f"with its own library's wrappers, and train on a function that makes it, as in "
        f"`lambda: MyWrapper(gymnasium.make(...))`."
    )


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
