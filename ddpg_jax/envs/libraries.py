"""The libraries whose environments have names. Each is imported only when it is asked for."""

import importlib
import importlib.util
from types import ModuleType
from typing import NamedTuple

from ddpg_jax.errors import missing_extra


class Library(NamedTuple):
    """Its adapter module has `names()` and `named(name)`, and with a `mark` also `adapt(env)`.

    Attributes:
        mark: If its environments are pure JAX, an attribute by which to know one.
    """

    name: str
    package: str
    extra: str
    mark: str | None = None

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def adapter(self) -> ModuleType:
        if not self.is_installed:
            raise missing_extra(f"A {self.name} environment", self.extra)
        return importlib.import_module(f"ddpg_jax.envs.{self.name}")


GYMNAX = Library("gymnax", "gymnax", "", mark="step_env")
LIBRARIES = {
    library.name: library
    for library in [
        Library("playground", "mujoco_playground", "playground", mark="mjx_model"),
        Library("brax", "brax", "brax", mark="pipeline_step"),
        Library("gymnasium", "gymnasium", "gymnasium"),
        Library("dm_control", "dm_control", "dm-control"),
    ]
}
