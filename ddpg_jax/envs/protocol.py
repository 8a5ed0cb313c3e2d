"""The one interface that training needs of an environment."""

import abc
from typing import Any, NamedTuple

import jax

from ddpg_jax.spaces.specs import BoundedArraySpec


class Step(NamedTuple):
    """What one action led to. `obs` is the true next observation, even at an episode's end."""

    obs: Any
    state: Any
    reward: Any
    terminated: Any
    truncated: Any = False


class Environment(abc.ABC):
    """One environment, as pure JAX functions. The trainer batches it and restarts its episodes."""

    default_params: Any = None
    """A dict, dataclass or named tuple, whose entries `Config.env_params` can override."""

    costly_reset: bool = False
    """Reset only as episodes end. Otherwise each step computes one, which is faster if cheap."""

    step_seconds: float = 1 / 30
    """How long a step lasts in a video."""

    @abc.abstractmethod
    def observation_spec(self, params: Any) -> Any:
        """A `BoundedArraySpec`, or a pytree of them."""

    @abc.abstractmethod
    def action_spec(self, params: Any) -> BoundedArraySpec:
        """One array with finite bounds: of floats, or of integers for a discrete action."""

    @abc.abstractmethod
    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        """The first observation and state of an episode."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Step:
        """Takes one action, and does not reset."""

    def time_limit(self, params: Any) -> Any:
        """Steps after which an episode is truncated. There is one, so that evaluation ends."""
        return 100_000

    def render(self, state: Any, params: Any) -> Any:
        """A picture of one state, as `[height, width, 3]` bytes. Only a video needs it."""
        return None


class Hosted(Environment):
    """One that is stepped in Python. Its `reset` and `step` only give programs their shapes."""

    @abc.abstractmethod
    def fault(self, params: Any) -> str | None:
        """What is wrong with the values that it gives under these parameters, if anything."""
