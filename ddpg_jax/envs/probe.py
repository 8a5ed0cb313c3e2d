"""Trying a host environment, to learn its specs and to meet its faults before any compile."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.envs import simulators
from ddpg_jax.envs.closing import Opened
from ddpg_jax.envs.host import HostEnvironment
from ddpg_jax.envs.identity import StaticEnv
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.pool import Owner, Pool
from ddpg_jax.envs.protocol import Environment
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError, SimulatorError
from ddpg_jax.support import keys


def probed(
    make: Callable[..., Any], env: Any, opened: Opened, defaults: dict[str, Any], **to_render: Any
) -> StaticEnv:
    """`env` is one that `make` has made. This makes another, and takes a step in it."""
    opened.envs.append(env)
    simulator = simulators.around(env)
    host = HostEnvironment(
        make=make,
        default_params=defaults,
        specs=simulator.specs(),
        arguments=simulator.arguments(),
        own_limit=simulator.time_limit(),
        step_seconds=simulator.step_seconds() or Environment.step_seconds,
        adapted_class=type(getattr(env, "unwrapped", env)).__name__,
        to_render=to_render,
    )
    task = Task(host, Variation({}, {}))
    pool = Pool(task, [Owner(keys.root(0), task.variation)], 1)
    pool.opened[0] = opened
    with jax.ensure_compile_time_eval():
        middle = task.executable(jnp.zeros((1, task.actions.size), jnp.float32))
    try:
        pool.reset(0, keys.Purpose.INIT, 0, 0)
        if opened.envs[0] is opened.envs[1]:
            raise InputError("The function must make a new environment each time it is called.")
        pool.step([0], np.asarray(middle))
    except SimulatorError as error:  # Nothing has trained yet, so a wrong shape is plain bad input.
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise
    host.starts_processes = bool(opened.children)
    return StaticEnv.of(host, traits=host.specs)


def numeric_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Its keyword arguments whose defaults are numbers."""
    return {
        name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if isinstance(each.default, int | float) and each.kind != each.POSITIONAL_ONLY
    }
