"""How a host environment was made: its arguments, its source and the constants that it reads.

Seeded steps cannot identify an environment that never repeats them. Nor do they reach every reward
of one that does, such as a bonus at a goal, so its arguments and its source's numbers count too.
"""

import ast
import hashlib
import inspect
import os
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from ddpg_jax.config.parts import name_of

# Their base classes and wrappers change with their versions, and are known by name.
_FRAMEWORKS = {"abc", "builtins", "dm_env", "gymnasium", "tf_agents", "typing"}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_NUMBERS = "set of numbers in the source"


def of(env: Any) -> dict[str, str]:
    """Each thing that is known, as text that is the same in every process."""
    layers = [env]
    while inner := vars(layers[-1]).get("env"):
        layers.append(inner)
    classes = [each for layer in layers for each in type(layer).__mro__ if _is_own(each)]
    attributes = [item for each in classes for item in vars(each).items()]
    sources, constants = dict[Any, str](), {k: x for k, x in attributes if k[:2] != "__"}
    for attribute in (x for name, x in attributes if name not in ("render", "close")):
        _follow(getattr(attribute, "fget", attribute), sources, constants)
    source = hashlib.sha256("\n".join(sorted(sources.values())).encode()).hexdigest()
    return (
        {"source": source[:12], "wrappers": ", ".join(type(x).__name__ for x in layers[:-1])}
        | {_NUMBERS: repr(sorted(_numbers(sources, classes, constants)))}
        | {name: repr(x) for name, x in constants.items() if isinstance(x, int | float | str)}
        | {f"argument {k}": name_of(x) for k, x in _arguments(layers) if k != "render_mode"}
    )


def changes(stored: dict[str, str], now: dict[str, str], repeats: bool) -> list[str]:
    """What differs. Of an environment that `repeats`, only what tidying or moving it would keep."""

    def counts(key: str) -> bool:
        is_path = os.sep in stored[key] + now[key]
        return not repeats or key == _NUMBERS or (key.startswith("argument ") and not is_path)

    changed = [key for key in stored if key in now and stored[key] != now[key] and counts(key)]
    return [f"its {key} was {stored[key]} and is now {now[key]}" for key in changed]


def _numbers(sources: dict[Any, str], classes: list[type], constants: dict[str, Any]) -> set[float]:
    """Those written in the user's own functions, or assigned to the constants that they read."""
    trees: list[ast.AST] = []
    for module in {inspect.getmodule(each) for each in (*sources, *classes)}:
        if module and not _INSTALLED.search(getattr(module, "__file__", None) or ""):
            trees += [ast.parse(x) for f, x in sources.items() if inspect.getmodule(f) is module]
            trees += _assigned(module, constants)
    nodes = (node for tree in trees for node in ast.walk(tree))
    texts = (ast.unparse(node) for node in nodes if isinstance(node, ast.Constant | ast.UnaryOp))
    return {float(text) for text in texts if re.fullmatch(r"-?\d[\d.e+-]*", text)}


def _assigned(module: Any, constants: dict[str, Any]) -> Iterator[ast.expr]:
    """The expressions that give these constants their values."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError):  # It is a notebook or a prompt.
        return
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    for node in [*tree.body, *(node for each in classes for node in each.body)]:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = {x.id for each in targets for x in ast.walk(each) if isinstance(x, ast.Name)}
            if names & constants.keys():
                yield node.value


def _arguments(layers: list[Any]) -> Iterator[tuple[str, Any]]:
    """Those that Gymnasium recorded, and attributes that are named as the constructor's are."""
    for layer in layers:
        own = vars(layer)
        for name in inspect.signature(type(layer).__init__).parameters.keys() - {"env"}:
            yield from ((name, own[key]) for key in (name, f"_{name}") if key in own)
    spec = getattr(layers[0], "spec", None)
    for made in (spec, *getattr(spec, "additional_wrappers", ())):
        yield from (getattr(made, "kwargs", None) or {}).items()


def _follow(function: Any, sources: dict[Any, str], constants: dict[str, Any]) -> None:
    """Adds a function's source without comments, and what it names in its own module."""
    function = inspect.unwrap(function) if callable(function) else function
    if not inspect.isfunction(function) or function in sources:
        return
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # It was generated, or typed at a prompt.
        return
    sources[function] = ast.unparse(tree)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for name in names & function.__globals__.keys():
        value = function.__globals__[name]
        if getattr(value, "__module__", None) == function.__module__:
            _follow(value, sources, constants)
        elif not name.startswith("__"):
            constants[name] = value


def _is_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _FRAMEWORKS
