"""Hints that change how XLA runs a computation on a CPU, but not what it computes."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Splitting a loop of a few microseconds between threads costs more than the loop.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def compiler_options(platform: str) -> dict[str, Any]:
    """Options for an outermost `jit`, less any that the user has set in `XLA_FLAGS`."""
    flags = os.environ.get("XLA_FLAGS", "")
    options = _CPU_OPTIONS if platform == "cpu" else {}
    return {name: value for name, value in options.items() if name not in flags}


@jax.custom_jvp
def matmul(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x @ weights`, with a faster gradient for `weights`."""
    return x @ weights


@matmul.defjvp
def _matmul_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, weights), (dx, dweights) = primals, tangents
    if x.ndim != 2 or weights.shape[1] == 1:
        return x @ weights, dx @ weights + x @ dweights
    # The gradient is x.T @ g. XLA's fast CPU matmul does not take a transposed left operand, so
    # the barrier makes XLA lay out x.T first, where it would fall back to a slower routine.
    transposed = lax.platform_dependent(x.T, cpu=lax.optimization_barrier, default=jnp.asarray)
    through_weights = lax.dot_general(transposed, dweights, (((0,), (0,)), ((), ())))
    return x @ weights, dx @ weights + through_weights


def one_kernel(function: Callable[..., Any], *args: Any) -> Any:
    """Calls an elementwise function of pytrees as a single CPU kernel.

    As one kernel per leaf, an optimiser step has so many ready at once that XLA's runtime spreads
    them over threads, and the agent's working set then moves from one core's cache to another's.
    """

    def fused(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(jax.jit(function)(*args))
        # Tagging an output tags the call, with the attribute that XLA gives its own small loops.
        leaves[0] = set_xla_metadata(leaves[0], xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(structure, leaves)

    return lax.platform_dependent(*args, cpu=fused, default=jax.jit(function))
