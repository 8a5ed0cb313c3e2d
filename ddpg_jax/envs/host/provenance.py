"""How a host environment was made: its arguments, its source and the constants that it reads.

Seeded steps cannot identify an environment that ignores its seed. Even in one that repeats, they do
not reach every reward, such as a bonus at a goal. So a run folder also stores the environment's
arguments and the numbers in its source.
"""

import ast
import dataclasses
import hashlib
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace

import numpy as np

from ddpg_jax.config.parts import name_of

# Their base classes and wrappers change with their versions, and are known by name.
_FRAMEWORKS = {"abc", "builtins", "dm_env", "gymnasium", "tf_agents", "typing"}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_NUMBERS = "set of numbers in the source"
# Each function's source without comments, and the values of the constants that those read.
type _Sources = dict[object, str]
type _Constants = dict[str, object]


def of(env: object) -> dict[str, str]:
    """Returns named facts about an environment, as text that is the same in every process."""
    layers, classes = _layers(env), user_classes(env)
    sources, constants = _sources_and_constants(classes)
    source = hashlib.sha256("\n".join(sorted(sources.values())).encode()).hexdigest()
    return (
        {"source": source[:12], "wrappers": ", ".join(type(x).__name__ for x in layers[:-1])}
        | {_NUMBERS: repr(sorted(_numbers(sources, classes, constants)))}
        | {name: repr(x) for name, x in constants.items() if isinstance(x, int | float | str)}
        | {f"argument {k}": name_of(x) for k, x in _arguments(layers) if k != "render_mode"}
    )


def user_classes(env: object) -> list[type]:
    """Returns the classes of an environment and of its wrappers, without those of frameworks."""
    return [cls for layer in _layers(env) for cls in type(layer).__mro__ if _is_user_class(cls)]


def settings(classes: list[type]) -> dict[str, str]:
    """Returns as text the plain values of class attributes, and of globals that the classes read.

    A script may have changed these since their module was imported.
    """
    values = _sources_and_constants(classes)[1]
    for name, x in list(values.items()):
        is_own_module = isinstance(x, ModuleType) and x.__name__ not in sys.stdlib_module_names
        if is_own_module and not _INSTALLED.search(getattr(x, "__file__", None) or ""):
            values |= {f"{name}.{k}": value for k, value in vars(x).items() if k[:2] != "__"}
    plain = int | float | str | list | tuple | dict | np.ndarray | SimpleNamespace
    texts = {
        name: repr(x)
        for name, x in values.items()
        # Gymnasium's vector environments write to the metadata of their environments' class.
        if (isinstance(x, plain) or dataclasses.is_dataclass(x)) and name != "metadata"
    }
    return {name: text for name, text in texts.items() if " at 0x" not in text}


def _layers(env: object) -> list[object]:
    layers = [env]
    while inner := getattr(layers[-1], "__dict__", {}).get("env"):
        layers.append(inner)
    return layers


def _sources_and_constants(classes: list[type]) -> tuple[_Sources, _Constants]:
    attributes = [item for cls in classes for item in vars(cls).items()]
    sources: _Sources = {}
    constants = {k: x for k, x in attributes if k[:2] != "__"}
    for attribute in (x for name, x in attributes if name not in ("render", "close")):
        _collect_source(getattr(attribute, "fget", attribute), sources, constants)
    return sources, constants


def changes(stored: dict[str, str], current: dict[str, str], repeats: bool) -> list[str]:
    """Returns a phrase for each fact that differs between two results of `of`.

    If the environment `repeats` its seeded steps, those already cover its code. Then only the
    facts count that would survive refactoring it or moving its files.
    """

    def matters(key: str) -> bool:
        is_path = os.sep in stored[key] + current[key]
        return not repeats or key == _NUMBERS or (key.startswith("argument ") and not is_path)

    changed = [k for k in stored if k in current and stored[k] != current[k] and matters(k)]
    return [f"its {key} was {stored[key]} and is now {current[key]}" for key in changed]


def _numbers(sources: _Sources, classes: list[type], constants: _Constants) -> set[float]:
    """Returns the numbers written in the user's functions, or assigned to constants they read."""
    trees: list[ast.AST] = []
    for module in {inspect.getmodule(definition) for definition in (*sources, *classes)}:
        if module and not _INSTALLED.search(getattr(module, "__file__", None) or ""):
            trees += [ast.parse(x) for f, x in sources.items() if inspect.getmodule(f) is module]
            trees += _assigned_expressions(module, constants)
    nodes = (node for tree in trees for node in ast.walk(tree))
    texts = (ast.unparse(node) for node in nodes if isinstance(node, ast.Constant | ast.UnaryOp))
    return {float(text) for text in texts if re.fullmatch(r"-?\d[\d.e+-]*", text)}


def _assigned_expressions(module: ModuleType, constants: _Constants) -> Iterator[ast.expr]:
    """Yields the expressions in a module that give these constants their values."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError):  # It is a notebook or a prompt.
        return
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    for node in [*tree.body, *(node for cls in classes for node in cls.body)]:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = {x.id for left in targets for x in ast.walk(left) if isinstance(x, ast.Name)}
            if names & constants.keys():
                yield node.value


def _arguments(layers: list[object]) -> Iterator[tuple[str, object]]:
    """Yields the arguments that Gymnasium recorded, and attributes named like a constructor's."""
    for layer in layers:
        attrs = vars(layer)
        for name in inspect.signature(type(layer).__init__).parameters.keys() - {"env"}:
            yield from ((name, attrs[key]) for key in (name, f"_{name}") if key in attrs)
    spec = getattr(layers[0], "spec", None)
    for record in (spec, *getattr(spec, "additional_wrappers", ())):
        yield from (getattr(record, "kwargs", None) or {}).items()


def _collect_source(function: object, sources: _Sources, constants: _Constants) -> None:
    """Adds a function's source, and recursively the globals that it uses from its own module."""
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
            _collect_source(value, sources, constants)
        elif not name.startswith("__"):
            constants[name] = value


def _is_user_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _FRAMEWORKS
