"""Reading numbers in flags and files as people type them."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, get_args

from tyro.constructors import (
    ConstructorRegistry,
    PrimitiveConstructorSpec,
    PrimitiveTypeInfo,
    UnsupportedTypeAnnotationError,
)

from ddpg_jax.config.config import Config, LearningRate, Noise
from ddpg_jax.config.parts import NoiseProcess, Part
from ddpg_jax.errors import InputError
from ddpg_jax.runs.search_spec import Search

registry = ConstructorRegistry()

_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["null", "none", "~"]),
    **{f"{sign}.inf": float(f"{sign}inf") for sign in ("", "+", "-")},
}
_COUNTS = {x.name for x in dataclasses.fields(Config) if {"count", "widths"} & {*x.metadata}}
_COUNTS |= {*Search.__dataclass_fields__, "seeds", "episodes"}


def check_point(name: str, text: str) -> None:
    """Refuses `100.000` for a count, where much of the world means 100000."""
    if (name in _COUNTS or "steps" in name) and re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
        raise InputError(
            f"{name} has the number {text}, which is ambiguous. "
            f"Write {text.replace('.', '')}, or the whole number without a point."
        )


def check_points(words: Sequence[str]) -> None:
    """Applies `check_point` to a command's flags, and to each `NAME=VALUE` after one."""
    flag = ""
    for word in words:
        name, _, text = word.rpartition("=")
        if word.startswith("--"):
            flag = name = word.partition("=")[0].removeprefix("--").replace("-", "_")
        check_point(name or flag, text)


def number(text: str) -> int | float:
    """Takes `3e-4`, `1e6` and `1_000_000`, and gives an int for a whole number."""
    try:
        return int(text)
    except ValueError:
        value = float(text)
        return int(value) if value.is_integer() and abs(value) < 2**63 else value


def scalar(text: str) -> int | float | str | None:
    """Returns the number, boolean or None that the text spells, or else the text."""
    try:
        return number(text)
    except ValueError:
        return _WORDS.get(text.lower(), text)


def assignments(words: list[str]) -> dict[str, Any]:
    """Takes `g=9.8 dense_reward=true`, and lists such as `g=[8,12]` or `g=8:12`."""
    values: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"expected NAME=VALUE, got {word!r}")
        if name in values:
            raise ValueError(f"{name} is given twice")
        is_list = text.startswith("[") and text.endswith("]")
        items = text[1:-1].split(",") if is_list else text.split(":")
        values[name] = tuple(map(scalar, items)) if is_list or items[1:] else scalar(text)
    return values


def _one_word(metavar: str, parse: Callable[[str], object], kind: type) -> PrimitiveConstructorSpec:
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: parse(words[0]),
        is_instance=lambda value: isinstance(value, kind),
        str_from_instance=lambda value: [str(value)],
    )


@registry.primitive_rule
def _rule(
    info: PrimitiveTypeInfo,
) -> PrimitiveConstructorSpec[Any] | UnsupportedTypeAnnotationError | None:
    """Tells tyro how to parse custom parts (not at all), noise, rates, integers and dicts."""
    if Part in get_args(info.type):
        return UnsupportedTypeAnnotationError(())
    if NoiseProcess in get_args(info.type):
        return _one_word(f"{{{','.join(get_args(Noise))}}}", str, str)
    if info.type == LearningRate.__value__:
        return _one_word("FLOAT", float, float)
    if info.type is int:
        # A fraction gets through, for `Config` to refuse in its own words.
        return _one_word("INT", number, int)
    if info.type_origin is dict:
        return PrimitiveConstructorSpec(
            nargs="*",
            metavar="[NAME=VALUE ...]",
            instance_from_str=assignments,
            is_instance=lambda value: isinstance(value, dict),
            str_from_instance=lambda values: [f"{name}={value}" for name, value in values.items()],
        )
    return None
