"""The `compute_reward` of a Gymnasium goal environment, called from a compiled program."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from ddpg_jax.config.settings import as_plain
from ddpg_jax.envs.host.closing import OpenEnvs
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.params import Overrides
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Part

type _Goals = Shaped[np.ndarray, "rows ..."]
type _Reward = Callable[[_Goals, _Goals], Float[np.ndarray, " rows"]]

# More rows than a goal is likely to have numbers, so that mixing up the two axes shows.
_TRIED_ROWS = 37


def computed_rewards(
    env: HostEnvironment, goal: Part, params: Overrides, achieved: Array, desired: Array
) -> Float[Array, " rows"]:
    """Returns the environment's reward for each row of goals, under its parameters `params`."""

    def on_host(params: Overrides, achieved: Array, desired: Array) -> np.ndarray:
        params, achieved, desired = jax.tree.map(np.asarray, (params, achieved, desired))
        # Under `vmap`, each array has leading axes for the members.
        members = achieved.shape[: achieved.ndim - len(goal.shape) - 1]
        rewards = np.empty(achieved.shape[: len(members) + 1], np.float32)
        for member in np.ndindex(members):
            own = reward_function(env, goal, {name: x[member] for name, x in params.items()})
            rewards[member] = own(achieved[member], desired[member])
        return rewards

    shape = jax.ShapeDtypeStruct((len(achieved),), jnp.float32)
    return jax.pure_callback(on_host, shape, params, achieved, desired, vmap_method="broadcast_all")


def reward_function(env: HostEnvironment, goal: Part, params: Overrides) -> _Reward:
    """Returns `compute_reward` of an instance with these parameters, for rows of goals.

    The first call for some parameters opens and closes that instance. They are rounded as the
    compiled program's are, so that a call from there finds it again.
    """
    rounded = {k: np.asarray(x, jax.typeof(x).dtype) for k, x in params.items()}
    return _reward_function(env, goal, tuple(sorted(as_plain(rounded).items())))


@functools.lru_cache(maxsize=4096)
def _reward_function(
    env: HostEnvironment, goal: Part, params: tuple[tuple[str, Hashable], ...]
) -> _Reward:
    """It is called on all rows at once if that gives the same as calling it on each."""
    with OpenEnvs() as opened, opened.tracking_children():
        opened.envs.append(instance := opened.thread.call(env.simulator, dict(params)).env)
        try:
            compute = getattr(instance, "get_wrapper_attr", instance.__getattribute__)(
                "compute_reward"
            )
        except AttributeError:
            raise InputError(
                f"hindsight needs a goal_reward, since {env.adapted_class} has no compute_reward, "
                f"or is in a vector that hides it."
            ) from None

    def by_row(achieved: _Goals, desired: _Goals) -> Float[np.ndarray, " rows"]:
        return np.ravel([compute(*goals, {}) for goals in zip(achieved, desired, strict=True)])

    def at_once(achieved: _Goals, desired: _Goals) -> Float[np.ndarray, " rows"]:
        return np.reshape(compute(achieved, desired, np.full(len(achieved), {})), len(achieved))

    flat = np.random.default_rng(0).random((2, _TRIED_ROWS, goal.size), np.float32)
    flat[1, ::2] = flat[0, ::2]  # A sparse reward differs only where the goal is reached.
    goals = goal.unflat(flat)
    try:
        expected = by_row(*goals).reshape(_TRIED_ROWS)
    except Exception as error:
        raise InputError(
            f"hindsight calls {env.adapted_class}.compute_reward(achieved, desired, {{}}) for one "
            f"number, with no info and after `close`, and that raised {error!r}. Give a "
            f"goal_reward."
        ) from error
    try:
        return at_once if np.allclose(at_once(*goals), expected, equal_nan=True) else by_row
    except Exception:
        return by_row
