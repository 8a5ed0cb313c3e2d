"""A kernel's launch as a JAX operation on one member, which `vmap` makes one launch for all."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from ddpg_jax.backends.kernels import availability
from ddpg_jax.backends.types import PyTree

NAME = "fused_kernel"


@dataclasses.dataclass(frozen=True, repr=False)
class Operation:
    """A function of pytrees of arrays, whose results are float32.

    Attributes:
        for_members: Computes it for arrays with a leading axis of members.
        plain: The same for one member in ordinary JAX, for derivatives and for other devices. It
            may leave out last results that only a kernel reads, which are then zero.
        transpose: If it is linear in its last argument: from its other arguments and its
            results' cotangents to that argument's.
    """

    name: str
    for_members: Callable[..., Any]
    plain: Callable[..., Any]
    transpose: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(args)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), args)
        results, result_tree = jax.tree.flatten(jax.eval_shape(self.for_members, *one))
        call = _Call(self, tree, result_tree, tuple(result.shape[1:] for result in results))
        return jax.tree.unflatten(result_tree, _primitive.bind(*leaves, call=call, members=()))


@dataclasses.dataclass(frozen=True)
class _Call:
    operation: Operation
    arguments: PyTreeDef
    results: PyTreeDef
    result_shapes: tuple[tuple[int, ...], ...]


def arguments_of(equation: JaxprEqn, name: str) -> tuple[Operation, Any] | None:
    """If an equation of a jaxpr calls the operation `name` for one member: that, and its inputs."""
    if equation.primitive is not _primitive or equation.params["members"]:
        return None
    call = equation.params["call"]
    if call.operation.name != name:
        return None
    return call.operation, jax.tree.unflatten(call.arguments, equation.invars)


# `members` has the size of each `vmap` around the call. Every array begins with those axes.
_primitive = Primitive(NAME)
_primitive.multiple_results = True


def _computed(*leaves: jax.Array, call: _Call, members: tuple[int, ...]) -> list[jax.Array]:
    flat = [x.reshape(math.prod(members), *x.shape[len(members) :]) for x in leaves]
    results = call.operation.for_members(*jax.tree.unflatten(call.arguments, flat))
    return [x.reshape(*members, *x.shape[1:]) for x in jax.tree.leaves(results)]


def _off_the_card(*leaves: jax.Array, call: _Call, members: tuple[int, ...]) -> list[jax.Array]:
    """A program that was traced for the default device may be run on another."""
    if availability.is_interpreted():
        return _computed(*leaves, call=call, members=members)
    results = _mapped(call.operation.plain, members)(*jax.tree.unflatten(call.arguments, leaves))
    return _padded(results, call, members)


def _padded(results: PyTree, call: _Call, members: tuple[int, ...]) -> list[jax.Array]:
    given = jax.tree.leaves(results)
    missing = call.result_shapes[len(given) :]
    return [*given, *(jnp.zeros((*members, *shape), jnp.float32) for shape in missing)]


def _evaluated(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, **params))(*leaves)


def _result_types(*_: object, call: _Call, members: tuple[int, ...]) -> list[Any]:
    return [jax.core.ShapedArray((*members, *shape), jnp.float32) for shape in call.result_shapes]


def _batched(
    leaves: Sequence[Any], axes: Sequence[Any], call: _Call, members: tuple[int, ...]
) -> PyTree:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    leaves = [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(leaves, axes, strict=True)
    ]
    results = _primitive.bind(*leaves, call=call, members=(size, *members))
    return results, [0] * len(results)


def _differentiated(
    leaves: Sequence[Any], tangents: PyTree, call: _Call, members: tuple[int, ...]
) -> PyTree:
    given = leaves, map(ad.instantiate_zeros, tangents)
    primals, tangents = (jax.tree.unflatten(call.arguments, each) for each in given)
    _, changes = jax.jvp(_mapped(call.operation.plain, members), primals, tangents)
    return _primitive.bind(*leaves, call=call, members=members), _padded(changes, call, members)


def _transposed(
    cotangents: PyTree, *leaves: PyTree, call: _Call, members: tuple[int, ...]
) -> list[Any]:
    assert call.operation.transpose
    *fixed, _ = jax.tree.unflatten(call.arguments, leaves)
    cotangents = jax.tree.unflatten(call.results, map(ad.instantiate_zeros, cotangents))
    linear = jax.tree.leaves(_mapped(call.operation.transpose, members)(*fixed, cotangents))
    found = [*[None] * (len(leaves) - len(linear)), *linear]
    return [
        x if ad.is_undefined_primal(leaf) else None for x, leaf in zip(found, leaves, strict=True)
    ]


def _mapped(function: Callable[..., Any], members: Sequence[int]) -> Callable[..., Any]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), members, function)


_primitive.def_impl(_evaluated)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_off_the_card, multiple_results=True))
mlir.register_lowering(_primitive, mlir.lower_fun(_computed, multiple_results=True), "cuda")
batching.primitive_batchers[_primitive] = _batched
ad.primitive_jvps[_primitive] = _differentiated
ad.primitive_transposes[_primitive] = _transposed
