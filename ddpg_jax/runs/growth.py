"""Extending a stored sweep: checking that a new plan adds to it, and merging the two."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from ddpg_jax.config.settings import identity, shown
from ddpg_jax.runs.axes import dotted
from ddpg_jax.runs.plan import Plan


def differences(
    stored: Plan, asked: Plan, kept_state: bool, finished: Int[np.ndarray, " finished"]
) -> Iterator[str]:
    """Yields the ways in which `asked` is neither the stored sweep nor an extension of it.

    It may leave out values that were added later and have no finished member, as after a typo.

    Args:
        stored: The plan in the folder.
        asked: The plan of this call.
        kept_state: Whether the folder keeps finished members' states.
        finished: The numbers of the members that have results.
    """
    competed = bool(stored.search and stored.search.is_competitive)
    if competed and any(_without(new, old) for _, old, new in _axes(stored, asked)):
        yield "its members competed, so none can be added"
    for name in stored.space.keys() ^ asked.space.keys():
        yield f"{name} was {'swept and now is not' if name in stored.space else 'not swept'}"

    first_shape = (*stored.earlier_shapes, stored.shape)[0]
    needed = dict(zip([*stored.space, "env", "seeds"], first_shape, strict=True))
    needed |= {"env": len(stored.envs), "steps": 0}  # A mistyped `steps` may never finish.
    for name, old, new in _axes(stored, asked):
        indices = sorted({*range(needed[name]), *_indices_on(stored, name)[finished]})
        if lost := _without([old[index] for index in indices], new):
            values = ", ".join(map(shown, lost[:5])) + (", ..." if len(lost) > 5 else "")
            yield f"{name} had {values}, which this sweep lacks"

    before, after = dotted(stored.config), dotted(asked.config)
    # Which kernels run is a matter of the machine, and a sweep may go on with another.
    exempt = {*stored.space, *asked.space, "kernels"}
    for name in (name for name in before | after if name not in exempt):
        old, new = before.get(name, "not set"), after.get(name, "not set")
        is_longer = name == "steps" and new > old and not competed
        if identity(old) != identity(new) and not (is_longer and kept_state):
            hint = " (longer training needs a sweep that kept its state)" if is_longer else ""
            yield f"{name} was {shown(old)} and is now {shown(new)}{hint}"
    for name in stored.presets.keys() & asked.presets.keys():
        if identity(stored.presets[name]) != identity(asked.presets[name]):
            yield f"preset {name} sets other values than it did"


def grown(stored: Plan, asked: Plan) -> Plan:
    """Returns `stored` with what `asked` adds. Old values keep their order, and new ones follow."""
    *space, envs, seeds = [(*old, *_without(new, old)) for _, old, new in _axes(stored, asked)]
    plan = dataclasses.replace(
        stored,
        config=stored.config | {"kernels": asked.config["kernels"]},
        envs=envs,
        presets=asked.presets | stored.presets,
        space=dict(zip(stored.space, space, strict=True)),
        seeds=seeds,
        search=asked.search or stored.search,
        asked=asked.asked or stored.asked,
    )
    if plan.shape != stored.shape:
        plan = dataclasses.replace(plan, earlier_shapes=(*stored.earlier_shapes, stored.shape))
    if "steps" not in stored.space and (steps := stored.config["steps"]) < asked.config["steps"]:
        longer, earlier = {"steps": asked.config["steps"]}, (*stored.earlier_steps, steps)
        plan = dataclasses.replace(plan, config=plan.config | longer, earlier_steps=earlier)
    return plan


def taken_back(
    stored: Plan, asked: Plan, legs: Int[np.ndarray, " members"]
) -> tuple[Plan, int, int] | None:
    """Undoes a `steps` or `seeds` that `asked` lowers while it is unfinished, as after a typo.

    Args:
        stored: The plan in the folder.
        asked: The plan of this call.
        legs: For each stored member, the last leg that it has finished, or -1.

    Returns:
        The plan as it was before that change, or `asked` if the change was the sweep's start; and
        the number of members and of legs whose results still belong to it. None if there is
        nothing to take back, or if `asked` is another sweep in any case.
    """
    shapes = [*stored.earlier_shapes, stored.shape]
    steps = [*stored.earlier_steps, stored.config["steps"]]
    if stored.rungs and (legs == stored.last_leg).any():  # Halving has ended.
        return None

    while "steps" not in stored.space and steps and steps[-1] > asked.config["steps"]:
        if not stored.rungs and (legs[: math.prod(shapes[0])] >= len(steps) - 1).all():
            return None
        steps.pop()
    is_dropped = ~np.isin(np.array(stored.seeds, np.uint64), np.array(asked.seeds, np.uint64))
    is_abandoned = is_dropped[stored.places[2]] & (legs < len(stored.rungs))
    while shapes and is_abandoned[: math.prod(shapes[-1])].any():
        shapes.pop()
    if (len(steps), len(shapes)) == (len(stored.earlier_steps) + 1, len(stored.earlier_shapes) + 1):
        return None

    if not steps or not shapes:
        config = stored.config | {"steps": asked.config["steps"]}
        plan = dataclasses.replace(
            stored, config=config, seeds=asked.seeds, earlier_shapes=(), earlier_steps=()
        )
        is_other = any(differences(plan, asked, False, np.zeros(0, int)))
        return None if is_other else (asked, 0, 0)
    *lengths, envs, seeds = shapes[-1]
    plan = dataclasses.replace(
        stored,
        config=stored.config | {"steps": steps[-1]},
        space={name: x[:n] for (name, x), n in zip(stored.space.items(), lengths, strict=True)},
        envs=stored.envs[:envs],
        seeds=stored.seeds[:seeds],
        earlier_shapes=tuple(shapes[:-1]),
        earlier_steps=tuple(steps[:-1]),
    )
    return plan, len(plan), plan.last_leg + 1


def covered(stored: Plan, asked: Plan) -> Bool[np.ndarray, " members"]:
    """Returns, for each of the stored plan's members, whether `asked` has it too."""
    is_covered = np.ones(len(stored), bool)
    for name, old, new in _axes(stored, asked):
        known = set(map(identity, new))
        is_covered &= np.array([identity(x) in known for x in old])[_indices_on(stored, name)]
    return is_covered


def _axes(stored: Plan, asked: Plan) -> list[tuple[str, Sequence[Any], Sequence[Any]]]:
    """Returns each axis that both plans have: its name, its stored values and its new values."""
    shared = [(k, stored.space[k], asked.space[k]) for k in stored.space if k in asked.space]
    return [*shared, ("env", stored.envs, asked.envs), ("seeds", stored.seeds, asked.seeds)]


def _indices_on(plan: Plan, axis: str) -> Int[np.ndarray, " members"]:
    """Returns each member's index on an axis."""
    configurations, envs, seeds = plan.places
    if axis in plan.space:
        return plan.value_indices(axis, configurations)
    return envs if axis == "env" else seeds


def _without(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    known = set(map(identity, others))
    return [value for value in values if identity(value) not in known]
