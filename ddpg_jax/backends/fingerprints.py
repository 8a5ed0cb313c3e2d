"""Fingerprints: hashes of what a user's code traces to, as cache keys for compiled programs.

`jit` alone would go on running the old program after a global, an attribute or a file had changed.
"""

import dataclasses
import hashlib
import re
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from ddpg_jax.backends.types import PyTree

# Part of every `jit`'s cache key, so that one inside the user's code is traced anew too.
tracing = jax.make_user_context(default_value=None)

# Code in these places never caches a trace of a user's function, so its traces are never stale.
_SELF_CONTAINED = re.compile(
    r"[/\\](jax[/\\]_src|(site|dist)-packages[/\\](optax|mujoco|mujoco_playground|brax)"
    r"|ddpg_jax[/\\](algorithm|envs|agent|backends))[/\\]"
)
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """A hash that is equal for two traces with the same operations and constants.

    Attributes:
        digest: The hash of the operations and constants.
        identities: The hash of what can be compared only by identity: callbacks and pytree classes.
        has_inner_traces: Whether JAX caches a trace of some part, such as the user's own `jit`.
        has_tracers: Whether the code closes over values of an enclosing `jit` or `vmap`.
    """

    digest: bytes = dataclasses.field(repr=False)
    identities: int = dataclasses.field(default=0, repr=False)
    has_inner_traces: bool = False
    has_tracers: bool = False
    # Held so that no other object can take over one of those identities.
    objects: tuple[Hashable, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @staticmethod
    def of(trace: Callable[[], object]) -> "Fingerprint":
        """Fingerprints what `trace` returns: jaxprs, arrays and plain values, in any containers."""
        fingerprint = _hash_value(trace())
        if not fingerprint.has_inner_traces:
            return fingerprint
        # Only where it is needed, since this retraces JAX's own functions too and fills its caches.
        with tracing(uuid.uuid4()):
            return _hash_value(trace())

    @classmethod
    def unique(cls) -> Self:
        """Returns a fingerprint that equals no other, for code that could not be traced."""
        return cls(uuid.uuid4().bytes, has_inner_traces=True)

    def __reduce__(self) -> tuple[object, ...]:
        """Leaves out `objects`, since a training result holds a fingerprint and must pickle."""
        return type(self), (self.digest, self.identities, self.has_inner_traces, self.has_tracers)


def traced(function: Callable[..., PyTree], *args: PyTree) -> tuple[ClosedJaxpr, PyTree]:
    """Returns a function's jaxpr and output shapes. The lambda bypasses JAX's cache of traces."""
    return jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*args)


def _hash_value(value: object) -> Fingerprint:
    (hasher := _Hasher()).read(value)
    return hasher.fingerprint()


# A physics engine's step has tens of thousands of equations, and is traced only once.
_inner_cache: weakref.WeakKeyDictionary[Jaxpr, Fingerprint] = weakref.WeakKeyDictionary()


class _Hasher:
    """Accumulates the fingerprint of the values that it reads."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._objects: dict[Hashable, None] = {}
        self._has_inner_traces = self._has_tracers = False

    def fingerprint(self) -> Fingerprint:
        objects, flags = tuple(self._objects), (self._has_inner_traces, self._has_tracers)
        return Fingerprint(self._hash.digest(), hash(objects), *flags, objects)

    def read(self, value: object, is_inner: bool = False) -> None:
        """Hashes a value. `is_inner` says that it is a parameter of an equation in a jaxpr."""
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
        if jaxpr not in _inner_cache:
            (hasher := _Hasher())._read_jaxpr(jaxpr)
            _inner_cache[jaxpr] = hasher.fingerprint()
        inner = _inner_cache[jaxpr]
        self._hash.update(inner.digest)
        self._objects |= dict.fromkeys(inner.objects)
        is_foreign = not _SELF_CONTAINED.search(jaxpr.debug_info.func_src_info or "")
        self._has_inner_traces |= inner.has_inner_traces or is_foreign
        self._has_tracers |= inner.has_tracers

    def _read_jaxpr(self, jaxpr: Jaxpr) -> None:
        numbers: dict[Var, int] = {}

        def read_variables(variables: Iterable[Var | Literal]) -> None:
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
