"""Telling within one process, without tracing, whether a user's object would trace as before.

`jit` would go on running the old program after a global or a class attribute had changed.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import itertools
import pickle
import sys
import types
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax

# Part of every `jit`'s cache key, so that one inside the user's code is traced anew too.
tracing = jax.make_user_context(default_value=None)

_Jitted = type(jax.jit(abs))


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    digest: bytes = dataclasses.field(repr=False)
    has_users_code: bool
    # Held so that no other object can take over an id that went into the digest.
    by_identity: list[Any] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, value: Any) -> Self:
        hashed = hashlib.sha256()
        pickler = _Pickler(types.SimpleNamespace(write=hashed.update))
        with jax.ensure_compile_time_eval():
            pickler.dump(value)
            while settings := pickler.named_in_modules():
                pickler.dump(settings)
        return cls(hashed.digest(), bool(pickler.names), pickler.by_identity)

    def __reduce__(self) -> tuple[Any, ...]:
        """A result holds one, and must pickle."""
        return type(self), (self.digest, self.has_users_code, [])


class _Pickler(pickle.Pickler):
    """Writes data by value, and the rest by identity, with all that the user's code can read."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.by_identity: list[Any] = []
        self.names: set[str] = set()
        self._unwritten: list[dict[str, Any]] = []  # Of each of the user's modules.

    def named_in_modules(self) -> list[Any]:
        """What the code that has been written so far may take from those, each only once."""
        return [own.pop(name) for own in self._unwritten for name in sorted(self.names & {*own})]

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if isinstance(value, nn.Module):  # Without the serial number that flax gives each.
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return int, (), [type(value), fields]
        if not isinstance(value, type | types.FunctionType | _Jitted | jax.core.Tracer):
            with contextlib.suppress(Exception):  # Each library refuses in its own way.
                if isinstance(reduced := value.__reduce_ex__(4), tuple):
                    return reduced
        self.by_identity.append(value)
        return int, (id(value),), self._read_by(value)  # As state, since that may hold cycles.

    def _read_by(self, code: Any) -> Any:
        match code:
            case type():
                own = vars(code).items() if _is_users(code.__module__) else ()
                return code.__bases__, [x for k, x in own if callable(x) or not k.startswith("__")]
            case types.ModuleType() if _is_users(code.__name__):
                self._unwritten.append({k: x for k, x in vars(code).items() if k[:2] != "__"})
            case types.FunctionType() if _is_users(code.__globals__.get("__name__", "")):
                uses = _uses(code.__code__)
                self.names |= {code.__name__, *uses.names}
                found = [code.__globals__.get(name) for name in uses.globals]
                package = code.__globals__.get("__package__") or ""
                imported = [_absolute(package, *each) for each in uses.imports]
                found += [sys.modules.get(name) for name in imported if _is_users(name)]
                given = code.__defaults__, code.__kwdefaults__, vars(code)
                return code.__code__, code.__closure__, found, given
            case types.FunctionType() if "<locals>" in code.__qualname__:
                return code.__closure__  # A library made it, perhaps from the user's.
            case types.CellType() if code != types.CellType():
                return [code.cell_contents]
            case types.MappingProxyType():
                return dict(code)
            case property():
                return code.fget
            case staticmethod() | classmethod():
                return code.__func__
            case _ if callable(code) and hasattr(code, "__dict__"):
                return vars(code).get("__wrapped__")
        return None


class _Uses(NamedTuple):
    globals: list[str]
    imports: list[tuple[int, str]]
    names: list[str]


@functools.lru_cache(maxsize=1024)
def _uses(code: types.CodeType) -> _Uses:
    """With those of the functions inside it. A list that it appends to is a log, and not read."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    pairs, levels = itertools.pairwise(steps), zip(steps, steps[2:], strict=False)
    own = _Uses(
        [x.argval for x, then in pairs if x.opname == "LOAD_GLOBAL" and then.argval != "append"],
        [(level.argval, x.argval) for level, x in levels if x.opname == "IMPORT_NAME"],
        [*code.co_names, *(x for x in code.co_consts if isinstance(x, str))],  # For `getattr`.
    )
    inner = [_uses(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return _Uses(*([*itertools.chain(*lists)] for lists in zip(own, *inner, strict=True)))


def _absolute(package: str, dots: int, name: str) -> str:
    """Unlike importlib's, it takes an import that would fail, which the code may never reach."""
    return f"{package.rsplit('.', dots - 1)[0]}.{name}".rstrip(".") if dots else name


def _is_users(module: str) -> bool:
    is_installed = "-packages" in str(getattr(sys.modules.get(module), "__file__", ""))
    package = module.partition(".")[0]
    return not is_installed and package not in sys.stdlib_module_names and package != "ddpg_jax"
