"""Keeping only the arrays of a physics library's state that are read later.

That state has a hundred or more, and a step computes most of them anew.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.tree_util import KeyPath

from ddpg_jax.backends.jax_internals import without_dead_code
from ddpg_jax.backends.types import PyTree

_POSE_FIELDS = {"qpos": "qpos", "q": "qpos", "mocap_pos": "mocap_pos", "mocap_quat": "mocap_quat"}
# None stands for an empty array. XLA crashes on one in a loop of Warp's steps on two devices.
type Kept = list[jax.Array | None]


class Slimming(NamedTuple):
    """Which leaves of a library's state are kept.

    Attributes:
        shapes: The shapes of the whole state, after a step.
        for_dynamics: Marks those that rendering, or a later observation or reward, depends on.
        for_metrics: Marks the others that a later metric depends on, such as a count of successes.
    """

    shapes: PyTree
    for_dynamics: list[bool]
    for_metrics: list[bool]

    @classmethod
    def of(
        cls,
        shapes: PyTree,
        step: Callable[[PyTree, jax.Array], PyTree],
        action: jax.ShapeDtypeStruct,
        is_scratch: Callable[[KeyPath], bool],
    ) -> Self:
        """Finds what `step` reads, leaving out the leaves that it only uses as scratch space."""

        def outputs(state: PyTree, action: jax.Array) -> PyTree:
            after = step(state, action)
            return after, after.obs, after.reward, after.done, after.metrics

        jaxpr = jax.make_jaxpr(outputs)(shapes, action).jaxpr
        paths = [path for path, _ in jax.tree.leaves_with_path(shapes)]
        metrics = len(jax.tree.leaves(shapes.metrics))
        results = [True] * (len(jaxpr.outvars) - len(paths) - metrics)
        pose, scratch = [bool(pose_field(x)) for x in paths], list(map(is_scratch, paths))
        dynamics = _needed_leaves(jaxpr, pose, scratch, results + [False] * metrics)
        both = _needed_leaves(jaxpr, dynamics, scratch, results + [True] * metrics)
        return cls(shapes, dynamics, [a and not b for a, b in zip(both, dynamics, strict=True)])

    def compress(self, state: PyTree) -> tuple[Kept, Kept]:
        """Returns the leaves for the dynamics, and those for the metrics."""
        pairs = list(zip(jax.tree.leaves(state), jax.tree.leaves(self.shapes), strict=True))

        def marked(marks: list[bool]) -> Kept:
            chosen = itertools.compress(pairs, marks)
            return [jnp.asarray(x, like.dtype) if like.size else None for x, like in chosen]

        return marked(self.for_dynamics), marked(self.for_metrics)

    def expand(self, for_dynamics: Kept, for_metrics: Kept) -> PyTree:
        """Rebuilds the library's state, with zeros for the leaves that were not kept."""
        shapes, structure = jax.tree.flatten(self.shapes)
        kept: dict[int, jax.Array | None] = {}
        for marks, leaves in (self.for_dynamics, for_dynamics), (self.for_metrics, for_metrics):
            kept.update(zip(itertools.compress(itertools.count(), marks), leaves, strict=True))
        leaves = [zeros(like) if kept.get(i) is None else kept[i] for i, like in enumerate(shapes)]
        return jax.tree.unflatten(structure, leaves)


def pose_field(path: KeyPath) -> str | None:
    """Returns the pose field of `MjData` that this leaf of a state holds, if any."""
    return _POSE_FIELDS.get(getattr(path[-1], "name", "")) if len(path) == 2 else None


def zeros(shapes: PyTree) -> PyTree:
    """Returns zeros for a pytree of shapes."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def _needed_leaves(
    step: Jaxpr, kept: list[bool], scratch: list[bool], results: list[bool]
) -> list[bool]:
    """Adds to `kept` what a step reads to compute it or the marked results, to a fixed point."""
    while True:
        _, read = without_dead_code(step, kept + results)
        needed = [a or (b and not c) for a, b, c in zip(kept, read, scratch, strict=False)]
        if needed == kept:
            return kept
        kept = needed
