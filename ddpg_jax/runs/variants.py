"""Named variants and settings by environment: how they combine with a sweep's `config`.

From weakest to strongest: the preset, `config`, `per_env`, the variant's settings, its `per_env`,
and the axes. Where that order would be a guess at what was meant, the sweep is refused.
"""

import contextlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ddpg_jax.config.config import Config, or_default
from ddpg_jax.config.parts import is_part
from ddpg_jax.config.presets import preset_settings
from ddpg_jax.config.settings import as_plain, identity, nearest_preset, shown
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.runs.axes import Setting, axis_of, dotted, merged, setting

# The axis whose values are the variants' names.
VARIANT = "variant"
PER_ENV = "per_env"
# The one variant of a sweep that has none.
UNNAMED = ""

# Values by name, with the entries of dict fields under dotted names.
type Settings = dict[str, Setting]
# A value for each variant and environment, by their names.
type ByCell[T] = dict[str, dict[str, T]]


class Changes(NamedTuple):
    """A preset, or None if it names none, and the settings that change it."""

    preset: str | None
    settings: Settings

    @classmethod
    def of(cls, config: object) -> "Changes":
        """Checks a dict of changes. A `Config` gives those from its nearest preset."""
        if not isinstance(config, Mapping):
            preset, changes = nearest_preset(or_default(config))
            return cls(preset, dotted(as_plain(changes)))
        changes = merged({}, {name: setting(name, x) for name, x in config.items()})
        return cls(changes.pop("preset", None), dotted(changes))


def names(variants: object) -> tuple[str, ...]:
    """Checks the value of the axis `variant`, and returns the variants' names."""
    if not isinstance(variants, Mapping) or not variants:
        raise InputError(
            f"variant must give each variant a name, as in "
            f"{{'ours': config, 'sac': {{'preset': 'sac'}}}}; got {variants!r:.200}."
        )
    for name in variants:
        if not isinstance(name, str) or not name.isprintable() or not name.strip():
            raise InputError(f"A variant's name must be printable text, got {name!r}.")
    return tuple(variants)


def overrides(
    config: object,
    variants: Mapping[str, object] | None,
    per_env: object,
    envs: Sequence[str],
    swept: Collection[str],
) -> ByCell[Settings]:
    """Returns what each variant changes in `config` in each environment.

    Args:
        config: `sweep`'s argument.
        variants: The value of the axis `variant`, if the sweep has it.
        per_env: `sweep`'s argument.
        envs: The environments' names.
        swept: The names of the axes and ranges.
    """
    shared = _per_env(per_env, envs, swept)
    if variants is None:
        return {UNNAMED: shared} if any(shared.values()) else {}
    base = Changes.of(config)
    base = base._replace(preset=base.preset or "default")
    result, presets = {}, set[str | None](["default"])
    for name, given in variants.items():
        with _prefixed(f"In variant {name!r}"):
            own, own_per_env = _variant(given, base, envs, swept)
            _check_one_source(own.settings, shared, own_per_env)
        presets.add(preset := own.preset or base.preset)
        start = _change_of_preset(base, preset)
        result[name] = {env: start | shared[env] | own.settings | own_per_env[env] for env in envs}
    if base.preset not in presets:
        raise InputError(
            f"config has the preset {base.preset}, but every variant has another. A `Config` "
            f"always has a preset of its own: to build on config's, give a dict of changes."
        )
    return result


def check_distinct(settings: Mapping[str, Sequence[Settings]]) -> None:
    """Refuses two variants that are one run, given each one's settings in each environment."""
    by_settings: dict[Hashable, str] = {}
    for name, by_env in settings.items():
        if (first := by_settings.setdefault(identity(by_env), name)) != name:
            raise InputError(
                f"The variants {first!r} and {name!r} have the same settings. To set a field of "
                f"config back to its default, give the variant as a dict."
            )


def check_part_names(parts: Iterable[tuple[str, object]]) -> None:
    """Refuses custom parts that a run folder, which stores only their names, would mix up."""
    by_name: dict[Hashable, object] = {}
    for field, part in parts:
        if by_name.setdefault((field, identity(part)), part) != part:
            raise InputError(
                f"Two different values of {field} are both called {shown(part)}. "
                f"Give each a name of its own, or use one object for both."
            )


def _variant(
    given: object, base: Changes, envs: Sequence[str], swept: Collection[str]
) -> tuple[Changes, dict[str, Settings]]:
    """Checks a variant, and returns its own changes and those for each environment."""
    if isinstance(given, Config):
        given = {"config": given}
    if not isinstance(given := {} if given is None else given, Mapping):
        raise InputError(
            f"A variant is a `Config` or a dict such as {{'preset': 'sac'}}, got {given!r:.200}."
        )
    own = Changes.of({k: x for k, x in given.items() if k not in ("config", PER_ENV)})
    if (config := given.get("config")) is not None:
        inner = _beyond(config, base, swept) if isinstance(config, Config) else Changes.of(config)
        if own.preset and inner.preset:
            raise InputError("It has a preset, and so has its config. Keep one.")
        for name in own.settings.keys() & inner.settings.keys():
            raise InputError(f"{name} is set both in its config and beside it. Keep one.")
        own = Changes(own.preset or inner.preset, inner.settings | own.settings)
    _check_not_swept([*own.settings, *(["preset"] if own.preset else [])], swept)
    return own, _per_env(given.get(PER_ENV), envs, swept)


def _beyond(config: Config, base: Changes, swept: Collection[str]) -> Changes:
    """Returns what a `Config` sets that `base` does not set too.

    A `Config` cannot tell a default that was chosen from one that was left. One that repeats some
    of the base's changes may come from `base.replace`, so its defaults may well be chosen.
    """
    own, values = Changes.of(config), dotted(config.settings())
    differing = [k for k, x in base.settings.items() if identity(x) != identity(values.get(k))]
    repeated = (own.settings.keys() & base.settings.keys()) - set(differing)
    for name in differing:
        is_removed = is_part(base.settings[name]) and name not in own.settings
        if is_removed and own.preset == base.preset:
            raise InputError(
                f"It lacks config's {name}, which it may be meant to inherit or to remove. Give "
                f"the variant as a dict of changes, with {{{name!r}: None}} to remove it."
            )
    if repeated and own.preset == base.preset:
        for name in differing:
            if not (name in own.settings or name.startswith("extra.") or axis_of(name, swept)):
                raise InputError(
                    f"It repeats config's {min(repeated)}, but has the default {name} where config "
                    f"has {shown(base.settings[name])}, so either may be meant. Give the variant "
                    f"as a dict of changes to config."
                )
    preset = None if own.preset == base.preset else own.preset
    return Changes(preset, {k: x for k, x in own.settings.items() if k not in repeated})


def _per_env(given: object, envs: Sequence[str], swept: Collection[str]) -> dict[str, Settings]:
    """Checks a `per_env`, and returns its settings for every environment."""
    example = f"{{{envs[0]!r}: {{'steps': 50_000}}}}"
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(x, Mapping) for x in given.values()):
        raise InputError(f"per_env must be a dict such as {example}, got {given!r:.200}.")
    result: dict[str, Settings] = {env: {} for env in envs}
    for env, changes in given.items():
        if env not in envs:
            raise unknown_name("environment in per_env", env, envs)
        with _prefixed(f"In per_env for {env}"):
            preset, result[env] = Changes.of(changes)
            if preset:
                raise InputError("A preset cannot differ by environment, though its settings can.")
            _check_not_swept(result[env], swept)
    return result


def _change_of_preset(base: Changes, preset: object) -> Settings:
    """Returns the settings that put `preset` in the place of the base's, under its changes."""
    if preset == base.preset:
        return {}
    defaults = Config().settings()
    undone = {name: defaults[name] for name in preset_settings(base.preset)}
    settings = undone | preset_settings(preset)
    return as_plain({name: x for name, x in settings.items() if name not in base.settings})


def _check_not_swept(settings: Collection[str], swept: Collection[str]) -> None:
    for name in settings:
        if axis_of(name, swept):
            raise InputError(f"{name} is set here and swept in space too. Keep one.")


def _check_one_source(
    own: Settings, shared: Mapping[str, Settings], own_per_env: Mapping[str, Settings]
) -> None:
    """Refuses a setting for which a variant and an environment disagree."""
    for env, settings in shared.items():
        for name in (own.keys() & settings.keys()) - own_per_env[env].keys():
            if identity(own[name]) != identity(settings[name]):
                raise InputError(
                    f"{name} is {shown(own[name])}, but per_env has {shown(settings[name])} for "
                    f"{env}. Remove one, or choose in the variant's own per_env."
                )


@contextlib.contextmanager
def _prefixed(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
