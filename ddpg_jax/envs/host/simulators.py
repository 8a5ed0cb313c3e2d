"""One interface to the three styles of host environment: Gymnasium, dm_env and TF-Agents.

A simulator is one instance of a host environment, wrapped in that interface.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from ddpg_jax.backends.types import AnyArray, PyTree, Scalar
from ddpg_jax.envs.libraries import descends_from
from ddpg_jax.envs.protocol import Observation, Specs
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing, Part
from ddpg_jax.spaces.specs import BoundedArraySpec, DiscreteSpec, SpecTree

# A user's environment object. It need not have a base class, and is known by its methods.
type RawEnv = Any
# Makes one, and takes the environment's parameters as keyword arguments.
type EnvFactory = Callable[..., RawEnv]

# `StepType.LAST`, in both dm_env and TF-Agents.
_LAST = 2
_NUMBER = float | int | np.generic


class GymnasiumSimulator:
    """A Gymnasium environment. `TimeStepSimulator` has the same methods.

    Attributes:
        info: The info of the latest step.
    """

    discount = 1.0

    def __init__(self, env: RawEnv) -> None:
        self.env = env
        self.info: Any = None
        layer = self.env
        while layer is not None:
            if getattr(layer, "update_running_mean", False):
                raise InputError(
                    f"Leave out {type(layer).__name__}: each copy of the environment would keep "
                    f"statistics of its own, and the policy none. The trainer normalises by itself."
                )
            layer = vars(layer).get("env") if hasattr(layer, "unwrapped") else None
        keywords = inspect.signature(env.reset).parameters
        takes_seed = "seed" in keywords or any(x.kind == x.VAR_KEYWORD for x in keywords.values())
        if descends_from(env, "gym.core.Env") or not takes_seed:
            raise InputError(
                f"{type(env).__name__} is written for the old `gym`. Port it to Gymnasium, whose "
                f"`reset` takes a `seed`, or wrap it in shimmy's GymV21CompatibilityV0 or "
                f"GymV26CompatibilityV0."
            )

    def specs(self) -> Specs:
        """Returns the specs of the observation and of the action."""
        observation_spec = space_to_spec(self.env.observation_space, "observation")
        return observation_spec, space_to_spec(self.env.action_space, "action")

    def time_limit(self) -> int:
        """Returns the environment's own time limit, or 0 if it states none."""
        return getattr(getattr(self.env, "spec", None), "max_episode_steps", None) or 0

    def arguments(self) -> str:
        """Describes how the environment was made, in text that is the same in every process."""
        spec = getattr(self.env, "spec", None)
        kwargs = getattr(spec, "kwargs", {}).items()
        numbers = sorted((name, x) for name, x in kwargs if isinstance(x, int | float))
        wrappers = [wrapper.name for wrapper in getattr(spec, "additional_wrappers", ())]
        return repr((getattr(spec, "id", None), self.time_limit(), numbers, wrappers))

    def step_seconds(self) -> float | None:
        """Returns the duration of a step, if the environment states one."""
        rate = getattr(self.env, "metadata", {}).get("render_fps")
        return rate and 1 / rate

    def reset(self, seed: int) -> Observation:
        """Starts an episode from a seed, and returns its first observation."""
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise InputError("reset must return (observation, info), as Gymnasium's does.")
        return result[0]

    def step(self, action: np.ndarray) -> tuple[Observation, Scalar, Scalar, Scalar]:
        """Takes an action, and returns `(obs, reward, terminated, truncated)`."""
        result = self.env.step(action)
        if len(result) != 5:
            raise InputError(
                f"step must return (observation, reward, terminated, truncated, info), as "
                f"Gymnasium's does; got {len(result)} values."
            )
        self.info = result[4]
        return result[:4]

    def render(self) -> np.ndarray | None:
        """Returns an image of the current state, or None if the environment cannot render."""
        return self.env.render() if getattr(self.env, "render_mode", None) == "rgb_array" else None


class TimeStepSimulator:
    """A dm_env or TF-Agents environment, with the methods of `GymnasiumSimulator`.

    The two styles differ only in the first time step's reward, which is never read.

    Attributes:
        discount: The discount of the latest step, which weighs all the rewards after it.
    """

    info = None

    def __init__(self, env: RawEnv) -> None:
        self.env, self.discount = env, 1.0
        if getattr(env, "batched", False) or hasattr(env, "all_env_ids"):
            raise InputError("Make one environment, or a batch with Gymnasium's vector API.")

    def specs(self) -> Specs:
        observation_spec = _convert_spec(self.env.observation_spec(), "observation")
        return observation_spec, _convert_spec(self.env.action_spec(), "action")

    def time_limit(self) -> int:
        return 0

    def arguments(self) -> str:
        return ""

    def step_seconds(self) -> float | None:
        return self.env.control_timestep() if hasattr(self.env, "control_timestep") else None

    def reset(self, seed: int) -> Observation:
        """Seeds every generator that it can find, since neither style's `reset` takes a seed."""
        task = getattr(self.env, "task", None)
        sources = self.env, getattr(self.env, "random_state", None), getattr(task, "random", None)
        for source in sources:
            if callable(getattr(source, "seed", None)):
                with contextlib.suppress(NotImplementedError):  # TF-Agents' default.
                    source.seed(seed)  # type: ignore[union-attr]
        return self.env.reset().observation

    def step(self, action: np.ndarray) -> tuple[Observation, Scalar, Scalar, Scalar]:
        step = self.env.step(action)
        is_last = step.step_type == _LAST
        discount = 1.0 if step.discount is None else scalar("discount", step.discount)
        if not 0 <= discount <= 1:
            raise InputError(f"discount must be from 0 to 1, got {discount}.")
        self.discount = discount
        return step.observation, step.reward, is_last and discount == 0, is_last

    def render(self) -> np.ndarray | None:
        if hasattr(self.env, "physics"):
            return self.env.physics.render(camera_id=0 if self.env.physics.model.ncam else -1)
        return self.env.render() if hasattr(self.env, "render") else None


Simulator = GymnasiumSimulator | TimeStepSimulator


class ObservationReader:
    """Extracts the declared arrays from a simulator's observation, and checks them."""

    def __init__(self, spec: SpecTree) -> None:
        self.packing = Packing.of_observation(spec)
        self._paths = [_getters(path) for path, _ in jax.tree.leaves_with_path(spec)]
        # Most observations are one array that is exactly as declared, and need no more checks.
        self._plain = (spec.shape, spec.dtype) if isinstance(spec, BoundedArraySpec) else None

    def leaves(self, obs: Observation) -> list[AnyArray]:
        """Returns each part unchecked and uncopied, so the next step may overwrite it."""
        try:
            return [functools.reduce(_look_up, path, obs) for path in self._paths]
        except (LookupError, TypeError, AttributeError):
            return self.packing.leaves(obs)  # Slower, and says what is wrong.

    def arrays(self, obs: Observation) -> list[np.ndarray]:
        """Like `leaves`, but checks that each part is a numeric array of its declared shape."""
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._plain:
            return [obs]
        arrays = list(map(np.asarray, self.leaves(obs)))
        for part, array in zip(self.packing.parts, arrays, strict=True):
            if array.dtype.kind not in "biuf":
                raise InputError(f"{part.path} must hold numbers, but is {array.tolist()!r:.200}.")
            if array.shape != part.shape:
                part.check_shape(array.shape)
            if array.dtype != np.uint8 and is_bytes(part) and not np.isin(array, range(256)).all():
                raise InputError(f"{part.path} is declared as uint8, but holds other numbers.")
        return arrays


def is_bytes(part: Part) -> bool:
    """Whether a part of an observation is kept as bytes on its way to the device, like an image."""
    return len(part.shape) > 1 and part.dtype == np.uint8 and not part.choices


def scalar(name: str, value: Any) -> Any:
    """Returns a reward or a flag as one number. `name` says which it is, for the error."""
    if isinstance(value, _NUMBER):
        return value
    if value is None or np.size(value) != 1:
        raise InputError(f"{name} must be one number, of shape () or (1,); got {value!r}.")
    return np.asarray(value).item()


def numbers_in(info: object, prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields the single numbers in a step's info. A nested one has a name such as "a/b"."""
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, int | float):
            yield f"{prefix}{key}", float(value)
        elif isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}/")
        elif _is_one_number(value):
            yield f"{prefix}{key}", float(value.item())


def _is_one_number(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.size == 1 and x.dtype.kind in "biuf"


def describe_error(error: Exception) -> str:
    """Returns a sentence for the user about an exception that the environment raised."""
    return f"The environment raised {type(error).__name__}: {str(error).rstrip('.')}."


def _look_up(tree: PyTree, get: Callable[[PyTree], PyTree]) -> PyTree:
    return get(tree)


def _getters(path: KeyPath) -> list[Callable[[PyTree], PyTree]]:
    """Returns the look-ups that lead along a pytree path, one for each level."""
    return [
        operator.attrgetter(key.name)
        if isinstance(key, jax.tree_util.GetAttrKey)
        else operator.itemgetter(key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key)
        for key in path
    ]


def space_to_spec(space: object, name: str) -> SpecTree:
    """Converts a Gymnasium space, or a nest of them."""
    from gymnasium import spaces  # Slow to import.

    dtype: Any = getattr(space, "dtype", None)
    match space:
        case spaces.Box():
            return BoundedArraySpec(space.shape, dtype, space.low, space.high, name)
        case spaces.Discrete() | spaces.MultiDiscrete():
            count: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
            start: Any = space.start
            return DiscreteSpec(np.shape(count), dtype, start, count - 1 + start, name)
        case spaces.MultiBinary():
            return BoundedArraySpec(space.shape, dtype, 0, 1, name)
        case spaces.Dict():
            return {key: space_to_spec(part, f"{name}[{key!r}]") for key, part in space.items()}
        case spaces.Tuple():
            return tuple(space_to_spec(part, f"{name}[{i}]") for i, part in enumerate(space))
    raise InputError(
        f"The {name} space must be a Gymnasium Box, Discrete, MultiDiscrete, MultiBinary, or a "
        f"Dict or Tuple of those; got {space!r}."
    )


def _convert_spec(spec: object, name: str) -> SpecTree:
    """Converts a spec of dm_env or TF-Agents, or a nest of them."""
    if isinstance(spec, BoundedArraySpec):
        return spec
    if isinstance(spec, Mapping):
        return {key: _convert_spec(part, f"{name}[{key!r}]") for key, part in spec.items()}
    if hasattr(spec, "shape") and hasattr(spec, "dtype"):
        if np.dtype(spec.dtype).kind not in "biuf":
            raise InputError(f"{name} must hold numbers, but has dtype {spec.dtype}.")
        # By name, since every bounded spec of TF-Agents has this one's `num_values` too.
        kind = DiscreteSpec if type(spec).__name__ == "DiscreteArray" else BoundedArraySpec
        low, high = getattr(spec, "minimum", None), getattr(spec, "maximum", None)
        return kind(tuple(spec.shape), spec.dtype, low, high, name)
    if isinstance(spec, tuple | list):
        parts = [_convert_spec(part, f"{name}[{i}]") for i, part in enumerate(spec)]
        return spec._make(parts) if hasattr(spec, "_make") else tuple(parts)
    raise InputError(f"The {name} spec must have a shape and a dtype, got {spec!r}.")
