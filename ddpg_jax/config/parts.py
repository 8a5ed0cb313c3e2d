"""Custom code in a `Config`: the checks on it, and the name under which it is stored."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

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


MODULE = Kind(
    "an instance of a linen module, or a class or function that makes an NNX module from `rngs`",
    ("init", "apply"),
)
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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RateSchedule:
    """An optax schedule in the place of a learning rate. As a pytree it has no leaves."""

    function: Callable[[Any], Any]

    @classmethod
    def of(cls, schedule: Any) -> Self:
        """Wraps a schedule, unless it is wrapped already."""
        return schedule if isinstance(schedule, cls) else cls(schedule)

    def __call__(self, count: Any) -> Any:
        return self.function(count)


def checked(field: str, value: object, kind: Kind) -> object:
    """Returns `value` if it is a hashable part of this kind, or raises `InputError`."""
    if isinstance(value, Missing):
        return value
    # Named tuples of different classes compare equal, and would share a program.
    if isinstance(value, tuple):
        raise InputError(f"{field} must be {kind.description}; got {value!r}. A tuple will not do.")
    if kind is MODULE and _is_nnx_instance(value):
        raise InputError(
            f"{field} is an NNX module that already has its weights, but each seed and each critic "
            f"needs its own. Pass a function that makes it, such as "
            f"`lambda rngs: {type(value).__name__}(..., rngs=rngs)`."
        )
    is_class = isinstance(value, type) and kind.methods != FUNCTION.methods
    has_methods = not is_class and all(hasattr(value, method) for method in kind.methods)
    if not has_methods and not (kind is MODULE and makes_nnx_module(value)):
        raise InputError(f"{field} must be {kind.description}; got {value!r}.")
    try:
        hash(value)
    except TypeError as error:
        raise InputError(
            f"{field} must be hashable, as it is part of the program ({error}). "
            f"Use tuples for lists, and frozen dataclasses."
        ) from None
    return value


def makes_nnx_module(part: Any) -> bool:
    """Whether a custom network is a class or a function that makes an NNX module."""
    return callable(part) and not hasattr(part, "apply") and "rngs" in parameters_of(part)


def parameters_of(function: Any) -> frozenset[str]:
    """Returns the names of the parameters of a function, or of a class's constructor."""
    function = function.__init__ if inspect.isclass(function) else function
    return frozenset(inspect.signature(function).parameters)


def _is_nnx_instance(value: object) -> bool:
    """Asks without importing NNX, which is slow."""
    kinds = () if inspect.isclass(value) else type(value).__mro__
    return any(kind.__module__.startswith("flax.nnx") for kind in kinds)


def is_part(value: object) -> bool:
    """Whether a field's value is custom code, or stands in for some."""
    return isinstance(value, Missing) or callable(value) or hasattr(value, "step")


def name_of(part: object) -> str:
    """Returns a name for a custom part, such as `sgd(momentum=0.9)`.

    It is the same in every process: it has no module, which can be `__main__`, and no address.
    """
    if isinstance(part, Missing):
        return part.name
    if isinstance(part, RateSchedule):
        return _schedule_name(part.function)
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


def _schedule_name(schedule: object) -> str:
    """optax names every schedule `schedule`, so this names the functions that made them."""
    if isinstance(schedule, dict):
        return _schedule_name(list(schedule.items()))
    if isinstance(schedule, list | tuple):
        return f"[{', '.join(map(_schedule_name, schedule))}]"
    if not inspect.isfunction(schedule) or not schedule.__module__.startswith("optax."):
        return name_of(schedule)
    cells = inspect.getclosurevars(schedule).nonlocals
    words = [f"{name}={_schedule_name(value)}" for name, value in cells.items()]
    return f"{schedule.__qualname__.partition('.')[0]}({', '.join(words)})"


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.generic | None)


def _call(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    words = [*map(name_of, args), *(f"{key}={name_of(value)}" for key, value in keywords.items())]
    return f"{name}({', '.join(words)})"
