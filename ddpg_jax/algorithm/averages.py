"""Running means between evaluations: of training's returns, and of custom losses' scalars."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ddpg_jax.algorithm.losses import Info
from ddpg_jax.backends import keys
from ddpg_jax.backends.types import Predicate, PyTree
from ddpg_jax.config.config import Config

# The entry of an update's dict that holds the actor's scalars, as `Mean`s.
ACTOR = "actor_means"


class Mean(NamedTuple):
    """The mean of `size` numbers."""

    value: Float[Array, ""]
    size: Int[Array, ""]

    def merged(self, other: "Mean", is_taken: Predicate) -> "Mean":
        """Returns the mean of both. A float32 sum would drift over a million updates."""
        added = jnp.where(is_taken, other.size, 0)
        share = jnp.float32(added) / jnp.float32(jnp.maximum(self.size + added, 1))
        change = jnp.where(added > 0, share * (other.value - self.value), 0)
        return Mean(self.value + change, self.size + added)


# The means by source, which is "episodes", "critic", "actor" or "update", and then by name.
type Averages = dict[str, dict[str, Mean]]


def scalars(info: Info) -> dict[str, Mean]:
    """Returns the scalars in a loss's dict, each as a mean of one."""
    return {
        name: Mean(jnp.asarray(x).astype(jnp.float32), jnp.int32(1))
        for name, x in info.items()
        if isinstance(name, str) and _is_scalar(x)
    }


def of_update(config: Config, info: Info) -> Averages:
    """Returns the scalars in the dict of one update, which a custom one may have returned."""
    source = "critic" if config.update is None else "update"
    return {source: scalars(info), "actor": info.get(ACTOR, {})}


def of_episodes(returns: Float[Array, " envs"], has_finished: Bool[Array, " envs"]) -> Averages:
    """Returns the mean return of the episodes that finished in one vector step."""
    is_counted = has_finished & ~jnp.isnan(returns)
    count = is_counted.sum(dtype=jnp.int32)
    mean = jnp.where(is_counted, returns, 0).sum() / jnp.float32(jnp.maximum(count, 1))
    return {"episodes": {"train_return": Mean(mean, count)}}


def of_no_episodes() -> Averages:
    """Returns what `of_episodes` is merged into."""
    return of_episodes(jnp.zeros(1, jnp.float32), jnp.zeros(1, bool))


def merged(averages: Averages, new: Averages, is_taken: Predicate) -> Averages:
    """Adds `new`, which may lack some of the means, if `is_taken`."""
    return {
        source: means | {k: means[k].merged(x, is_taken) for k, x in new.get(source, {}).items()}
        for source, means in averages.items()
    }


def emptied[Tree](means: Tree) -> Tree:
    """Returns means of no numbers, given means or their shapes."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), means)


def as_metrics(averages: Averages, taken: Collection[str]) -> dict[str, Array]:
    """Returns each mean, or NaN for one of no numbers. A name that is taken gains its source."""
    names = [name for means in averages.values() for name in means]
    metrics = {}
    for source, means in averages.items():
        for name, (value, size) in means.items():
            clashes = source != "episodes" and (name in taken or names.count(name) > 1)
            metrics[f"{source}/{name}" if clashes else name] = jnp.where(size > 0, value, jnp.nan)
    return metrics


def _is_scalar(value: PyTree) -> bool:
    if not hasattr(value, "dtype"):
        return isinstance(value, int | float)
    return jnp.shape(value) == () and not keys.is_key(value)
