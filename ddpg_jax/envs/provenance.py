"""How a host environment was made: what identifies one whose steps never repeat."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from ddpg_jax.configuration.parts import name_of

# Their base classes and wrappers change with their versions, and are known by name.
_FRAMEWORKS = {"abc", "builtins", "dm_env", "gymnasium", "tf_agents", "typing"}


def of(env: Any) -> dict[str, str]:
    """Each thing that is known, as text that is the same in every process."""
    layers = [env]
    while inner := vars(layers[-1]).get("env"):
        layers.append(inner)
    classes = [each for layer in layers for each in type(layer).__mro__ if _is_own(each)]
    attributes = [item for each in classes for item in vars(each).items()]
    sources, constants = dict[Any, str](), {k: x for k, x in attributes if k[:2] != "__"}
    for _, attribute in attributes:
        _follow(getattr(attribute, "fget", attribute), sources, constants)
    source = hashlib.sha256("\n".join(sorted(sources.values())).encode()).hexdigest()
    return (
        {"source": source[:12], "wrappers": ", ".join(type(x).__name__ for x in layers[:-1])}
        | {name: repr(x) for name, x in constants.items() if isinstance(x, int | float | str)}
        | {f"argument {k}": name_of(x) for k, x in _arguments(layers) if k != "render_mode"}
    )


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
