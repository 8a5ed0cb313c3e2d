"""Extending a stored sweep: checking that a new plan adds to it, and merging the two."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from ddpg_jax.config.config import MACHINE_FIELDS
from ddpg_jax.config.settings import identity, shown
from ddpg_jax.runs.axes import dotted
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.variants import UNNAMED, VARIANT, ByCell, Settings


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
        is_unmatched = name == VARIANT and name in asked.space and not stored.search
        hint = ", and no variant has the stored settings" if is_unmatched else ""
        yield f"{name} was {'swept and now is not' if name in stored.space else 'not swept' + hint}"

    first_shape = (*stored.earlier_shapes, stored.shape)[0]
    needed = dict(zip([*stored.space, "env", "seeds"], first_shape, strict=True))
    needed |= {"env": len(stored.envs), "steps": 0}  # A mistyped `steps` may never finish.
    for name, old, new in _axes(stored, asked):
        indices = sorted({*range(needed[name]), *_indices_on(stored, name)[finished]})
        if lost := _without([old[index] for index in indices], new):
            values = ", ".join(map(shown, lost[:5])) + (", ..." if len(lost) > 5 else "")
            yield f"{name} had {values}, which this sweep lacks"

    def changes(names: Iterable[str], before: Settings, after: Settings) -> Iterator[str]:
        for name in (x for x in names if x not in {*stored.space, *asked.space, *MACHINE_FIELDS}):
            old, new = before.get(name, "not set"), after.get(name, "not set")
            is_longer = name == "steps" and new > old and not competed
            if identity(old) != identity(new) and not (is_longer and kept_state):
                hint = " (longer training needs a sweep that kept its state)" if is_longer else ""
                yield f"{name} was {shown(old)} and is now {shown(new)}{hint}"

    before, after = dotted(stored.config), dotted(asked.config)
    yield from changes(before | after, before, after)
    envs_by_change: dict[tuple[str, str], list[str]] = {}
    for variant, env in shared_cells(stored, asked):
        names = stored.overrides_in(variant, env) | asked.overrides_in(variant, env)
        before, after = stored.settings_in(variant, env), asked.settings_in(variant, env)
        for change in changes(names, before, after):
            envs_by_change.setdefault((variant, change), []).append(env)
    for (variant, change), envs in envs_by_change.items():
        where = f"in variant {variant!r} " if variant else ""
        if not variant or len(envs) < len(stored.envs):
            where += f"on {', '.join(envs)} "
        yield f"{where.rstrip()}, {change}"
    for name in stored.presets.keys() & asked.presets.keys():
        if identity(stored.presets[name]) != identity(asked.presets[name]):
            yield f"preset {name} sets other values than it did"


def as_variant(stored: Plan, asked: Plan) -> Plan:
    """Returns a grid without variants as the variant of `asked` that has its settings, if any."""
    if VARIANT in stored.space or VARIANT not in asked.space or stored.search:
        return stored

    def key(plan: Plan, variant: str) -> object:
        any_machine = dict.fromkeys(MACHINE_FIELDS)
        return identity([plan.settings_in(variant, env) | any_machine for env in stored.envs])

    for name in asked.space[VARIANT]:
        if key(asked, name) == key(stored, UNNAMED):
            return dataclasses.replace(
                stored,
                config=asked.config,
                space=stored.space | {VARIANT: (name,)},
                earlier_shapes=tuple((*x[:-2], 1, *x[-2:]) for x in stored.earlier_shapes),
                overrides={name: {env: asked.overrides_in(name, env) for env in stored.envs}},
                earlier_cell_steps={
                    name: {env: stored.steps_by_leg(UNNAMED, env)[:-1] for env in stored.envs}
                },
            )
    return stored


def grown(stored: Plan, asked: Plan) -> Plan:
    """Returns `stored` with what `asked` adds. Old values keep their order, and new ones follow."""
    *space, envs, seeds = [(*old, *_without(new, old)) for _, old, new in _axes(stored, asked)]
    plan = dataclasses.replace(
        stored,
        config=stored.config | {name: asked.config[name] for name in MACHINE_FIELDS},
        envs=envs,
        presets=asked.presets | stored.presets,
        space=dict(zip(stored.space, space, strict=True)),
        seeds=seeds,
        search=asked.search or stored.search,
        objective=asked.objective,
        asked=asked.asked or stored.asked,
        overrides={k: x for k, x in stored.overrides.items() if k != UNNAMED} | asked.overrides,
    )
    if plan.shape != stored.shape:
        plan = dataclasses.replace(plan, earlier_shapes=(*stored.earlier_shapes, stored.shape))
    return plan if "steps" in stored.space else _with_steps_raised(plan, stored, asked)


def _with_steps_raised(plan: Plan, stored: Plan, asked: Plan) -> Plan:
    """Gives `plan` a further leg if `asked` has more steps than `stored` anywhere."""
    steps, cells = stored.config["steps"], shared_cells(stored, asked)
    is_raised = steps < asked.config["steps"] or any(
        stored.steps_by_leg(*cell)[-1] < asked.steps_by_leg(*cell)[-1] for cell in cells
    )
    earlier = (*stored.earlier_steps, steps) if is_raised else stored.earlier_steps
    by_cell = {cell: stored.steps_by_leg(*cell)[: len(earlier)] for cell in stored.cells}
    has_cells = plan.overrides or stored.overrides or stored.earlier_cell_steps
    return dataclasses.replace(
        plan,
        config=plan.config | {"steps": max(steps, asked.config["steps"])},
        earlier_steps=earlier,
        earlier_cell_steps=nested(by_cell) if earlier and has_cells else {},
    )


def shared_cells(stored: Plan, asked: Plan) -> list[tuple[str, str]]:
    """Returns the variants and environments that both plans have."""
    known = set(asked.cells)
    return [cell for cell in stored.cells if cell in known]


def nested[T](by_cell: Mapping[tuple[str, str], T]) -> ByCell[T]:
    """Turns a dict by variant and environment into a dict by variant of dicts by environment."""
    result: ByCell[T] = {}
    for (variant, env), value in by_cell.items():
        result.setdefault(variant, {})[env] = value
    return result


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
