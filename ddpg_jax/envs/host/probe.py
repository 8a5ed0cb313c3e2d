"""Trying a host environment, to learn its specs and to meet its faults before any compile."""

import inspect
from collections.abc import Callable
from typing import Any

from ddpg_jax.config.settings import identity
from ddpg_jax.envs.host import simulators
from ddpg_jax.envs.host.closing import Opened
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.trial import SpacesChanged, Trial
from ddpg_jax.envs.protocol import Environment
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, SimulatorError

# To open a second instance, since one failure may be chance.
_ATTEMPTS = 3


def probed(
    make: Callable[..., Any], env: Any, opened: Opened, defaults: dict[str, Any], **to_render: Any
) -> StaticEnv:
    """`env` is one that `make` has made. This tries it alone, and then beside another."""
    opened.envs.append(env)

    def probe() -> HostEnvironment:
        trial = Trial(simulator := simulators.around(env))
        trial.take_step()
        return HostEnvironment(
            make=make,
            default_params=defaults,
            specs=trial.specs,
            arguments=simulator.arguments(),
            own_limit=simulator.time_limit(),
            step_seconds=simulator.step_seconds() or Environment.step_seconds,
            adapted_class=type(getattr(env, "unwrapped", env)).__name__,
            to_render=to_render,
            faults={identity(defaults): trial.fault()},
            only_one_because=_why_only_one(make, trial, opened),
        )

    try:
        with opened.noting_children():
            host = opened.home.call(probe)
    except InputError:
        raise
    except Exception as error:
        raise SimulatorError(simulators.described(error)) from error
    host.starts_processes = bool(opened.children)
    return StaticEnv.of(host)


def _why_only_one(make: Callable[..., Any], first: Trial, opened: Opened) -> str | None:
    """Why no second instance can be used while the first is open, if none can."""
    for _ in range(_ATTEMPTS):
        try:
            opened.envs.append(env := make())
            second = Trial(simulators.around(env))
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
    if first.is_moved_by(second):
        return (
            "its instances share one simulator, so using one changes what another sees (a global, "
            "a class attribute, a server, or PyBullet's default client)"
        )
    return None


def numeric_defaults(function: Callable[..., Any], made: Any = None) -> dict[str, Any]:
    """Its keyword arguments whose defaults are numbers.

    `**keywords` are taken to go on to the constructor of what it `made`, and so up the bases.
    """
    classes = type(getattr(made, "unwrapped", made)).__mro__
    inits = [vars(each).get("__init__") for each in classes]
    layers: list[Any] = [function, *filter(inspect.isfunction, inits)]
    found: dict[str, inspect.Parameter] = {}
    for each in layers:
        own = inspect.signature(each).parameters
        found |= {name: x for name, x in own.items() if name not in found}
        if not any(x.kind == x.VAR_KEYWORD for x in own.values()):
            break
    return {
        name: each.default
        for name, each in found.items()
        if isinstance(each.default, int | float) and each.kind != each.POSITIONAL_ONLY
    }
