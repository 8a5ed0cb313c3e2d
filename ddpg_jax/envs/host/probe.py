"""Probing a host environment, to learn its specs and find its problems before anything compiles."""

import inspect

from ddpg_jax.config.settings import identity
from ddpg_jax.envs.host import simulators
from ddpg_jax.envs.host.closing import OpenEnvs
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.simulators import EnvFactory, RawEnv
from ddpg_jax.envs.host.trial import SpacesChanged, Trial
from ddpg_jax.envs.params import Overrides
from ddpg_jax.envs.protocol import Environment
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, SimulatorError

# How often to try opening a second instance, since one failure may be chance.
_ATTEMPTS = 3


def probe(
    make: EnvFactory, env: RawEnv, open_envs: OpenEnvs, defaults: Overrides, **render_kwargs: str
) -> StaticEnv:
    """Steps an instance alone and then beside a second one, and returns what that shows.

    Args:
        make: The function that makes the environment.
        env: An instance that `make` has made, on the thread of `open_envs`.
        open_envs: Takes every instance, for the caller to close.
        defaults: The environment's parameters, with their default values.
        **render_kwargs: Further arguments of `make` for an instance that is to render.
    """
    open_envs.envs.append(env)

    def inspect_env() -> HostEnvironment:
        trial = Trial(simulator := simulators.wrap(env))
        trial.take_step()
        return HostEnvironment(
            make=make,
            default_params=defaults,
            specs=trial.specs,
            arguments=simulator.arguments(),
            max_episode_steps=simulator.time_limit(),
            step_seconds=simulator.step_seconds() or Environment.step_seconds,
            adapted_class=type(getattr(env, "unwrapped", env)).__name__,
            render_kwargs=render_kwargs,
            diagnoses={identity(defaults): trial.diagnose()},
            single_instance_reason=_single_instance_reason(make, trial, open_envs),
        )

    try:
        with open_envs.tracking_children():
            host = open_envs.thread.call(inspect_env)
    except InputError:
        raise
    except Exception as error:
        raise SimulatorError(simulators.describe_error(error)) from error
    host.starts_processes = bool(open_envs.children)
    return StaticEnv.of(host)


def _single_instance_reason(make: EnvFactory, first: Trial, open_envs: OpenEnvs) -> str | None:
    """Returns why a second instance cannot be used while the first is open, or None if it can."""
    for _ in range(_ATTEMPTS):
        try:
            open_envs.envs.append(env := make())
            second = Trial(simulators.wrap(env))
            first.restart()  # The second may have taken its connection.
            break
        except SpacesChanged:
            raise
        except Exception as error:
            failure = f"with a second one open, it raised {error!r}"
    else:
        return failure
    if env is first.simulator.env:
        raise InputError("The function must make a new environment each time it is called.")
    if first.shares_state_with(second):
        return (
            "its instances share one simulator, so using one changes what another sees (a global, "
            "a class attribute, a server, or PyBullet's default client)"
        )
    return None


def numeric_defaults(make: EnvFactory, env: object = None) -> Overrides:
    """Returns the keyword arguments of `make` whose defaults are numbers.

    If it takes `**kwargs`, those are assumed to reach the constructor of the `env` that it made,
    and so on up that class's bases.
    """
    classes = type(getattr(env, "unwrapped", env)).__mro__
    inits = [vars(cls).get("__init__") for cls in classes]
    functions: list[EnvFactory] = [make, *filter(inspect.isfunction, inits)]
    arguments: dict[str, inspect.Parameter] = {}
    for function in functions:
        parameters = inspect.signature(function).parameters
        arguments |= {name: x for name, x in parameters.items() if name not in arguments}
        if not any(x.kind == x.VAR_KEYWORD for x in parameters.values()):
            break
    return {
        name: argument.default
        for name, argument in arguments.items()
        if isinstance(argument.default, int | float) and argument.kind != argument.POSITIONAL_ONLY
    }
