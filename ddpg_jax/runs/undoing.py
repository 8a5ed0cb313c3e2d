"""Undoing an unfinished change to a stored sweep: `steps`, `seeds` or an added variant."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from ddpg_jax.config.parts import is_part
from ddpg_jax.runs import growth
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.variants import VARIANT

# For each stored member, the last leg that it has finished, or -1.
type Legs = Int[np.ndarray, " members"]
type Mask = Bool[np.ndarray, " members"]


def taken_back(stored: Plan, asked: Plan, legs: Legs) -> tuple[Plan, int, int] | None:
    """Undoes a change that `asked` takes back while it is unfinished, as after a typo.

    Args:
        stored: The plan in the folder.
        asked: The plan of this call.
        legs: How far each member has come.

    Returns:
        The plan as it was before that change, or `asked` if the change was the sweep's start; and
        the number of members and of legs whose results still belong to it. None if there is
        nothing to take back, or if `asked` is another sweep in any case.
    """
    shapes = [*stored.earlier_shapes, stored.shape]
    steps = [*stored.earlier_steps, stored.config["steps"]]
    if stored.rungs and (legs == stored.last_leg).any():  # Halving has ended.
        return None

    is_dropped = ~np.isin(np.array(stored.seeds, np.uint64), np.array(asked.seeds, np.uint64))
    is_abandoned = is_dropped[stored.places[2]] & (legs < len(stored.rungs))
    is_abandoned |= _of_removed_variants(stored, asked, legs)
    is_original = np.arange(len(stored)) < math.prod(shapes[0])
    while "steps" not in stored.space and steps:
        is_too_long = _too_long(stored, asked, leg := len(steps) - 1)
        is_unfinished = is_too_long & ((legs < stored.leg_reached(leg)) | bool(stored.rungs))
        if not (is_too_long & is_original).any():  # An added variant or environment, if any.
            is_abandoned |= is_unfinished
            break
        if not (is_unfinished & is_original).any():
            return None
        steps.pop()
    while shapes and is_abandoned[: math.prod(shapes[-1])].any():
        shapes.pop()
    if (len(steps), len(shapes)) == (len(stored.earlier_steps) + 1, len(stored.earlier_shapes) + 1):
        return None

    if not steps or not shapes:
        plan = _with_steps(stored, [asked.config["steps"]], lambda *x: asked.steps_by_leg(*x)[-1:])
        plan = dataclasses.replace(plan, seeds=asked.seeds, earlier_shapes=())
        is_other = any(growth.differences(plan, asked, False, np.zeros(0, int)))
        return None if is_other else (asked, 0, 0)
    plan = _with_shapes(stored, shapes)
    plan = _with_steps(plan, steps, lambda *cell: stored.steps_by_leg(*cell)[: len(steps)])
    return plan, len(plan), plan.last_leg + 1


def _too_long(stored: Plan, asked: Plan, leg: int) -> Mask:
    """Returns which members have more steps at the end of `leg` than `asked` gives them."""
    cells = growth.shared_cells(stored, asked)
    longer = {x for x in cells if stored.steps_by_leg(*x)[leg] > asked.steps_by_leg(*x)[-1]}
    return stored.by_cell(lambda *cell: cell in longer)


def _of_removed_variants(stored: Plan, asked: Plan, legs: Legs) -> Mask:
    """Returns the members of added variants that have no results, and that `asked` lacks.

    Such a variant stays in the plan if finished members came after it, which would otherwise be
    trained again. One with custom parts cannot stay, since this call does not have its code.
    """
    is_removed = np.zeros(len(stored), bool)
    if VARIANT not in stored.space or VARIANT not in asked.space:
        return is_removed
    ends = [math.prod(shape) for shape in stored.earlier_shapes]
    for index, name in enumerate(stored.space[VARIANT]):
        is_member = stored.value_indices(VARIANT, stored.config_index) == index
        before = max((end for end in ends if end <= is_member.argmax()), default=0)
        if name not in asked.space[VARIANT] and before and (legs[is_member] < 0).all():
            values = [x for own in stored.overrides[name].values() for x in own.values()]
            if any(map(is_part, values)) or (legs[before:] < 0).all():
                is_removed |= is_member
    return is_removed


def _with_shapes(plan: Plan, shapes: Sequence[Sequence[int]]) -> Plan:
    """Returns the plan as it was when its grid had had only these shapes."""
    *lengths, envs, seeds = shapes[-1]
    space = {name: x[:n] for (name, x), n in zip(plan.space.items(), lengths, strict=True)}
    overrides = {
        variant: {env: x for env, x in by_env.items() if env in plan.envs[:envs]}
        for variant, by_env in plan.overrides.items()
        if variant in space.get(VARIANT, [variant])
    }
    return dataclasses.replace(
        plan,
        space=space,
        envs=plan.envs[:envs],
        seeds=plan.seeds[:seeds],
        earlier_shapes=tuple(shapes[:-1]),
        overrides=overrides,
    )


def _with_steps(
    plan: Plan, steps: Sequence[int], in_cell: Callable[[str, str], Sequence[int]]
) -> Plan:
    """Returns the plan with these values of `steps` for its legs, in `config` and in each cell."""
    overrides, earlier = {}, {}
    for cell in plan.cells if plan.overrides or plan.earlier_cell_steps else ():
        *earlier[cell], last = in_cell(*cell)
        own = plan.overrides_in(*cell)
        overrides[cell] = own | {"steps": last} if "steps" in own or last != steps[-1] else own
    return dataclasses.replace(
        plan,
        config=plan.config | {"steps": steps[-1]},
        earlier_steps=tuple(steps[:-1]),
        overrides=growth.nested(overrides),
        earlier_cell_steps=growth.nested(earlier) if steps[:-1] else {},
    )
