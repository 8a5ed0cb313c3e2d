"""Telling within one process, without tracing, whether a user's object would trace as before.

`jit` would go on running the old program after a global or a class attribute had changed.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import pickle
import sys
import types
from typing import Any, Self

import flax.linen as nn
import jax

_CODE = (type, types.ModuleType, types.FunctionType, jax.stages.Wrapped, jax.core.Tracer)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    digest: bytes = dataclasses.field(repr=False)
    # Held so that no other object can take over an id that went into the digest.
    by_identity: list[Any] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, value: Any) -> Self:
        hashed = hashlib.sha256()
        pickler = _Pickler(types.SimpleNamespace(write=hashed.update))
        with jax.ensure_compile_time_eval():
            pickler.dump(value)
        return cls(hashed.digest(), pickler.by_identity)


class _Pickler(pickle.Pickler):
    """Writes data by value, and the rest by identity, with all that the user's code can read."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.by_identity: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if isinstance(value, nn.Module):  # Without the serial number that flax gives each.
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return int, (), [type(value), fields]
        if not isinstance(value, _CODE):
            with contextlib.suppress(Exception):  # Each library refuses in its own way.
                if isinstance(reduced := value.__reduce_ex__(4), tuple):
                    return reduced
        self.by_identity.append(value)
        return int, (id(value),), _read_by(value)  # As state, since that may hold cycles.


def _read_by(code: Any) -> Any:
    match code:
        case type() if _is_users(code.__module__):
            own = [x for name, x in vars(code).items() if callable(x) or not name.startswith("__")]
            return code.__bases__, own
        case type() | types.ModuleType() | jax.core.Tracer():
            return None
        case types.FunctionType() if _is_users(code.__globals__.get("__name__", "")):
            names, attributes = _names(code.__code__)
            found = [code.__globals__.get(name) for name in names]
            modules = [x for x in found if type(x) is types.ModuleType and _is_users(x.__name__)]
            inside = [vars(module).get(name) for module in modules for name in attributes]
            return found, inside, code.__closure__, code.__defaults__, code.__kwdefaults__
        case types.CellType() if code != types.CellType():
            return [code.cell_contents]
        case property():
            return code.fget
    return getattr(code, "__wrapped__", None) if callable(code) else getattr(code, "__func__", None)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it and the functions inside it load, and every name that they use."""
    loaded = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    used = list(code.co_names)
    for inner in (_names(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        loaded, used = loaded + inner[0], used + inner[1]
    return loaded, used


def _is_users(module: str) -> bool:
    is_installed = "-packages" in str(getattr(sys.modules.get(module), "__file__", ""))
    package = module.partition(".")[0]
    return not is_installed and package not in sys.stdlib_module_names and package != "ddpg_jax"
