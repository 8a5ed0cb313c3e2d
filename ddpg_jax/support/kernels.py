"""Forms of ordinary computations that XLA runs faster. Only a precision changes the result.

An update of a small agent is about a hundred kernels of under a microsecond, around ten matmuls.
When more than eight kernels are ready at once, XLA's CPU runtime wakes another thread, and the
agent's working set moves to another core's cache. So most of what is here makes fewer kernels.
On a GPU the same forms make more, and move more bytes, so accelerators get plainer ones.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

Carry = TypeVar("Carry")

MOST_PROGRAMS = 12

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Splitting a loop of a few microseconds between threads costs more than the loop. The pass
    # also fails on what `one_kernel` makes.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# Whoever sets one of these in XLA_FLAGS is tuning the same things, and gets no tuning from us.
_RIVAL_FLAGS = ("vector_width", "hlo_pass", "fusion_type", "onednn")
# Part of every `jit`'s cache key, so a tuned trace is never reused in an untuned program.
_tuned = jax.make_user_context(default_value=False)
_in_bfloat16 = jax.make_user_context(default_value=False)
# Inside `shaped_for("gpu")`, programs take a GPU's form even where there is none.
shaped_for = jax.make_user_context(default_value=None)

# Up to this many inputs, a layer takes less time than calling the matmul library does.
_THIN = 8
# Past this many numbers, adding a row while transposing is slower than summing the gradient.
_LARGEST_WITH_ONES = 2**14
_LARGEST_PACKED = 4096


def can_tune(platform: str) -> bool:
    """Whether a program compiled from here can be tuned: only an outermost `jit` takes options."""
    has_rival = any(name in os.environ.get("XLA_FLAGS", "") for name in _RIVAL_FLAGS)
    return platform == "cpu" and not is_under_jit() and not has_rival


def platform() -> str:
    """That a program which is traced here is for."""
    chosen = shaped_for.value or jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen)


def is_under_jit() -> bool:
    return isinstance(lax.iota(jnp.int32, 1), jax.core.Tracer)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def jit(function: Callable[..., Any], tuned: bool, **settings: Any) -> Any:
    """`jax.jit`, if `tuned` with the CPU's options and the kernels that depend on them."""

    @functools.wraps(function)
    def traced(*args: Any) -> Any:
        with _tuned(tuned):
            return function(*args)

    return jax.jit(traced, compiler_options=_CPU_OPTIONS if tuned else None, **settings)


def few_programs(make: Callable[..., Any]) -> Any:
    """Caches the jitted functions that `make` gives, and so their programs, but only the latest.

    A CPU program takes about a thousand memory maps, and Linux ends a process that has 65,530.
    """
    return functools.lru_cache(maxsize=MOST_PROGRAMS)(make)


def structure(config: Any) -> Hashable:
    """All of a pytree of arrays that a compiled program depends on."""
    leaves, definition = jax.tree.flatten(config)
    return definition, *((leaf.dtype, leaf.shape) for leaf in leaves)


@contextlib.contextmanager
def multiplying_in(precision: str) -> Iterator[None]:
    """For the networks that are traced inside. A CPU heeds only `compute_dtype`."""
    setting = {"float32": "highest", "bfloat16": "BF16_BF16_F32"}.get(precision)
    users = jax.default_matmul_precision(setting) if setting else contextlib.nullcontext()
    with users, _in_bfloat16(precision == "bfloat16"):
        yield


@contextlib.contextmanager
def as_libraries_expect() -> Iterator[None]:
    """optax, gymnax and MJX promote freely, which must not stop a user who has made JAX strict."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def compute_dtype() -> Any:
    """Of the built-in networks' hidden layers."""
    return jnp.bfloat16 if _in_bfloat16.value else jnp.float32


def one_kernel(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function of pytrees, as one kernel if the program is tuned.

    The function must be elementwise: XLA cannot put a matmul, a large sum or a scatter in there.
    It must use every argument, or XLA aborts the process.
    """
    if not _tuned.value:
        return function(*args)
    leaves, structure = jax.tree.flatten(jax.jit(function)(*args))
    # Tagging an output tags the call, with the attribute that XLA gives its own small loops.
    leaves[0] = set_xla_metadata(leaves[0], xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(structure, leaves)


def dense(x: jax.Array, weights: jax.Array, bias: jax.Array, relu: bool) -> jax.Array:
    """`x @ weights + bias` for `x` with any leading axes, then a ReLU if asked."""
    if platform() == "cpu":
        return _dense_on_cpu(x, weights, bias, relu)
    if len(weights) <= _THIN or len(bias) == 1:  # Unlike a matmul, this fuses with its neighbours.
        y = (x[..., None] * jnp.broadcast_to(weights, (*x.shape, len(bias)))).sum(-2)
    else:
        y = x @ weights
    y += jnp.broadcast_to(bias, y.shape)
    return jax.nn.relu(y) if relu else y


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _dense_on_cpu(x: jax.Array, weights: jax.Array, bias: jax.Array, relu: bool) -> jax.Array:
    def finish(product: jax.Array, bias: jax.Array) -> jax.Array:
        y = product + jnp.broadcast_to(bias, product.shape)
        return jnp.maximum(y, 0) if relu else y

    def thin(x: jax.Array, weights: jax.Array, bias: jax.Array) -> jax.Array:
        terms = (x[:, i : i + 1] * weights[i : i + 1] for i in range(len(weights)))
        return finish(functools.reduce(jnp.add, terms), bias)

    if _tuned.value and x.ndim == 2 and len(weights) <= _THIN:
        return one_kernel(thin, x, weights, bias)
    return finish(_matmul(x, weights), bias)


@_dense_on_cpu.defjvp
def _dense_jvp(relu: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, weights, bias), (dx, dweights, dbias) = primals, tangents
    y = _dense_on_cpu(x, weights, bias, relu)
    if x.ndim != 2 or weights.shape[1] == 1:
        own = _matmul(x, dweights) + jnp.broadcast_to(dbias, y.shape)
    elif x.size <= _LARGEST_WITH_ONES:
        own = _transposed_matmul(_over_ones, x, jnp.concatenate([dweights, dbias[None]]))
    else:
        own = _transposed_matmul(jnp.transpose, x, dweights) + dbias[None]
    dy = _matmul(dx, weights) + own
    return y, jnp.where(y > 0, dy, 0) if relu else dy


def _transposed_matmul(transpose: Callable[..., Any], x: jax.Array, dweights: Any) -> jax.Array:
    """`x @ dweights`, written so that the gradient `x.T @ g` finds `x.T` laid out in memory.

    XLA's fast CPU matmul takes no transposed left operand.
    """
    rows = lax.optimization_barrier(one_kernel(transpose, x))
    return lax.dot_general(rows, dweights, (((0,), (0,)), ((), ())))


def _over_ones(x: jax.Array) -> jax.Array:
    """`x.T` and a row of ones, so that one matmul gives the bias's gradient too."""
    return jnp.concatenate([x.T, jnp.ones((1, len(x)), x.dtype)])


def _matmul(x: jax.Array, weights: jax.Array) -> jax.Array:
    # XLA would copy a matrix of one column into another layout.
    return (x @ weights[:, 0])[..., None] if weights.shape[1] == 1 else x @ weights


def only_if(condition: jax.Array, function: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """A loop of no turns or one, which works in place where a branch would copy.

    XLA may still compute whatever does not depend on the part of `carry` that changes.
    """
    return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, x: function(x), carry)


@jax.custom_batching.custom_vmap
def for_any_member(condition: jax.Array) -> jax.Array:
    """`condition`, but under `vmap` one answer for all, so that a branch on it stays a branch."""
    return condition


@for_any_member.def_vmap
def _for_any_member(_size: int, _batched: Any, conditions: jax.Array) -> tuple[jax.Array, bool]:
    return for_any_member(conditions.any()), False


def packed_loop(
    count: jax.Array, body: Callable[[jax.Array, Carry], Carry], carry: Carry, leave_alone: Any
) -> Carry:
    """`fori_loop(0, count, body, carry)`, with its small arrays carried as one for each dtype.

    On a CPU, each array in a carry costs a kernel to write, and often another to copy.
    `leave_alone` is a pytree of those in `carry` that the body already updates in place.
    """
    if platform() != "cpu":
        return lax.fori_loop(0, count, body, carry)
    leaves, structure = jax.tree.flatten(carry)
    alone = {id(leaf) for leaf in jax.tree.leaves(leave_alone)}
    by_kind: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        small = id(leaf) not in alone and leaf.size <= _LARGEST_PACKED
        by_kind.setdefault(str(leaf.dtype) if small else i, []).append(i)
    groups = list(by_kind.values())

    def pack(carry: Carry) -> list[jax.Array]:
        parts = jax.tree.leaves(carry)
        return [
            jnp.concatenate([parts[i].ravel() for i in group]) if group[1:] else parts[group[0]]
            for group in groups
        ]

    def unpack(arrays: list[jax.Array]) -> Carry:
        parts: dict[int, jax.Array] = {}
        for array, group in zip(arrays, groups, strict=True):
            pieces = lax.split(array, [leaves[i].size for i in group]) if group[1:] else [array]
            parts |= {i: x.reshape(leaves[i].shape) for i, x in zip(group, pieces, strict=True)}
        return jax.tree.unflatten(structure, [parts[i] for i in range(len(leaves))])

    return unpack(lax.fori_loop(0, count, lambda i, x: pack(body(i, unpack(x))), pack(carry)))
