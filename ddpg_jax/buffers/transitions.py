"""Transitions as environments produce them, and the batches that updates learn from."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real, Shaped, UInt32
from numpy.typing import ArrayLike

from ddpg_jax.backends.types import PRNGKey, PyTree, Scalar
from ddpg_jax.errors import InputError

# Observations and actions, each flattened into one vector. Discrete values are one-hot.
type Obs = Float[Array, "*batch obs"]
type Action = Float[Array, "*batch action"]

# A number this large is as good as infinite: sums of its square overflow float32.
_LARGEST_VALID = 1e16
# An environment's discount is rounded to this many levels, which keeps an outcome exact in float32.
_DISCOUNT_LEVELS = 2**21


class Outcome(enum.IntEnum):
    """How a step ended. A dropped step held an invalid number, and is never learned from."""

    RUNNING = 0
    TRUNCATED = 1
    TERMINATED = 2
    DROPPED = 3


class Transition(NamedTuple):
    """Environment steps (s, a, r, s'), in the environment's units. Make them with `Transition.of`.

    The leading axes are `[envs]` for a vector step, which is one step of each environment,
    `[steps, envs]` for a stack of vector steps, and `[rows]` for a log.

    Attributes:
        outcome: An `Outcome`. If the environment discounts a step that does not terminate, as
            dm_env's may, a multiple of `len(Outcome)` is added, which `discount` decodes.
        next_obs: The true next observation, even where the episode then restarts.
    """

    obs: Float[Array, "*batch obs"]
    action: Float[Array, "*batch action"]
    reward: Float[Array, "*batch"]
    outcome: Real[Array, "*batch"]
    next_obs: Float[Array, "*batch obs"]

    @classmethod
    def of(
        cls,
        obs: PyTree,
        action: PyTree,
        reward: ArrayLike,
        next_obs: PyTree,
        terminated: ArrayLike,
        truncated: ArrayLike = False,
        discount: ArrayLike | None = None,
    ) -> "Transition":
        """Builds transitions from raw arrays or pytrees, whose first axis has a row for each.

        A row with an invalid number is zeroed and marked as dropped. It is not skipped, so that
        every member of a population writes the same rows.

        Args:
            obs: The observations.
            action: The actions that were taken.
            reward: The rewards.
            next_obs: The observations that followed.
            terminated: Whether the episode reached a terminal state, whose value is 0.
            truncated: Whether it was cut off, as by a time limit. The target still bootstraps.
            discount: The environment's own discount of each step, if it has one as dm_env does.
        """
        rows = _as_rows(obs=obs, action=action, reward=reward, next_obs=next_obs)
        obs, action, rewards, next_obs = rows
        terminated, truncated = (jnp.ravel(jnp.asarray(x, bool)) for x in (terminated, truncated))
        valid = is_valid(obs).all(1) & is_valid(next_obs).all(1) & is_valid(rewards)[:, 0]
        valid &= jnp.isfinite(action).all(1)
        outcome = jnp.where(truncated, int(Outcome.TRUNCATED), int(Outcome.RUNNING))
        if discount is not None:
            lost = jnp.round((1 - jnp.ravel(jnp.asarray(discount, jnp.float32))) * _DISCOUNT_LEVELS)
            outcome += len(Outcome) * lost.astype(outcome.dtype)
        outcome = jnp.where(terminated, int(Outcome.TERMINATED), outcome)
        outcome = jnp.where(valid, outcome, int(Outcome.DROPPED))
        obs, rewards, next_obs = (jnp.where(valid[:, None], x, 0) for x in (obs, rewards, next_obs))
        action = jnp.where(jnp.isfinite(action), action, 0)
        return cls(obs, action, rewards.reshape(-1), outcome, next_obs)

    @property
    def discount(self) -> Float[Array, "*batch"]:
        """The environment's discount on all that follows the step, which is 0 at termination."""
        outcome = jnp.asarray(self.outcome, jnp.float32)
        discount = 1 - jnp.floor(outcome / len(Outcome)) / _DISCOUNT_LEVELS
        return jnp.where(outcome == float(Outcome.TERMINATED), 0, discount)

    @property
    def has_finished(self) -> Bool[Array, "*batch"]:
        """Whether the episode terminated or was truncated at this step."""
        kind = jnp.asarray(self.outcome, jnp.int32) % len(Outcome)
        return (kind == int(Outcome.TERMINATED)) | (kind == int(Outcome.TRUNCATED))

    def as_steps(self, num_envs: int) -> "Transition":
        """Cuts a log `[rows]` into vector steps `[steps, num_envs]`, padded with dropped rows.

        An episode is truncated wherever a row's `next_obs` is not the following row's `obs`.
        """
        count, length = len(self.reward), -(-len(self.reward) // num_envs)
        follows = jnp.append((self.next_obs[:-1] == self.obs[1:]).all(1), False)
        follows &= jnp.arange(1, count + 1) % length != 0
        is_cut = ~follows & (self.outcome == int(Outcome.RUNNING))
        log = self._replace(outcome=jnp.where(is_cut, int(Outcome.TRUNCATED), self.outcome))

        def stack(x: Shaped[Array, " rows *size"], fill: int) -> Shaped[Array, "steps envs *size"]:
            padding = jnp.full((length * num_envs - count, *x.shape[1:]), fill, x.dtype)
            padded = jnp.concatenate([x, padding])
            return padded.reshape(num_envs, length, *x.shape[1:]).swapaxes(0, 1)

        return Transition(*map(stack, log, (0, 0, 0, int(Outcome.DROPPED), 0)))

    def check(self, num_envs: int, obs_size: int, action_size: int) -> None:
        """Raises `InputError` unless this is one vector step of these sizes, or a stack of them."""
        rows = (*self.reward.shape[:-1][:1], num_envs)
        shapes = (*rows, obs_size), (*rows, action_size), rows, rows, (*rows, obs_size)
        for name, array, shape in zip(self._fields, self, shapes, strict=True):
            if array.shape != shape:
                raise InputError(
                    f"With num_envs={num_envs}, {name} must have shape {shape}; got {array.shape}. "
                    f"Make a vector step with `Transition.of`, and cut a log with `as_steps`."
                )


def is_valid(x: Shaped[Any, "*shape"]) -> Bool[Any, "*shape"]:
    """Whether each number of a JAX or NumPy array is neither NaN nor too large to learn from."""
    return abs(x) < _LARGEST_VALID


def _as_rows(**trees: PyTree) -> list[Float[Array, "rows _"]]:
    """Flattens each pytree into one matrix, and keeps the first axis."""
    arrays, shapes = [], {}
    for name, tree in trees.items():
        leaves = jax.tree.leaves(tree, is_leaf=lambda x: type(x) is list)
        arrays.append([jnp.asarray(leaf, jnp.float32) for leaf in leaves])
        shapes[name] = [array.shape for array in arrays[-1]]
    first_axes = {array.shape[:1] for parts in arrays for array in parts}
    if len(first_axes) > 1 or first_axes & {(), (0,)}:
        raise InputError(f"A transition's arrays need the same first axis; got shapes {shapes}.")
    return [jnp.concatenate([x.reshape(len(x), -1) for x in parts], 1) for parts in arrays]


class Batch(NamedTuple):
    """A batch of n-step transitions, whose TD target is `reward + discount * Q(next_obs)`.

    Attributes:
        obs: The first observation of each window of up to n steps.
        action: The action that was taken there.
        reward: The discounted sum of the window's rewards.
        discount: gamma to the power of the window's length, or 0 if the episode terminated.
        next_obs: The observation after the window.
        weight: 0 for a dropped transition, and otherwise 1. A loss should multiply by it.
        rows: The row of the replay buffer at which each window starts.
        importance: With prioritised replay, the importance weights for the critic's loss.
        noise: Standard normal numbers: `[0]` for the target's action and `[1]` for the actor's.
        key: A PRNG key for custom losses and metrics.
        steps: The run's environment steps so far, for custom losses and metrics.
        update_number: The number of this update, for custom parts. It counts from the start of the
            run, as if the warm-up had made updates too.
        is_logged: With logged data, whether each transition came from it.
        pixels: Once the images in `obs` are encoded, the normalised observation that it was before.
    """

    obs: Float[Array, "batch obs"]
    action: Float[Array, "batch action"]
    reward: Float[Array, " batch"]
    discount: Float[Array, " batch"]
    next_obs: Float[Array, "batch obs"]
    weight: Float[Array, " batch"]
    rows: UInt32[Array, " batch"] | None = None
    importance: Float[Array, " batch"] | None = None
    noise: Float[Array, "draws batch action"] | None = None
    key: PRNGKey | None = None
    steps: Scalar | None = None
    update_number: Int[Array, ""] | None = None
    is_logged: Bool[Array, " batch"] | None = None
    pixels: Float[Array, "batch _"] | None = None
