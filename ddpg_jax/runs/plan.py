"""Which members a sweep has, and what number each goes by."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.config import config as configuration
from ddpg_jax.config import parts
from ddpg_jax.config.config import Config
from ddpg_jax.config.presets import preset_settings
from ddpg_jax.config.settings import as_plain, identity, nearest_preset, shown
from ddpg_jax.errors import counted
from ddpg_jax.runs.axes import MOST_MEMBERS, axis, check_size, merged, seed_list, setting
from ddpg_jax.runs.search_spec import Search

_PART = "own part"
# An axis whose values are dicts, each of several settings.
TRIAL = "trial"
# In such a dict, settings for each stretch between evaluations.
SCHEDULE = "schedule"

Trial = dict[str, Any]


class Copy(NamedTuple):
    """After so many evaluations, one configuration took over another's state, with these values."""

    generation: int
    source: int
    target: int
    values: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    """A grid of configurations times environments times seeds, in plain values.

    Attributes:
        config: Every field, so that a stored plan does not depend on today's defaults.
        presets: For each swept preset, the fields that it sets.
        earlier_shapes: The grid before each time it grew. Members keep their numbers.
        earlier_steps: What `steps` was before each time it was raised.
        rungs: Under halving, how many configurations go on after how many evaluations.
        asked: The trials that an optimiser proposed, in order, by their places on the axis.
        copies: What population-based training did, once it has finished.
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

    @classmethod
    def of(cls, envs: Sequence[str], config: Any, space: Mapping[str, Any], seeds: Any) -> Self:
        """From `sweep`'s arguments. Refuses too many members before it looks at any value."""
        check_size(envs, space, seeds)
        axes, seeds = {name: axis(name, values) for name, values in space.items()}, seed_list(seeds)

        if isinstance(config, Mapping):
            changes = merged({}, {name: setting(name, x) for name, x in config.items()})
        elif "preset" in axes:
            changes = nearest_preset(configuration.or_default(config))[1]
        else:
            changes = configuration.or_default(config).settings()
        base = preset_settings(changes.pop("preset", "default"))
        presets = {
            preset: {k: v for k, v in preset_settings(preset).items() if k not in changes}
            for preset in axes.get("preset", ())
        }
        fields = Config().settings() | ({} if presets else base) | changes
        return cls(tuple(envs), as_plain(fields), as_plain(presets), axes, seeds)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        plan = cls(**as_plain(stored))._mapped(
            lambda _, x: (
                parts.Missing(x[_PART])
                if isinstance(x, dict) and isinstance(x.get(_PART), str)
                else x
            )
        )
        # A field that is newer than the folder is at its default, which leaves its part off.
        plan = dataclasses.replace(
            plan,
            config=as_plain(Config().settings()) | plan.config,
            search=Search.from_json(stored["search"]) if plan.search else None,
            copies=tuple(Copy(*each) for each in plan.copies),
        )
        if not 0 < len(plan) <= MOST_MEMBERS:
            raise ValueError(f"it lists {len(plan):,} members")
        plan.configuration(0)
        return plan

    def as_json(self) -> dict[str, Any]:
        plan = self._mapped(lambda _, x: {_PART: parts.name_of(x)} if parts.is_part(x) else x)
        stored = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}
        return stored | {"search": self.search and self.search.as_json()}

    def with_trials(self, trials: Sequence[dict[str, Any]]) -> Self:
        """With each of these in every cell of the grid."""
        space = {TRIAL: tuple(trials), **{k: x for k, x in self.space.items() if k != TRIAL}}
        check_size(self.envs, space, self.seeds)
        return dataclasses.replace(self, space=space)

    def parts(self) -> list[tuple[str, Any]]:
        """The user's own code among the settings, each with its field."""
        settings: list[tuple[str, Any]] = []
        self._mapped(lambda *setting: settings.append(setting))
        return [(name, value) for name, value in settings if parts.is_part(value)]

    def with_parts(self, given: Iterable[tuple[str, Any]]) -> Self:
        """With each of these in the place of the part that has its field and its name."""
        known = {(name, identity(part)): part for name, part in given}
        return self._mapped(
            lambda name, x: known.get((name, x), x) if isinstance(x, parts.Missing) else x
        )

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        envs = [counted(len(self.envs), "environment")] * (len(self.envs) > 1)
        configurations = counted(self.configurations, "configuration")
        return " x ".join([configurations, *envs, counted(len(self.seeds), "seed")])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*map(len, self.space.values()), len(self.envs), len(self.seeds))

    @property
    def configurations(self) -> int:
        """How many there are. They are numbered with the last axis changing fastest."""
        return math.prod(self.shape[:-2])

    @functools.cached_property
    def places(self) -> tuple[np.ndarray, ...]:
        """For each member, the index of its configuration, of its environment and of its seed."""
        cells, born = np.arange(len(self)), np.zeros(len(self), int)
        for shape in self.earlier_shapes:
            outside = np.zeros(len(self), bool)
            for place, size in enumerate(shape):
                outside |= self._along(place, cells) >= size
            born += outside
        order = np.argsort(born, kind="stable")
        return np.unravel_index(order, (self.configurations, *self.shape[-2:]))

    def place(self, member: int) -> tuple[int, str, int]:
        """A member's configuration's index, its environment's name and its seed."""
        index, env, seed = (int(each[member]) for each in self.places)
        return index, self.envs[env], self.seeds[seed]

    def as_grid(self, by_member: np.ndarray) -> np.ndarray:
        """A number for each member, as `[configurations, environments, seeds]`."""
        grid = np.empty((self.configurations, *self.shape[-2:]))
        grid[self.places] = by_member
        return grid

    def value_indices(self, name: str, configurations: Any) -> Any:
        """Where in `space[name]` these configurations take their values."""
        cells = configurations * len(self.envs) * len(self.seeds)
        return self._along(list(self.space).index(name), cells)

    @property
    def swept(self) -> list[str]:
        """The names of the settings that vary."""
        return list(self.point(0))

    @property
    def last_leg(self) -> int:
        return len(self.earlier_steps) + len(self.rungs)

    def column(self, name: str, configurations: np.ndarray) -> tuple[Sequence[Any], np.ndarray]:
        """Values of a swept setting, and which of them each of these configurations has."""
        if name in self.space:
            return self.space[name], self.value_indices(name, configurations)
        return [point[name] for point in self._points], configurations

    def point(self, index: int, generation: int | None = None) -> dict[str, Any]:
        """A configuration's swept settings after so many evaluations, by default at its end."""
        point = self._on_axes(index)
        trial = dict(point.pop(TRIAL, {}))
        schedule = trial.pop(SCHEDULE, [{}])
        changes = schedule[-1 if generation is None else min(generation, len(schedule) - 1)]
        copies = [
            x
            for x in self._copies_to.get(index, ())
            if generation is None or x.generation <= generation
        ]
        return trial | point | (copies[-1].values if copies else changes)

    def in_ranges(self, index: int, generation: int) -> dict[str, Any]:
        assert self.search
        point = self.point(index, generation)
        return {name: point[name] for name in self.search.ranges}

    def is_scheduled(self, index: int) -> bool:
        return SCHEDULE in self._on_axes(index).get(TRIAL, ())

    def lineage(self, index: int) -> list[int]:
        """For each stretch between evaluations, who trained the state that this one ends with."""
        owners = [index]
        for generation in range(len(Schedule.of(self.configuration(index)).stops) - 1, 0, -1):
            sources = [
                x.source for x in self._copies_to.get(owners[-1], ()) if x.generation == generation
            ]
            owners.append(sources[0] if sources else owners[-1])
        return owners[::-1]

    def as_trial(self, index: int) -> dict[str, Any]:
        """All that sets a configuration apart, for another plan to train it by."""
        if not self.copies:
            return self.point(index)
        schedule = (self.in_ranges(owner, i) for i, owner in enumerate(self.lineage(index)))
        return self.point(index) | {SCHEDULE: tuple(schedule)}

    def label(self, index: int) -> str:
        return " ".join(f"{name}={shown(value)}" for name, value in self.point(index).items())

    def configuration(self, index: int, changes: Mapping[str, Any] | None = None) -> Config:
        point = self.point(index) | dict(changes or {})
        preset = self.presets[point.pop("preset")] if self.presets else {}
        return Config(**merged(self.config | preset, point))

    @property
    def schedules(self) -> list[Schedule]:
        """Of each configuration."""
        return [Schedule.of(self.configuration(index)) for index in range(self.configurations)]

    def legs(self, config: Config) -> list[Schedule]:
        """The schedule as it stood for each value that `steps` has had, or up to each rung."""
        first, *rest = [*(config.replace(steps=steps) for steps in self.earlier_steps), config]
        schedules = [whole := Schedule.of(first)]
        for longer in rest:
            schedules.append(schedules[-1].lengthened(longer))
        return [
            *(dataclasses.replace(whole, stops=whole.stops[:end]) for end, _ in self.rungs),
            *schedules,
        ]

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

    def _mapped(self, function: Callable[[str, Any], Any]) -> Self:
        def mapped(name: str, value: Any) -> Any:
            return (
                {k: function(k, x) for k, x in value.items()}
                if name == TRIAL
                else function(name, value)
            )

        space: dict[str, Sequence[Any]] = {
            name: tuple(mapped(name, x) for x in values) for name, values in self.space.items()
        }
        return dataclasses.replace(self, config=mapped(TRIAL, self.config), space=space)

    def _along(self, axis: int, cells: Any) -> Any:
        return cells // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
