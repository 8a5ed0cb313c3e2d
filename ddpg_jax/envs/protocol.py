"""The interface between an environment and the trainer."""

import abc
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.spaces.specs import BoundedArraySpec, SpecTree

# An array or a pytree of arrays, as `observation_spec` declares it.
type Observation = PyTree
# Everything about an episode that changes from step to step.
type EnvState = PyTree
# An environment's parameters: a dict, a dataclass, a named tuple or None.
type EnvParams = PyTree
# The observation's spec and the action's.
type Specs = tuple[SpecTree, BoundedArraySpec]


class Step(NamedTuple):
    """The result of taking one action.

    Attributes:
        obs: The true next observation, even at the end of an episode.
        state: The environment's next state.
        reward: One number, of shape `()` or `(1,)`.
        terminated: Whether the episode reached a terminal state, whose value is zero.
        truncated: Whether the episode was cut short, so that its value is still bootstrapped.
        info: Numbers about the step, by name, such as "success". Each becomes a curve.
    """

    obs: Observation
    state: EnvState
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike = False
    info: Mapping[str, PyTree] = {}


class Environment(abc.ABC):
    """A single environment, written as pure JAX functions.

    The trainer vectorises it and resets its episodes, so it does neither itself.
    """

    default_params: EnvParams = None
    """A dict, dataclass or named tuple, whose entries `Config.env_params` can override."""

    costly_reset: bool = False
    """Whether to reset only when an episode ends.

    By default every step computes a reset, which is faster as long as resetting is cheap.
    """

    step_seconds: float = 1 / 30
    """How long a step lasts in a video."""

    @abc.abstractmethod
    def observation_spec(self, params: EnvParams) -> SpecTree:
        """Returns a `BoundedArraySpec` for the observation, or a pytree of them."""

    @abc.abstractmethod
    def action_spec(self, params: EnvParams) -> BoundedArraySpec:
        """Returns the action's spec: one array with finite bounds, of integers if discrete."""

    @abc.abstractmethod
    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        """Starts an episode, and returns its first observation and state."""

    @abc.abstractmethod
    def step(self, key: PRNGKey, state: EnvState, action: jax.Array, params: EnvParams) -> Step:
        """Takes one action, shaped as `action_spec` declares. It must not reset the episode."""

    def time_limit(self, params: EnvParams) -> int | jax.Array:
        """Returns the number of steps after which an episode is truncated.

        The default is large but finite, so that evaluation always ends.
        """
        return 100_000

    def render(self, state: EnvState, params: EnvParams) -> ArrayLike | None:
        """Returns a uint8 image of shape `(height, width, 3)`. Only videos need it."""
        return None


class Hosted(Environment):
    """An environment that is stepped in Python on the host.

    Its `reset` and `step` are stand-ins, which only give the compiled programs their shapes.
    """

    @abc.abstractmethod
    def diagnose(self, params: EnvParams) -> str | None:
        """Returns why its observations or rewards are unusable under `params`, or None."""
