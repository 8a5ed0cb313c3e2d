"""Starting a learner from what an earlier one learned."""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ddpg_jax.algorithm import modules
from ddpg_jax.algorithm.categorical import ReturnRange
from ddpg_jax.algorithm.encoder import ENCODER
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.algorithm.normalize import RunningStatistics
from ddpg_jax.algorithm.policy import Policy, QFunction
from ddpg_jax.algorithm.structure import first_misfit, leaves_by_path
from ddpg_jax.backends import keys
from ddpg_jax.backends.types import AnyArray, PyTree
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing

_STATISTICS = ".units.observations"
# The parts of a learner's state that are taken, by path. Optimisers and action bounds are not.
_OF_ACTOR = (".actor.weights", _STATISTICS)
_OF_CRITIC = (".critic.weights", ".units.rewards", ".units.extremes")
_ACTORS_ENCODER = f".actor.weights['params'][{ENCODER!r}]"
_CRITICS_ENCODER = f".critic.weights[0]['params'][{ENCODER!r}]"
# These are taken if both learners have them, since another algorithm may well lack them.
_OPTIONAL = (
    *(".actor.target", ".critic.target", ".temperature.weights"),
    *(".returns.low", ".returns.high", ".extra"),
)
# So that a float32 count goes on rising, for the features that start from no samples.
_LARGEST_COUNT = 2.0**22


class Pretrained(struct.PyTreeNode):
    """The arrays that a new learner starts from: a policy's, or a whole learner's.

    Attributes:
        arrays: Leaves of a `LearnerState`, by path.
        actor_observations: What the actor saw.
        actions: The actions that it took.
        architecture: The critics' `Config.architecture`, or None if there is only a policy.
    """

    arrays: dict[str, AnyArray]
    actor_observations: Packing = struct.field(pytree_node=False)
    actions: Packing = struct.field(pytree_node=False)
    architecture: str | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def of_policy(cls, policy: Policy) -> Self:
        """Takes the actor's weights, and the statistics of the observations that it sees."""
        trees = {".actor.weights": policy.weights, _STATISTICS: policy.units.observations}
        return cls(_without_keys(_leaves(trees)), policy.observations, policy.actions)

    @classmethod
    def of_networks(cls, policy: Policy, q: QFunction, architecture: str) -> Self:
        """Takes an actor and its critics, with their units and the range of any atoms."""
        trees = {".actor.weights": policy.weights, ".critic.weights": q.weights, ".units": q.units}
        if q.support is not None:
            trees[".returns"] = ReturnRange.with_ends(*q.support[np.array([0, -1])] * q.value_unit)
        return cls.of_policy(policy).with_learner(_leaves(trees), architecture)

    @classmethod
    def of_learner(cls, state: LearnerState) -> Self:
        """Takes all that a learner has learned."""
        return cls({}, state.actor_observations, state.actions).with_learner(
            _as_data(leaves_by_path(state)), state.architecture
        )

    def with_learner(self, leaves: Mapping[str, AnyArray], architecture: str) -> Self:
        """Takes the leaves of the learner that this policy came from, in place of its own."""
        arrays = _under(leaves, *_OF_ACTOR, *_OF_CRITIC, *_OPTIONAL)
        return self.replace(arrays=arrays, architecture=architecture)

    def loaded_into(self, state: LearnerState) -> LearnerState:
        """Returns a new learner's state with these arrays, or raises if they do not fit it."""
        self._check_specs(state)
        arrays, leaves, sections = dict(self.arrays), leaves_by_path(state), [*_OF_ACTOR]
        # A policy holds all the encoders that it needs, and a learner's first critic trains them.
        for path, array in _under(arrays, _ACTORS_ENCODER).items():
            if (shared := path.replace(_ACTORS_ENCODER, _CRITICS_ENCODER)) in leaves:
                del arrays[path]
                arrays[shared] = array
                sections.append(shared)
        if self.architecture is None:
            arrays |= _for_whole_observation(arrays, state)
        else:
            sections += _OF_CRITIC
            arrays = _under(leaves, f"{_STATISTICS}.unseen") | arrays  # Format 4 has none.
        for network in (".actor", ".critic"):  # A target that is new starts as a copy.
            copies = _under(arrays, f"{network}.weights").items()
            arrays = {x.replace(".weights", ".target", 1): y for x, y in copies} | arrays
        optional = _OPTIONAL if self.architecture else [".actor.target"]
        sections += [x for x in optional if _under(arrays, x) and _under(leaves, x)]
        taken = _under(arrays, *sections)
        if misfit := first_misfit(taken, _as_data(_under(leaves, *sections))):
            raise InputError(
                f"init does not fit this run: its state{misfit}. The networks and the "
                f"normalisation must be as they were. A policy alone leaves the critics free."
            )
        new = [_as(taken[path], leaf) if path in taken else leaf for path, leaf in leaves.items()]
        return jax.tree.unflatten(jax.tree.structure(state), new)

    def _check_specs(self, state: LearnerState) -> None:
        pairs = (self.actor_observations, state.actor_observations), (self.actions, state.actions)
        for old, new in pairs:
            if not old.matches(new):
                raise InputError(f"init does not fit this run: its actor has {old}, not {new}.")
        if self.architecture not in (None, state.architecture):
            raise InputError(
                f"init does not fit this run: its architecture is {self.architecture!r} and "
                f"should be {state.architecture!r}. A policy alone leaves the critics free."
            )


def _leaves(trees: Mapping[str, PyTree]) -> dict[str, AnyArray]:
    """Returns the leaves of some parts of a learner's state, given the path of each."""
    return {x + path: y for x, tree in trees.items() for path, y in leaves_by_path(tree).items()}


def _under(leaves: Mapping[str, AnyArray], *sections: str) -> dict[str, AnyArray]:
    return _without_keys({path: x for path, x in leaves.items() if path.startswith(sections)})


def _without_keys(leaves: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
    """Each seed keeps its own keys, for dropout and the like."""
    return {path: x for path, x in leaves.items() if not path.endswith(f"[{modules.RANDOM_KEY!r}]")}


def _for_whole_observation(
    arrays: Mapping[str, AnyArray], state: LearnerState
) -> dict[str, AnyArray]:
    """Widens a policy's statistics. What only the critics see keeps those of `state`."""
    own, count = state.units.observations, arrays.get(f"{_STATISTICS}.count")
    if own is None or own.unseen is None:
        return {}
    if count is None:  # A policy that sees only images has no statistics.
        is_expected = not state.units.with_statistics(state.actor_observations).size
        return _leaves({_STATISTICS: own}) if is_expected else {}
    whole, part = map(state.units.with_statistics, (state.observations, state.actor_observations))
    seen = whole.select(jnp.arange(whole.size, dtype=jnp.float32), part).astype(jnp.int32)
    count = jnp.minimum(count, _LARGEST_COUNT)
    return _leaves(
        {
            _STATISTICS: RunningStatistics(
                count=count,
                mean=own.mean.at[seen].set(arrays[f"{_STATISTICS}.mean"]),
                variance=own.variance.at[seen].set(arrays[f"{_STATISTICS}.variance"]),
                unseen=(count - own.samples).at[seen].set(0),
            )
        }
    )


def _as_data(leaves: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
    return {path: keys.as_data(leaf) for path, leaf in leaves.items()}


def _as(array: AnyArray, leaf: jax.Array) -> jax.Array:
    return keys.from_data(jnp.asarray(array).astype(keys.as_data(leaf).dtype), leaf)
