"""The libraries whose environments can be given by name. Each is imported only when needed."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

from ddpg_jax.errors import InputError, require_extra


class Library(NamedTuple):
    """A library of environments, and how to find its adapter module.

    An adapter has the functions `names()` and `named(name)`. That of a pure JAX library also has
    `adapt(env)`, and `load`, which is `named` with options.

    Attributes:
        name: The prefix of its environments' names, and the name of its adapter module.
        package: The package that it is imported as.
        extra: The extra of ddpg_jax that installs it.
        base: The full name of its environments' base class, if they are pure JAX.
    """

    name: str
    package: str
    extra: str
    base: str | None = None

    def adapter(self) -> ModuleType:
        """Imports the adapter module, or raises an error that says how to install the library."""
        require_extra(self.package, f"A {self.name} environment", self.extra)
        package = "ddpg_jax.envs" if self.base else "ddpg_jax.envs.host"
        return importlib.import_module(f"{package}.{self.name}")


GYMNAX = Library("gymnax", "gymnax", "", base="gymnax.environments.environment.Environment")
# By the prefix that their environments' names take. gymnax's need none.
LIBRARIES = {
    "playground": Library(
        "playground", "mujoco_playground", "playground", "mujoco_playground._src.mjx_env.MjxEnv"
    ),
    "brax": Library("brax", "brax", "brax", base="brax.envs.base.PipelineEnv"),
    "gymnasium": Library("gymnasium", "gymnasium", "gymnasium"),
    "dm_control": Library("dm_control", "dm_control", "dm-control"),
}


def descends_from(value: object, *bases: str) -> bool:
    """Like `isinstance`, but takes classes by their full names, so that nothing is imported."""
    return any(f"{cls.__module__}.{cls.__qualname__}" in bases for cls in type(value).__mro__)


@contextlib.contextmanager
def checking_options(name: str, options: Mapping[str, object]) -> Iterator[None]:
    """Blames the user's options, if there are any, for a library's refusal to make `name`."""
    try:
        yield
    except (KeyError, TypeError) as error:
        if not options:
            raise
        cause = " ".join(map(str, error.args))
        raise InputError(f"{name} could not be made with {dict(options)}: {cause}") from error
