"""Reading a sweep file into `sweep`'s arguments.

YAML's own guesses at types are not used: they make `3e-4` text, `010` eight and `no` false.
"""

import contextlib
import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ddpg_jax.cli import flags
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.runs import axes, variants
from ddpg_jax.runs.objective import Objective
from ddpg_jax.runs.search_spec import KINDS, Range, Search
from ddpg_jax.runs.variants import PER_ENV, VARIANT

MOST_BYTES = 2**20
MOST_DEPTH = 16
MOST_VALUES = 200_000

_KEYS = ("env", "preset", "config", "space", "seeds", "search", PER_ENV, "rank_by", "eval_env")
_MERGE = "<<"
type _Entries = dict[str, tuple[yaml.Node, yaml.Node]]


class _LineError(InputError):
    """An error at one line of the file. `where` is a YAML node or event."""

    def __init__(self, where: Any, message: object) -> None:
        super().__init__(f"line {where.start_mark.line + 1}: {message}")


def read(path: Path) -> dict[str, Any]:
    """Returns `sweep`'s arguments, which have the names of the file's keys."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise InputError(f"A sweep file has at most {MOST_BYTES:,} bytes.")
        _check_size(content)
        return _arguments(yaml.compose(content, yaml.CBaseLoader))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}, {_syntax(error, content)}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.position}).") from None
    except InputError as error:
        raise InputError(
            f"{path}{', ' if isinstance(error, _LineError) else ': '}{error}"
        ) from None


def _syntax(error: yaml.MarkedYAMLError, content: bytes) -> str:
    mark, context = error.problem_mark, error.context_mark
    assert mark is not None
    message = f"line {mark.line + 1}: This is not valid YAML: {error.problem}"
    if context and context.line != mark.line:
        message += f" ({error.context}, from line {context.line + 1})"
    # Quoted, so that a tab or a no-break space shows.
    lines = content.decode(errors="replace").split("\n")
    quoted = repr("\n".join(lines[max(mark.line - 1, 0) : mark.line + 1])[-160:])
    hint = " Indent with spaces, not tabs." if "\\t" in quoted else ""
    return f"{message}, near {quoted}.{hint}"


def _check_size(content: bytes) -> None:
    """Refuses a huge or deep file. An alias counts in full, without being expanded."""
    values, open_nodes, anchors = 0, [], dict[Any, tuple[int, int]]()
    deepest = [0]  # In each open node, the greatest depth reached so far.
    for event in yaml.parse(content, yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            deepest.append(len(open_nodes))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = open_nodes.pop(), deepest.pop()
            anchors[anchor] = values - before, depth - len(open_nodes)
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in open_nodes):
                raise _LineError(event, f"*{event.anchor} is inside the value that it stands for.")
            size, height = anchors.get(event.anchor, (1, 0))
            values, deepest[-1] = values + size, max(deepest[-1], len(open_nodes) + height)
        else:
            values += 1
        if deepest[-1] > MOST_DEPTH:
            raise _LineError(event, f"A sweep file nests at most {MOST_DEPTH} deep.")
        if values > MOST_VALUES:
            raise _LineError(event, f"A sweep file has at most {MOST_VALUES:,} values.")


def _arguments(root: yaml.Node | None) -> dict[str, Any]:
    top = _entries(root, "A sweep file")
    for name, (key, _) in top.items():
        if name in Config.__dataclass_fields__:
            raise _LineError(key, f"{name} belongs under `config` or `space`, indented.")
        if name in Search.__dataclass_fields__ and name != "seed":
            raise _LineError(key, f"{name} belongs under `search`, indented.")
        if name in (VARIANT, "variants"):
            raise _LineError(key, "Variants belong under `space`, indented, as `variant:`.")
        if name not in _KEYS:
            raise _LineError(key, unknown_name("key", name, _KEYS))
    sections = {name: _settings(top[name][1] if name in top else None, name) for name in _KEYS[2:4]}
    if "preset" in top:
        # A list of presets is an axis, as a list of environments is.
        listed = isinstance(top["preset"][1], yaml.SequenceNode)
        is_swept = listed or "preset" in sections["space"]
        _add(sections["space" if is_swept else "config"], "preset", top["preset"])
    if "env" not in top | sections["space"]:
        raise InputError("It needs a line such as `env: Pendulum-v1`.")
    if "env" in sections["space"]:
        _add(top, "env", sections["space"].pop("env"))

    arguments: dict[str, Any] = {"config": _changes(sections["config"]), "space": {}, "seeds": 1}
    if PER_ENV in top:
        arguments[PER_ENV] = _per_env(top[PER_ENV][1])
    ranges = {}
    for name, (key, node) in sections["space"].items():
        if name == VARIANT:
            arguments["space"][name] = _variants(key, node)
            continue
        with _at(key):
            if isinstance(values := _value(node, name), dict):
                ranges[name] = Range.of(name, values)
            arguments["space"][name] = values if name in ranges else axes.axis(name, values)
    if "search" in top and not _is_null(top["search"][1]):
        with _at(top["search"][0]):
            Search.of(search := _value(top["search"][1], "search"), ranges)
            arguments["search"] = search
    if "rank_by" in top:
        arguments["rank_by"] = _rank_by(*top["rank_by"])
    if "eval_env" in top:
        arguments["eval_env"] = _eval_env(top["eval_env"][1])
    if "seeds" in top:
        with _at(top["seeds"][0]):
            arguments["seeds"] = axes.seed_list(_value(top["seeds"][1], "seeds"))
    return arguments | {"env": _env_names(*top["env"])}


def set_steps(arguments: dict[str, Any], steps: int) -> None:
    """Puts `steps` in the place of every value that a file's arguments have for it."""
    for holder in (arguments, *arguments["space"].get(VARIANT, {}).values()):
        for settings in (holder["config"], *holder.get(PER_ENV, {}).values()):
            settings.pop("steps", None)
    arguments["space"].pop("steps", None)
    arguments["config"]["steps"] = steps


def _changes(settings: _Entries) -> dict[str, axes.Setting]:
    changes = {}
    for name, (key, node) in settings.items():
        with _at(key):
            changes[name] = axes.setting(name, _value(node, name))
    return changes


def _per_env(node: yaml.Node) -> dict[str, dict[str, axes.Setting]]:
    by_env = _entries(node, PER_ENV)
    return {env: _changes(_settings(x, f"{PER_ENV}.{env}")) for env, (_, x) in by_env.items()}


def _variants(key: yaml.Node, node: yaml.Node) -> dict[str, dict[str, Any]]:
    """Reads each variant, whose settings may be directly under its name or under `config`."""
    result = {}
    for name, (_, body) in _entries(node, VARIANT).items():
        entries = _entries(body, section := f"Variant {name!r}")
        per_env = _per_env(entries.pop(PER_ENV)[1]) if PER_ENV in entries else {}
        settings = _settings(entries.pop("config")[1], section) if "config" in entries else {}
        for field, entry in _flattened(entries, section).items():
            _add(settings, field, entry)
        result[name] = {"config": _changes(settings), PER_ENV: per_env}
    with _at(key):
        variants.names(result)
    return result


def _env_names(key: yaml.Node, node: yaml.Node) -> list[str]:
    nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not nodes or not all(isinstance(item, yaml.ScalarNode) and item.value for item in nodes):
        raise _LineError(key, "env must be a name such as Pendulum-v1, or a list of names.")
    return [item.value.strip() for item in nodes]


def _rank_by(key: yaml.Node, node: yaml.Node) -> object:
    """A curve's name is always text, even `no` or `1`."""

    def entry(name: str, value: yaml.Node) -> object:
        is_name = name == "curve" and isinstance(value, yaml.ScalarNode)
        return value.value if is_name else _value(value, name)

    if isinstance(node, yaml.MappingNode):
        rank_by: object = {
            name: entry(name, x) for name, (_, x) in _entries(node, "rank_by").items()
        }
    else:
        rank_by = None if _is_null(node) else entry("curve", node)
    with _at(key):
        Objective.of(rank_by)
    return rank_by


def _eval_env(node: yaml.Node) -> object:
    def name(node: yaml.Node) -> str | None:
        if not isinstance(node, yaml.ScalarNode):
            raise _LineError(
                node, "eval_env must be a name, or hold lines of the form `ENV: name`."
            )
        return None if _is_null(node) else node.value.strip()

    if isinstance(node, yaml.MappingNode):
        return {env: name(x) for env, (_, x) in _entries(node, "eval_env").items()}
    return name(node)


def _settings(node: yaml.Node | None, section: str) -> _Entries:
    return _flattened(_entries(node, section), section)


def _flattened(entries: _Entries, section: str) -> _Entries:
    """A section's entries, with those of the fields that are dicts given dotted names."""
    settings: _Entries = {}

    def collect(entries: _Entries, prefix: str) -> None:
        for name, (key, value) in entries.items():
            is_nested = axes.is_entry(prefix + name) and isinstance(value, yaml.MappingNode)
            is_nested = is_nested and not (section == "space" and _is_range(_entries(value, name)))
            if prefix + name in axes.DICTS or is_nested:
                collect(_entries(value, prefix + name), f"{prefix}{name}.")
            elif name in _KEYS[2:] or (name == "env" and section != "space"):
                raise _LineError(key, f"{name} belongs at the top level, not indented.")
            else:
                _add(settings, prefix + name, (key, value))

    collect(entries, "")
    return settings


def _is_range(entries: _Entries) -> bool:
    """Returns whether a mapping is a range, or an attempt at one, and not nested parameters."""
    is_near = any(difflib.get_close_matches(name, KINDS, cutoff=0.8) for name in entries)
    return is_near or any(isinstance(x, yaml.ScalarNode) for _, x in entries.values())


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and flags.scalar(node.value) in ("", None)


def _entries(node: yaml.Node | None, name: str) -> _Entries:
    if node is None or _is_null(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise _LineError(node, f"{name} must hold lines of the form `name: value`.")
    entries: _Entries = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _LineError(key, "A key must be a name.")
        _add(entries, key.value, (key, value))
    return _entries(entries.pop(_MERGE)[1], _MERGE) | entries if _MERGE in entries else entries


def _add(entries: _Entries, name: str, entry: tuple[yaml.Node, yaml.Node]) -> None:
    if name in entries:
        first, second = sorted((entries[name][0], entry[0]), key=lambda key: key.start_mark.line)
        raise _LineError(
            second, f"{name} is given twice, first on line {first.start_mark.line + 1}."
        )
    entries[name] = entry


def _value(node: yaml.Node, name: str, is_pair: bool = False) -> axes.Setting:
    """Converts a node. `is_pair` says that a list here can only be the two ends of a range."""
    if isinstance(node, yaml.SequenceNode):
        values = [_value(item, name) for item in node.value]
        if not (len(values) == 2 and (is_pair or name.startswith("env_ranges."))):
            _check_commas(node, name)
        return values
    if isinstance(node, yaml.MappingNode):
        return {
            key: _value(value, key if name == "search" else name, key in KINDS and key != "choice")
            for key, (_, value) in _entries(node, name).items()
        }
    text = node.value.strip()
    if not text:
        raise _LineError(node, f"{name} has no value. Give it one, or remove the line.")
    if text.startswith("("):
        raise _LineError(node, f"{name} needs square brackets for a list, as in [64, 64].")
    # In a list, YAML splits 10,000 and 0,005 at the comma, which leaves a leading zero.
    if re.fullmatch(r"[-+]?(0\d+|\d+(,\d+)+)", text):
        raise _LineError(
            node,
            f"{name} has the number {text}, which is ambiguous. Write 10000 or 10_000, "
            f"decimals with a point, and lists in square brackets.",
        )
    with _at(node):
        flags.check_point(name, text)
    return flags.scalar(text)


def _check_commas(node: yaml.SequenceNode, name: str) -> None:
    """Refuses `[2,500]` and `[0,1, 0,5]`, where a comma may be in a number, but not `[64,128]`."""
    if not all(isinstance(item, yaml.ScalarNode) and not item.style for item in node.value):
        return
    words, end = list[str](), -2
    for item in node.value:  # Those with only a comma between them make one word.
        is_joined = node.flow_style and item.start_mark.index == end + 1
        words.append(f"{words.pop()},{item.value}" if is_joined else item.value)
        end = item.end_mark.index
    if len(words) > 1:
        pattern = r"[-+]?(\d+,\d+|\d{1,3}(,\d{3})+)"
    elif "steps" in name or name == "buffer_size":
        pattern = r"[1-9]\d{0,2}(,\d{3})+"
    else:  # Only those reach tens of thousands.
        pattern = r"[-+]?[1-9],\d{3}"
    for word in words:
        if re.fullmatch(pattern, word):
            raise _LineError(
                node,
                f"{name} has {word}, which is ambiguous. Write one number without a comma, as in "
                f"2500 or 0.5, and put a space after a comma between two.",
            )


@contextlib.contextmanager
def _at(node: yaml.Node) -> Iterator[None]:
    """Adds the node's line number to an `InputError`."""
    try:
        yield
    except InputError as error:
        raise error if isinstance(error, _LineError) else _LineError(node, error) from None
