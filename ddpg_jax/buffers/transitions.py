"""What an environment did, and the batches that updates learn from."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ddpg_jax.errors import InputError

# A number this large is as good as infinite: sums of its square overflow float32.
_LARGEST_SOUND = 1e16
# An environment's own discount is kept in so many parts, which leaves an outcome exact in float32.
_DISCOUNT_PARTS = 2**21


class Outcome(enum.IntEnum):
    RUNNING = 0
    TRUNCATED = 1
    TERMINATED = 2
    DROPPED = 3


class Transition(NamedTuple):
    """One step of each environment. Observations and actions are flat.

    Attributes:
        outcome: An `Outcome`. If the environment discounts a step that does not terminate, as
            dm_env's may, a multiple of `len(Outcome)` is added, which `discount` reads.
    """

    obs: Any
    action: Any
    reward: Any
    outcome: Any
    next_obs: Any

    @classmethod
    def of(
        cls,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        discount: Any = None,
    ) -> "Transition":
        """From raw arrays or pytrees, with a row for each environment.

        One with a number that is not finite is zeroed and marked rather than skipped, so that every
        member of a population writes the same rows.
        """
        obs, action, reward, next_obs = _rows(
            obs=obs, action=action, reward=reward, next_obs=next_obs
        )
        terminated, truncated = (jnp.ravel(jnp.asarray(x, bool)) for x in (terminated, truncated))
        sound = is_sound(obs).all(1) & is_sound(next_obs).all(1) & is_sound(reward)[:, 0]
        sound &= jnp.isfinite(action).all(1)
        outcome = jnp.where(truncated, int(Outcome.TRUNCATED), int(Outcome.RUNNING))
        if discount is not None:
            lost = jnp.round((1 - jnp.ravel(jnp.asarray(discount, jnp.float32))) * _DISCOUNT_PARTS)
            outcome += len(Outcome) * lost.astype(outcome.dtype)
        outcome = jnp.where(terminated, int(Outcome.TERMINATED), outcome)
        outcome = jnp.where(sound, outcome, int(Outcome.DROPPED))
        obs, reward, next_obs = (jnp.where(sound[:, None], x, 0) for x in (obs, reward, next_obs))
        return cls(
            obs, jnp.where(jnp.isfinite(action), action, 0), reward.reshape(-1), outcome, next_obs
        )

    @property
    def discount(self) -> jax.Array:
        """The environment's own factor on all that follows the step: 0 if it terminated."""
        outcome = jnp.asarray(self.outcome, jnp.float32)
        kept = 1 - jnp.floor(outcome / len(Outcome)) / _DISCOUNT_PARTS
        return jnp.where(outcome == float(Outcome.TERMINATED), 0, kept)

    def as_steps(self, num_envs: int) -> "Transition":
        """Cuts a log `[N]` into a stack of vector steps `[T, num_envs]`, padded with dropped rows.

        An episode is cut off wherever a row's next observation is not the following row's.
        """
        count, length = len(self.reward), -(-len(self.reward) // num_envs)
        follows = jnp.append((self.next_obs[:-1] == self.obs[1:]).all(1), False)
        follows &= jnp.arange(1, count + 1) % length != 0
        is_cut = ~follows & (self.outcome == int(Outcome.RUNNING))
        log = self._replace(outcome=jnp.where(is_cut, int(Outcome.TRUNCATED), self.outcome))

        def stacked(x: jax.Array, blank: int) -> jax.Array:
            padding = jnp.full((length * num_envs - count, *x.shape[1:]), blank, x.dtype)
            return (
                jnp.concatenate([x, padding]).reshape(num_envs, length, *x.shape[1:]).swapaxes(0, 1)
            )

        return jax.tree.map(stacked, log, Transition(0, 0, 0, int(Outcome.DROPPED), 0))

    def check(self, num_envs: int, obs_size: int, action_size: int) -> None:
        """Refuses anything but one vector step of these sizes, or a stack of them."""
        rows = (*self.reward.shape[:-1][:1], num_envs)
        expected = Transition(
            (*rows, obs_size), (*rows, action_size), rows, rows, (*rows, obs_size)
        )
        for name, x, shape in zip(self._fields, self, expected, strict=True):
            if x.shape != shape:
                raise InputError(
                    f"With num_envs={num_envs}, {name} must have shape {shape}; got {x.shape}. "
                    f"Make a vector step with `Transition.of`, and cut a log with `as_steps`."
                )


def is_sound(x: Any) -> Any:
    return abs(x) < _LARGEST_SOUND


def _rows(**trees: Any) -> list[jax.Array]:
    """Each as `[rows, numbers]`."""
    parts = {
        name: [
            jnp.asarray(x, jnp.float32) for x in jax.tree.leaves(tree, lambda x: type(x) is list)
        ]
        for name, tree in trees.items()
    }
    shapes = {name: [x.shape for x in own] for name, own in parts.items()}
    first_axes = {shape[:1] for own in shapes.values() for shape in own}
    if len(first_axes) > 1 or first_axes & {(), (0,)}:
        raise InputError(f"A transition's arrays need the same first axis; got shapes {shapes}.")
    return [jnp.concatenate([x.reshape(len(x), -1) for x in own], 1) for own in parts.values()]


class Batch(NamedTuple):
    """Windows whose target is `reward + discount * Q(next_obs)`. A dropped one has weight 0.

    Attributes:
        rows: Where in replay each window starts.
        importance: With priorities, the weights that correct the critic's loss for them.
        noise: Standard normal numbers, for the target's action and then for the actor's.
        key: A PRNG key for a user's own losses and metrics.
        steps: For those too, the run's environment steps so far.
    """

    obs: jax.Array
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_obs: jax.Array
    weight: jax.Array
    rows: Any = None
    importance: Any = None
    noise: Any = None
    key: Any = None
    steps: Any = None
