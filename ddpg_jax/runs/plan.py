"""The plan of a sweep: which members it has, and how they are numbered."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int, Shaped

from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.backends.types import Json
from ddpg_jax.config import parts
from ddpg_jax.config.config import Config, or_default
from ddpg_jax.config.presets import preset_settings
from ddpg_jax.config.settings import as_plain, identity, nearest_preset, shown
from ddpg_jax.errors import counted
from ddpg_jax.runs import variants
from ddpg_jax.runs.axes import (
    MOST_MEMBERS,
    Setting,
    axis,
    check_size,
    dotted,
    merged,
    seed_list,
    setting,
)
from ddpg_jax.runs.objective import Objective
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.runs.variants import UNNAMED, VARIANT, ByCell, Settings

_PART = "own part"
# An axis whose values are dicts, each of several settings.
TRIAL = "trial"
# The key in such a dict for a hyperparameter schedule, with an entry for each interval.
SCHEDULE = "schedule"

# A value for each range of a search, by name.
type Trial = dict[str, Setting]
# A score for each member, of which higher is better: minus infinity if it failed, and NaN
# if it has not finished.
type Scores = Float[np.ndarray, "configs envs seeds"]


class Copy(NamedTuple):
    """One exploit-and-explore step of population-based training.

    After `generation` evaluations, configuration `target` took over the state of configuration
    `source`, and continued with the hyperparameters in `values`.
    """

    generation: int
    source: int
    target: int
    values: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    """A grid of configurations times environments times seeds, in plain values.

    A member is one point of the grid, which is one training run. The plan only says which members
    exist. `ddpg_jax.sweeps` sorts them into `Group`s that share a compiled program and cuts each
    group into `Job`s. A job trains as a `Wave`, whose events the `Recorder` turns into rows of
    results. The `Manifest` stores the plan, and `Runs` reads it together with those rows.

    Training is divided into legs, each of which ends at a value that `steps` has had or at a rung
    of successive halving. Most sweeps have one leg.

    A variant in an environment is called a cell. It may have settings of its own, `steps` included.

    Attributes:
        envs: The environments' names.
        config: Every field, so that a stored plan does not depend on today's defaults.
        presets: For each swept preset, the fields that it sets.
        space: The values on each axis. A search's trials are the axis `TRIAL`.
        seeds: The seeds that every configuration is trained with.
        earlier_shapes: The grid's shape before each time it grew. Members keep their numbers.
        earlier_steps: What `steps` was before each time it was raised.
        search: How the ranges are searched, or None for a plain grid.
        rungs: For each rung of halving, the intervals so far and the configurations that continue.
        asked: The trials that an optimiser proposed, in order, as indices on the axis `TRIAL`.
        copies: What population-based training did, once it has finished.
        overrides: For each cell, the settings that replace those in `config`. It is empty if the
            sweep has neither variants nor settings by environment.
        earlier_cell_steps: In a sweep with `overrides`, each cell's own `earlier_steps`.
        objective: What members are ranked by.
    """

    envs: Sequence[str]
    config: dict[str, Any]
    presets: dict[str, dict[str, Any]]
    space: dict[str, Sequence[Any]]
    seeds: Sequence[int]
    earlier_shapes: Sequence[Sequence[int]] = ()
    earlier_steps: Sequence[int] = ()
    search: Search | None = None
    rungs: Sequence[Sequence[int]] = ()
    asked: Sequence[int] = ()
    copies: Sequence[Copy] = ()
    overrides: ByCell[Settings] = dataclasses.field(default_factory=dict)
    earlier_cell_steps: ByCell[Sequence[int]] = dataclasses.field(default_factory=dict)
    objective: Objective = dataclasses.field(default_factory=Objective)

    @classmethod
    def of(
        cls,
        envs: Sequence[str],
        config: object,
        space: Mapping[str, Any],
        seeds: object,
        per_env: object = None,
        ranges: Collection[str] = (),
    ) -> Self:
        """Checks `sweep`'s arguments. It refuses too many members before reading any value.

        `space` has only the grid's axes, and `ranges` the names of what a search will add to them.
        """
        listed = {k: variants.names(x) if k == VARIANT else x for k, x in space.items()}
        check_size(envs, listed, seeds)
        axes = {name: x if name == VARIANT else axis(name, x) for name, x in listed.items()}
        seeds = seed_list(seeds)

        if isinstance(config, Mapping):
            changes = merged({}, {name: setting(name, x) for name, x in config.items()})
        elif "preset" in axes:
            changes = nearest_preset(or_default(config))[1]
        else:
            changes = or_default(config).settings()
        base = preset_settings(changes.pop("preset", "default"))
        presets = {
            preset: {k: v for k, v in preset_settings(preset).items() if k not in changes}
            for preset in axes.get("preset", ())
        }
        fields = Config().settings() | ({} if presets else base) | changes
        plan = cls(tuple(envs), as_plain(fields), as_plain(presets), axes, seeds)
        if own := variants.overrides(config, space.get(VARIANT), per_env, envs, [*axes, *ranges]):
            plan = dataclasses.replace(plan, overrides=own)
            variants.check_part_names(plan.parts())
            variants.check_distinct({x: [plan.settings_in(x, env) for env in envs] for x in own})
        return plan

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Inverts `as_json`. Custom parts become `Missing` until `with_parts` supplies them."""

        def decode(_name: str, value: Json) -> Setting:
            is_part = isinstance(value, dict) and isinstance(value.get(_PART), str)
            return parts.Missing(value[_PART]) if is_part else value

        plan = cls(**as_plain(stored))._mapped(decode)
        # A field that is newer than the folder is at its default, which leaves its part off.
        plan = dataclasses.replace(
            plan,
            config=as_plain(Config().settings()) | plan.config,
            search=Search.from_json(stored["search"]) if plan.search else None,
            copies=tuple(Copy(*fields) for fields in plan.copies),
            objective=Objective.of(stored.get("objective")),
        )
        if not 0 < len(plan) <= MOST_MEMBERS:
            raise ValueError(f"it lists {len(plan):,} members")
        plan.configuration(0)
        for cell in plan.cells:
            if len(plan.steps_by_leg(*cell)) != len(plan.earlier_steps) + 1:
                raise ValueError("its earlier steps do not add up")
        return plan

    def as_json(self) -> dict[str, Any]:
        """Returns the plan as JSON values, with only the name of each custom part."""
        plan = self._mapped(lambda _, x: {_PART: parts.name_of(x)} if parts.is_part(x) else x)
        stored = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}
        search = self.search and self.search.as_json()
        return stored | {"search": search, "objective": dataclasses.asdict(self.objective)}

    def with_trials(self, trials: Sequence[Trial]) -> Self:
        """Returns the plan with each of these trials in every cell of the grid."""
        space = {TRIAL: tuple(trials), **{k: x for k, x in self.space.items() if k != TRIAL}}
        check_size(self.envs, space, self.seeds)
        return dataclasses.replace(self, space=space)

    def parts(self) -> list[tuple[str, Any]]:
        """Returns the custom parts among the settings, each with the name of its field."""
        settings: list[tuple[str, Any]] = []
        self._mapped(lambda *setting: settings.append(setting))
        return [(name, value) for name, value in settings if parts.is_part(value)]

    def with_parts(self, custom: Iterable[tuple[str, Any]]) -> Self:
        """Replaces each `Missing` part by the custom part with the same field and name."""
        known = {(name, identity(part)): part for name, part in custom}
        return self._mapped(
            lambda name, x: known.get((name, x), x) if isinstance(x, parts.Missing) else x
        )

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        envs = [counted(len(self.envs), "environment")] if len(self.envs) > 1 else []
        configurations = counted(self.configurations, "configuration")
        return " x ".join([configurations, *envs, counted(len(self.seeds), "seed")])

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis of `space`, then the numbers of environments and seeds."""
        return (*map(len, self.space.values()), len(self.envs), len(self.seeds))

    @property
    def configurations(self) -> int:
        """The number of configurations. They are numbered with the last axis fastest."""
        return math.prod(self.shape[:-2])

    @functools.cached_property
    def places(self) -> tuple[Int[np.ndarray, " members"], ...]:
        """For each member, the index of its configuration, of its environment and of its seed.

        Members are numbered in the order in which they joined the plan, and then in grid order.
        """
        cells, added_in = np.arange(len(self)), np.zeros(len(self), int)
        for shape in self.earlier_shapes:
            outside = np.zeros(len(self), bool)
            for axis_index, size in enumerate(shape):
                outside |= self._along(axis_index, cells) >= size
            added_in += outside
        order = np.argsort(added_in, kind="stable")
        return np.unravel_index(order, (self.configurations, *self.shape[-2:]))

    @property
    def config_index(self) -> Int[np.ndarray, " members"]:
        """For each member, the index of its configuration."""
        return self.places[0]

    def place(self, member: int) -> tuple[int, str, int]:
        """Returns a member's configuration index, environment name and seed."""
        index, env, seed = (int(indices[member]) for indices in self.places)
        return index, self.envs[env], self.seeds[seed]

    def as_grid(self, by_member: Shaped[np.ndarray, " members"]) -> Scores:
        """Rearranges a number for each member into `[configs, envs, seeds]`, as floats."""
        grid = np.empty((self.configurations, *self.shape[-2:]))
        grid[self.places] = by_member
        return grid

    def value_indices[N: (int, np.ndarray)](self, name: str, configurations: N) -> N:
        """Returns the index in `space[name]` of each of these configurations' values."""
        cells = configurations * len(self.envs) * len(self.seeds)
        return self._along(list(self.space).index(name), cells)

    @property
    def swept(self) -> list[str]:
        """The names of the settings that vary."""
        return list(self.point(0))

    @property
    def last_leg(self) -> int:
        return len(self.earlier_steps) + len(self.rungs)

    @property
    def cells(self) -> list[tuple[str, str]]:
        """The names of the variant and the environment of each cell."""
        named = [(variant, env) for variant, by_env in self.overrides.items() for env in by_env]
        return named or [(UNNAMED, env) for env in self.envs]

    def variant(self, index: int) -> str:
        """Returns the name of a configuration's variant."""
        return self.point(index).get(VARIANT, UNNAMED) if self.overrides else UNNAMED

    def overrides_in(self, variant: str, env: str) -> Settings:
        """Returns the settings that a cell has in place of those in `config`."""
        return self.overrides.get(variant, {}).get(env, {})

    def settings_in(self, variant: str, env: str) -> Settings:
        """Returns the settings that all of a cell's members share."""
        varying = {*self.space, *(name for preset in self.presets.values() for name in preset)}
        base = {name: x for name, x in dotted(self.config).items() if name not in varying}
        return base | self.overrides_in(variant, env)

    def steps_by_leg(self, variant: str, env: str) -> list[int]:
        """Returns each value that a cell's `steps` has had, unless `steps` is an axis.

        A value repeats where `steps` was raised only in other cells.
        """
        own = self.overrides_in(variant, env)
        steps = own.get("steps", self.config["steps"])
        if_added_later = [steps if "steps" in own else min(x, steps) for x in self.earlier_steps]
        return [*self.earlier_cell_steps.get(variant, {}).get(env, if_added_later), steps]

    def by_cell(self, function: Callable[[str, str], float]) -> Shaped[np.ndarray, " members"]:
        """Returns `function(variant, env)` for each member."""
        names, rows = [UNNAMED], np.zeros(len(self), int)
        if VARIANT in self.swept:
            values, rows = self.column(VARIANT, self.config_index)
            names = list(values)
        table = np.array([[function(name, env) for env in self.envs] for name in names])
        return table[rows, self.places[1]]

    def leg_reached(self, leg: int) -> int | Int[np.ndarray, " members"]:
        """Returns the leg of each member's last results, once the sweep has finished `leg`.

        That is an earlier one for a member whose `steps` was not raised for `leg`.
        """

        def first_as_long(variant: str, env: str) -> int:
            steps = self.steps_by_leg(variant, env)
            return steps.index(steps[leg])

        return self.by_cell(first_as_long) if self.earlier_steps else leg

    def column(self, name: str, configurations: np.ndarray) -> tuple[Sequence[Any], np.ndarray]:
        """Returns a swept setting's values, and each configuration's index among them."""
        if name in self.space:
            return self.space[name], self.value_indices(name, configurations)
        return [point[name] for point in self._points], configurations

    def point(self, index: int, generation: int | None = None) -> dict[str, Any]:
        """Returns a configuration's swept settings, at its end or after so many evaluations."""
        point = self._on_axes(index)
        trial = dict(point.pop(TRIAL, {}))
        schedule = trial.pop(SCHEDULE, [{}])
        changes = schedule[-1 if generation is None else min(generation, len(schedule) - 1)]
        for copy in self._copies_to.get(index, ()):
            if generation is None or copy.generation <= generation:
                changes = copy.values
        return trial | point | changes

    def in_ranges(self, index: int, generation: int) -> Trial:
        """Returns the part of `point` that the search has ranges for."""
        assert self.search
        point = self.point(index, generation)
        return {name: point[name] for name in self.search.ranges}

    def is_scheduled(self, index: int) -> bool:
        """Returns whether a configuration follows a hyperparameter schedule."""
        return SCHEDULE in self._on_axes(index).get(TRIAL, ())

    def lineage(self, index: int) -> list[int]:
        """Returns, for each interval, the configuration that trained this one's final state."""
        owners = [index]
        for generation in range(len(Schedule.of(self.configuration(index)).ends) - 1, 0, -1):
            sources = {copy.generation: copy.source for copy in self._copies_to.get(owners[-1], ())}
            owners.append(sources.get(generation, owners[-1]))
        return owners[::-1]

    def as_trial(self, index: int) -> Trial:
        """Returns a trial by which another plan can train this configuration again."""
        if not self.copies:
            return self.point(index)
        schedule = (self.in_ranges(owner, i) for i, owner in enumerate(self.lineage(index)))
        return self.point(index) | {SCHEDULE: tuple(schedule)}

    def label(self, index: int, env: str | None = None) -> str:
        """Returns a configuration's swept settings as text, such as `tau=0.01 n_step=3`.

        The name `env` comes first, if it is given and the plan has several environments.
        """
        words = [f"{name}={shown(value)}" for name, value in self.point(index).items()]
        return " ".join([env, *words] if env and len(self.envs) > 1 else words)

    def configuration(
        self, index: int, env: str | None = None, changes: Mapping[str, Any] | None = None
    ) -> Config:
        """Builds a configuration for an environment, by default the first, with any `changes`."""
        point = self.point(index) | dict(changes or {})
        preset = self.presets[point.pop("preset")] if self.presets else {}
        own = self.overrides_in(point.pop(VARIANT, UNNAMED), env or self.envs[0])
        return Config(**merged(self.config | preset, own | point))

    @property
    def schedules(self) -> list[Schedule]:
        """The schedule of each configuration, in each environment where that can differ."""
        envs, indices = self.envs if self.overrides else self.envs[:1], range(self.configurations)
        return [Schedule.of(self.configuration(index, env)) for env in envs for index in indices]

    def legs(self, index: int, env: str) -> list[Schedule]:
        """Returns a configuration's schedule up to the end of each leg. The last is the whole."""
        config = self.configuration(index, env)
        steps = [*self.steps_by_leg(self.variant(index), env)[:-1], config.steps]
        schedules = [whole := Schedule.of(config.replace(steps=steps[0]))]
        for before, after in itertools.pairwise(steps):
            last = schedules[-1]
            schedules.append(
                last.lengthened(config.replace(steps=after)) if after > before else last
            )
        to_rungs = [whole.shortened(end) for end, _ in self.rungs]
        return to_rungs + schedules

    @functools.cached_property
    def _points(self) -> list[dict[str, Any]]:
        return [self.point(index) for index in range(self.configurations)]

    @functools.cached_property
    def _copies_to(self) -> Mapping[int, list[Copy]]:
        copies = collections.defaultdict(list)
        for copy in self.copies:
            copies[copy.target].append(copy)
        return copies

    def _on_axes(self, index: int) -> dict[str, Any]:
        return {name: self.space[name][self.value_indices(name, index)] for name in self.space}

    def _mapped(self, function: Callable[[str, Setting], Setting]) -> Self:
        """Applies `function(name, value)` to every setting in `config`, `space` and `overrides`."""

        def mapped(name: str, value: Setting) -> Setting:
            if name == TRIAL:
                return {key: function(key, item) for key, item in value.items()}
            return function(name, value)

        space: dict[str, Sequence[Setting]] = {
            name: tuple(mapped(name, x) for x in values) for name, values in self.space.items()
        }
        overrides = {
            variant: {env: mapped(TRIAL, settings) for env, settings in by_env.items()}
            for variant, by_env in self.overrides.items()
        }
        config = mapped(TRIAL, self.config)
        return dataclasses.replace(self, config=config, space=space, overrides=overrides)

    def _along[N: (int, np.ndarray)](self, axis: int, cells: N) -> N:
        """Returns the coordinate on one axis of these flat indices into the grid."""
        return cells // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
