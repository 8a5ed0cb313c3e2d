"""Custom code in a `Config`: the checks on it, and the name under which it is stored."""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import numpy as np

from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.errors import InputError


class Part(Protocol):
    """The type of the fields that take code. They have no flag, and no place in a sweep file."""

    def __call__(self, *args: Any) -> Any: ...


class NoiseProcess(Protocol):
    """A custom process of exploration noise, whose values are multiplied by `noise_scale`."""

    def init(self, key: PRNGKey, shape: tuple[int, int]) -> PyTree:
        """Returns the first state, a pytree of arrays. `shape` is `(num_envs, action_size)`."""

    def step(self, key: PRNGKey, state: PyTree, config: Any) -> tuple[PyTree, jax.Array]:
        """Returns the next state, and noise of shape `[envs, action]`."""


class Kind(NamedTuple):
    """A kind of custom part: how an error message describes it, and the methods it must have."""

    description: str
    methods: tuple[str, ...]


MODULE = Kind("an instance of a flax module", ("init", "apply"))
OPTIMIZER = Kind("a function from a learning rate to an optimiser, like optax.sgd", ("__call__",))
FUNCTION = Kind("a function", ("__call__",))
NOISE = Kind("'gaussian', 'pink' or an object with `init` and `step` methods", ("init", "step"))


@dataclasses.dataclass(frozen=True)
class Missing:
    """Stands in a loaded configuration for code that the run folder knows only by name."""

    name: str

    def error(self, field: str) -> InputError:
        """Returns the error for using the missing part, which says how to supply it."""
        return InputError(
            f"This run's {field} is {self.name}, which is your own code and is not stored. "
            f"Pass it in Python: dj.load(folder, parts=[{self.name}])."
        )


def checked(field: str, value: object, kind: Kind) -> object:
    """Returns `value` if it is a hashable part of this kind, or raises `InputError`."""
    if isinstance(value, Missing):
        return value
    # Named tuples of different classes compare equal, and would share a program.
    if isinstance(value, tuple):
        raise InputError(f"{field} must be {kind.description}; got {value!r}. A tuple will not do.")
    is_class = isinstance(value, type) and kind.methods != FUNCTION.methods
    if is_class or not all(hasattr(value, method) for method in kind.methods):
        raise InputError(f"{field} must be {kind.description}; got {value!r}.")
    try:
        hash(value)
    except TypeError as error:
        raise InputError(
            f"{field} must be hashable, as it is part of the program ({error}). "
            f"Use tuples for lists, and frozen dataclasses."
        ) from None
    return value


def is_part(value: object) -> bool:
    """Whether a field's value is custom code, or stands in for some."""
    return isinstance(value, Missing) or callable(value) or hasattr(value, "step")


def name_of(part: object) -> str:
    """Returns a name for a custom part, such as `sgd(momentum=0.9)`.

    It is the same in every process: it has no module, which can be `__main__`, and no address.
    """
    if isinstance(part, Missing):
        return part.name
    if isinstance(part, functools.partial):
        return _call(name_of(part.func), part.args, part.keywords)
    if isinstance(part, tuple | list):
        items = ", ".join(map(name_of, part))
        return f"({items},)" if len(part) == 1 else f"({items})"
    if isinstance(part, np.ndarray | np.generic | jax.Array):
        return repr(part.tolist())
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        flax_fields = ("parent", "name") if isinstance(part, nn.Module) else ()
        fields = [f for f in dataclasses.fields(part) if f.name not in flax_fields]
        changed = [f.name for f in fields if name_of(getattr(part, f.name)) != name_of(f.default)]
        return _call(type(part).__name__, (), {name: getattr(part, name) for name in changed})
    if inspect.ismethod(part):
        return f"{name_of(part.__self__)}.{part.__name__}"
    if inspect.isfunction(part):  # A factory's products differ in the numbers that they close over.
        cells = inspect.getclosurevars(part).nonlocals
        plain = {name: value for name, value in cells.items() if _is_plain(value)}
        return _call(part.__name__, (), plain) if plain else part.__name__
    if _is_plain(part):
        return repr(part)
    if hasattr(part, "__name__"):
        return part.__name__
    attributes = getattr(part, "__dict__", {})
    return _call(type(part).__name__, (), {k: v for k, v in attributes.items() if _is_plain(v)})


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.generic | None)


def _call(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    words = [*map(name_of, args), *(f"{key}={name_of(value)}" for key, value in keywords.items())]
    return f"{name}({', '.join(words)})"
