"""How programs are compiled: for which platform, with what tuning, and how many are kept.

An update of a small agent is about a hundred kernels of under a microsecond, around ten matmuls.
When more than eight kernels are ready at once, XLA's CPU runtime wakes another thread, and the
agent's working set moves to another core's cache. So tuning is mostly about making fewer kernels.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ddpg_jax.backends.jax_internals import tagged_as_one_cpu_kernel
from ddpg_jax.backends.types import Jitted, PyTree

MOST_PROGRAMS = 12

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Splitting a loop of a few microseconds between threads costs more than the loop. The pass
    # also fails on what `one_kernel` makes.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Reused buffers leave fewer kernels ready at once, so the loop stays on one thread.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# Without this, XLA adds with atomics, and picks matmul kernels by timings that vary between runs.
GPU_OPTIONS = {"xla_gpu_deterministic_ops": True}
# Whoever sets one of these in XLA_FLAGS is tuning the same things, and gets no tuning from us.
_RIVAL_FLAGS = ("vector_width", "hlo_pass", "fusion_type", "onednn")
# Part of every `jit`'s cache key, so a tuned trace is never reused in an untuned program.
_tuned = jax.make_user_context(default_value=False)
# Inside `shaped_for("gpu")`, programs take a GPU's form even where there is none.
shaped_for = jax.make_user_context(default_value=None)


def can_tune(platform: str) -> bool:
    """Whether a program compiled from here can be tuned: only an outermost `jit` takes options."""
    has_rival = any(name in os.environ.get("XLA_FLAGS", "") for name in _RIVAL_FLAGS)
    return platform == "cpu" and not is_under_jit() and not has_rival


def platform() -> str:
    """The platform, such as "gpu", that a program traced here will run on."""
    chosen = shaped_for.value or jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen)


def is_tuned() -> bool:
    """Whether the program being traced will be compiled with the CPU's tuning options."""
    return _tuned.value


def is_under_jit() -> bool:
    """Whether this call is being traced by a `jit`."""
    return isinstance(lax.iota(jnp.int32, 1), jax.core.Tracer)


def is_under_shard_map() -> bool:
    """Whether this call is being traced by a `shard_map`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf of these pytrees is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def jit(
    function: Callable[..., Any], tuned: bool, for_gpu: bool = False, **settings: Any
) -> Jitted:
    """`jax.jit`, with the options that only an outermost one takes.

    If `tuned`, those are the CPU's, with the kernels that depend on them.
    """

    @functools.wraps(function)
    def traced(*args: PyTree) -> PyTree:
        with _tuned(tuned):
            return function(*args)

    options: dict[str, Any] | None = _CPU_OPTIONS if tuned else None
    if for_gpu:  # The user's own choice in XLA_FLAGS stands.
        flags = os.environ.get("XLA_FLAGS", "")
        options = {name: value for name, value in GPU_OPTIONS.items() if name not in flags}
    return jax.jit(traced, compiler_options=options, **settings)


def few_programs[Made](make: Callable[..., Made]) -> Callable[..., Made]:
    """Caches the jitted functions that `make` gives, and so their programs, but only the latest.

    A CPU program takes about a thousand memory maps, and Linux ends a process that has 65,530.
    """
    return functools.lru_cache(maxsize=MOST_PROGRAMS)(make)


def structure(config: PyTree) -> Hashable:
    """What a compiled program depends on in a pytree: its structure, dtypes and shapes."""
    leaves, definition = jax.tree.flatten(config)
    return definition, *((leaf.dtype, leaf.shape) for leaf in leaves)


@contextlib.contextmanager
def as_libraries_expect() -> Iterator[None]:
    """optax, gymnax and MJX promote freely, which must not stop a user who has made JAX strict."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def one_kernel[Made](function: Callable[..., Made], *args: PyTree) -> Made:
    """Calls a function of pytrees, as one kernel if the program is tuned.

    The function must be elementwise: XLA cannot put a matmul, a large sum or a scatter in there.
    It must use every argument, or XLA aborts the process.
    """
    if not _tuned.value:
        return function(*args)
    leaves, structure = jax.tree.flatten(jax.jit(function)(*args))
    leaves[0] = tagged_as_one_cpu_kernel(leaves[0])
    return jax.tree.unflatten(structure, leaves)


def computed_once[Made](tree: Made) -> Made:
    """Makes XLA compute these arrays once, and not again in each kernel that reads one.

    Their values must be exact in float32.
    """
    if not _tuned.value:
        return tree

    def joined(leaves: list[jax.Array]) -> jax.Array:
        # With a spare number, so that the kernel is never empty.
        return jnp.concatenate([*(jnp.float32(x).ravel() for x in leaves), jnp.zeros(1, "float32")])

    leaves, structure = jax.tree.flatten(tree)
    *pieces, _ = lax.split(one_kernel(joined, leaves), [*(x.size for x in leaves), 1])
    pairs = zip(pieces, leaves, strict=True)
    return jax.tree.unflatten(structure, [new.reshape(x.shape).astype(x.dtype) for new, x in pairs])
