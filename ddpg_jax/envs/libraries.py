"""The libraries whose environments have names. Each is imported only when it is asked for."""

import importlib
import importlib.util
from types import ModuleType
from typing import Any, NamedTuple

from ddpg_jax.errors import missing_extra


class Library(NamedTuple):
    """Its adapter module has `names()` and `named(name)`, and with a `base` also `adapt(env)`.

    Attributes:
        base: If its environments are pure JAX, the class that they descend from.
    """

    name: str
    package: str
    extra: str
    base: str | None = None

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def adapter(self) -> ModuleType:
        if not self.is_installed:
            raise missing_extra(f"A {self.name} environment", self.extra)
        package = "ddpg_jax.envs" if self.base else "ddpg_jax.envs.host"
        return importlib.import_module(f"{package}.{self.name}")


GYMNAX = Library("gymnax", "gymnax", "", base="gymnax.environments.environment.Environment")
LIBRARIES = {
    library.name: library
    for library in [
        Library(
            "playground",
            "mujoco_playground",
            "playground",
            base="mujoco_playground._src.mjx_env.MjxEnv",
        ),
        Library("brax", "brax", "brax", base="brax.envs.base.PipelineEnv"),
        Library("gymnasium", "gymnasium", "gymnasium"),
        Library("dm_control", "dm_control", "dm-control"),
    ]
}


def descends_from(value: Any, *bases: str) -> bool:
    """As `isinstance`, for classes by their full names, so that no library has to be imported."""
    return any(f"{each.__module__}.{each.__qualname__}" in bases for each in type(value).__mro__)
