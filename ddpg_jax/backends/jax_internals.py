"""Every use of JAX that its documentation does not promise.

Each imports what it needs when it is called, so a change in JAX breaks one feature and never
`import ddpg_jax`. tests/backends/test_jax_internals.py has a test of each.
"""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr

from ddpg_jax.backends.types import PyTree


def without_dead_code(jaxpr: Jaxpr, wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Returns the part of a jaxpr that the `wanted` outputs need, and which inputs it reads."""
    from jax.interpreters.partial_eval import dce_jaxpr

    return dce_jaxpr(jaxpr, list(wanted))


def is_under_transformation() -> bool:
    """Whether this runs under any of `jit`, `vmap` and `grad`."""
    from jax.extend.core import get_opaque_trace_state

    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


def tagged_as_one_cpu_kernel(output: jax.Array) -> jax.Array:
    """Tags the call that made `output` with the attribute that XLA gives its own small loops."""
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(output, xla_cpu_small_call="true", inlineable="false")


def detected_cluster() -> Any:
    """Returns JAX's description of the Slurm step or TPU pod that this process is in, or None."""
    from jax._src import clusters

    kinds = clusters.SlurmCluster, clusters.GkeTpuCluster, clusters.GceTpuCluster
    return next((kind for kind in kinds if kind.is_env_present()), None)


def distributed_state() -> Any:
    """Returns JAX's distributed state.

    It has `process_id`, `num_processes`, `coordinator_address` and the key-value store's `client`.
    """
    from jax._src import distributed

    return distributed.global_state


class PerThread(threading.local):
    """A compiled program that gives each thread its own copy, with its own dispatch cache.

    jaxlib compares static fields in Python while it searches that cache, and crashes if another
    thread adds to it meanwhile.
    """

    def __init__(self, never_called: jax.stages.Compiled) -> None:
        self.compiled = copy.copy(never_called)

    def __call__(self, *args: PyTree) -> PyTree:
        return self.compiled(*args)
