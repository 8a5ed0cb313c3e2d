"""What a user's code traces to now, as a key for the programs that are compiled from it.

`jit` alone would go on running the old program after a global, an attribute or a file had changed.
"""

import dataclasses
import hashlib
import re
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# Part of every `jit`'s cache key, so that one inside the user's code is traced anew too.
tracing = jax.make_user_context(default_value=None)

# These keep no trace of a user's function under one of their own, so theirs are never stale.
_SELF_CONTAINED = re.compile(
    r"[/\\](jax[/\\]_src|(site|dist)-packages[/\\](optax|mujoco|mujoco_playground|brax)"
    r"|ddpg_jax[/\\](algorithm|envs|agent|backends))[/\\]"
)
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Equal for two traces that have the same operations and constants.

    Attributes:
        identities: The hash of what only identity tells apart: callbacks and pytrees' classes.
        has_inner_traces: JAX keeps a trace of some part, such as a `jit` of the user's own.
        has_tracers: The code closes over values of a `jit` or `vmap` around it.
    """

    digest: bytes = dataclasses.field(repr=False)
    identities: int = dataclasses.field(default=0, repr=False)
    has_inner_traces: bool = False
    has_tracers: bool = False
    # Held so that no other object can take over one of those identities.
    objects: tuple[Hashable, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, trace: Callable[[], Any]) -> Self:
        """Of what `trace` returns: jaxprs, arrays and plain values, in any containers."""
        found = cls._of_value(trace())
        if not found.has_inner_traces:
            return found
        # Only where it is needed, since this retraces JAX's own functions too and fills its caches.
        with tracing(uuid.uuid4()):
            return cls._of_value(trace())

    @classmethod
    def unique(cls) -> Self:
        return cls(uuid.uuid4().bytes, has_inner_traces=True)

    @classmethod
    def _of_value(cls, value: Any) -> Self:
        (reader := _Reader()).read(value)
        digest, objects, has_inner_traces, has_tracers = reader.found()
        return cls(digest, hash(objects), has_inner_traces, has_tracers, objects)

    def __reduce__(self) -> tuple[Any, ...]:
        """A result holds one, and must pickle."""
        return type(self), (self.digest, self.identities, self.has_inner_traces, self.has_tracers)


def traced(function: Callable[..., Any], *args: Any) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr and the shapes of the results. A new function, of which JAX has no trace."""
    return jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*args)


_Found = tuple[bytes, tuple[Hashable, ...], bool, bool]
# A physics engine's step has tens of thousands of equations, and is traced only once.
_inner: weakref.WeakKeyDictionary[Jaxpr, _Found] = weakref.WeakKeyDictionary()


class _Reader:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._objects: dict[Hashable, None] = {}
        self._has_inner_traces = self._has_tracers = False

    def found(self) -> _Found:
        return self._hash.digest(), (*self._objects,), self._has_inner_traces, self._has_tracers

    def read(self, value: Any, is_inner: bool = False) -> None:
        match value:
            case str() | bytes() | int() | float() | None:
                self._write(repr(value))
            case tuple() | list():
                self._write(f"({len(value)}")
                for item in value:
                    self.read(item, is_inner)
            case Mapping():
                self.read(list(value.items()), is_inner)
            case Jaxpr() | ClosedJaxpr():
                self.read(getattr(value, "consts", ()))
                jaxpr: Any = getattr(value, "jaxpr", value)
                (self._read_inner if is_inner else self._read_jaxpr)(jaxpr)
            case jax.core.Tracer():
                self._has_tracers = True
                self._write(uuid.uuid4().hex)
            case jax.Array() if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                with jax.ensure_compile_time_eval():
                    self.read(jax.random.key_data(value))
            case type():
                self._objects[value] = None
            case _ if hasattr(value, "__array__"):
                array = np.asarray(value)
                self._write(f"{array.dtype}{array.shape}")
                self._hash.update(array.tobytes())
            case jax.tree_util.PyTreeDef():
                self.read((value.node_data(), value.children()))
            case _:  # A rule for derivatives is a new closure in each trace.
                self._write(_ADDRESS.sub("", repr(value)))

    def _read_inner(self, jaxpr: Jaxpr) -> None:
        if jaxpr not in _inner:
            (reader := _Reader())._read_jaxpr(jaxpr)
            _inner[jaxpr] = reader.found()
        digest, objects, has_inner_traces, has_tracers = _inner[jaxpr]
        self._hash.update(digest)
        self._objects |= dict.fromkeys(objects)
        is_foreign = not _SELF_CONTAINED.search(jaxpr.debug_info.func_src_info or "")
        self._has_inner_traces |= has_inner_traces or is_foreign
        self._has_tracers |= has_tracers

    def _read_jaxpr(self, jaxpr: Jaxpr) -> None:
        numbers: dict[Any, int] = {}

        def read_variables(variables: Any) -> None:
            for variable in variables:
                if isinstance(variable, Literal):
                    self.read((str(variable.aval), variable.val))
                elif variable in numbers:
                    self._write(str(numbers[variable]))
                else:
                    numbers[variable] = len(numbers)
                    self._write(str(variable.aval))

        read_variables([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            self._write(equation.primitive.name)
            self.read(equation.params, is_inner=True)
            if "callback" in equation.params:
                self._objects[equation.params["callback"]] = None
            read_variables([*equation.invars, *equation.outvars])
        read_variables(jaxpr.outvars)

    def _write(self, text: str) -> None:
        self._hash.update(f"{text};".encode())
