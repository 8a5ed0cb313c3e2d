"""Calling a Triton kernel from a JAX program: on a card, or in Triton's interpreter."""

import threading
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import triton
from triton.runtime.interpreter import GridExecutor

from ddpg_jax.backends.kernels.availability import capability_to_compile_for
from ddpg_jax.backends.types import PyTree

OPTIONS = {
    "num_stages": 2,
    "enable_fp_fusion": True,
    # JAX assembles the kernels, with a ptxas that may be older than Triton's. This is CUDA 12.9's.
    "ptx_version": 88,
}
# The interpreter keeps its place in the grid in a global.
_interpreting = threading.Lock()


class Launch(NamedTuple):
    """A kernel whose arguments are `changed`, then `inputs`, `outputs` and `constants`.

    Attributes:
        changed: Pytrees of arrays that it updates in place.
        outputs: The shape of each float32 array that it writes, without the axis of members.
        programs: For each member.
    """

    kernel: triton.JITFunction
    inputs: Sequence[PyTree]
    constants: Mapping[str, Any]
    programs: int
    changed: Sequence[PyTree] = ()
    outputs: Sequence[tuple[int, ...]] = ()
    warps: int = 4

    def __call__(self) -> tuple[PyTree, PyTree]:
        """Returns `changed` with its new values, and the outputs."""
        members = len(jax.tree.leaves(self.inputs)[0])
        types = [jax.ShapeDtypeStruct((members, *shape), np.float32) for shape in self.outputs]
        run = _in_interpreter if triton.knobs.runtime.interpret else _on_card
        return run(self, (members * self.programs,), types)


def _on_card(launch: Launch, grid: tuple[int], outputs: Sequence[PyTree]) -> tuple[PyTree, PyTree]:
    import jax_triton

    @jax.jit  # Which turns the references into buffers that the kernel shares with its results.
    def call(changed: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        references = jax.tree.map(jax.new_ref, changed)
        written = jax_triton.triton_call(
            *references,
            *inputs,
            kernel=launch.kernel,
            name=launch.kernel.__name__,
            out_type=outputs,
            grid=grid,
            num_warps=launch.warps,
            compute_capability=capability_to_compile_for.value,
            backend_options=OPTIONS,
            **launch.constants,
        )
        return jax.tree.map(jax.freeze, references), written

    return call(launch.changed, launch.inputs)


class _NumPyExecutor(GridExecutor):
    """The interpreter expects PyTorch's tensors, but only to copy them to the host and back."""

    def _init_args_hst(self, args: object, kwargs: object) -> tuple[PyTree, PyTree]:
        return args, kwargs

    def _restore_args_dev(self, *_: object) -> None:
        pass


def _in_interpreter(
    launch: Launch, grid: tuple[int], outputs: Sequence[PyTree]
) -> tuple[PyTree, PyTree]:
    kernel, constants = launch.kernel, launch.constants  # The callback must hold no tracer.

    def call(changed: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        changed, inputs = jax.tree.map(lambda x: np.array(x, order="C"), (changed, inputs))
        # A card's memory holds anything, so whatever a kernel fails to write must show.
        written = [np.full(each.shape, np.nan, each.dtype) for each in outputs]
        interpret(kernel, grid, (*changed, *inputs, *written), constants)
        return changed, written

    same = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), launch.changed)
    return jax.pure_callback(call, (same, outputs), launch.changed, launch.inputs)


def interpret(
    kernel: triton.JITFunction, grid: tuple[int], arrays: PyTree, constants: Mapping[str, Any]
) -> None:
    """Runs a kernel on NumPy's arrays."""

    def pointer(array: np.ndarray) -> types.SimpleNamespace:
        return types.SimpleNamespace(data_ptr=lambda: array.ctypes.data, dtype=str(array.dtype))

    with _interpreting, np.errstate(all="ignore"):
        executor = _NumPyExecutor(kernel.rewrite(), kernel.arg_names, grid)
        executor(*jax.tree.map(pointer, arrays), **constants)
