"""Networks on the fused kernels, as a function that JAX can map and differentiate."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ddpg_jax.backends import matmuls
from ddpg_jax.backends.kernels import shapes
from ddpg_jax.backends.kernels.primitive import Operation
from ddpg_jax.backends.kernels.shapes import Inputs, Networks, Saved, Shape
from ddpg_jax.backends.types import Params, PyTree

# Networks that are traced inside `using(Tiling())` run on the kernels, and with None on XLA.
using = jax.make_user_context(default_value=None)


@dataclasses.dataclass(frozen=True)
class Perceptrons:
    """Networks of one shape, side by side on the kernels.

    Attributes:
        plain: One network in ordinary JAX, as `plain(layers, x, layer_norm)`. Forward-mode and
            second derivatives, which have no kernels, are taken from it.
    """

    shape: Shape
    plain: Callable[..., jax.Array]

    def forward(self, networks: Networks, inputs: Inputs, saves: bool) -> tuple[jax.Array, Any]:
        """`[networks, batch, outputs]`, and if it `saves`, a `Saved`."""
        kernel = functools.partial(load_calls().forward, self.shape, saves)
        return Operation("forward", kernel, self._plain)(networks, inputs)

    def input_gradient(
        self, networks: Networks, inputs: Inputs, skipped: int, dy: jax.Array | None
    ) -> tuple[Any, jax.Array]:
        """Each network's, `[networks, batch, inputs - skipped]`, after the outputs or None.

        Without `dy` the networks have one output, and this gives that and its derivative.
        """

        def plain(
            networks: Networks, inputs: Inputs, dy: jax.Array | None
        ) -> tuple[Any, jax.Array]:
            x, each = jnp.concatenate(inputs, -1), []
            for index, layers in enumerate(networks):
                y, backward = jax.vjp(functools.partial(self._plain_one, layers), x)
                each.append((y, backward(jnp.ones_like(y) if dy is None else dy[index])[0]))
            y, dx = map(jnp.stack, zip(*each, strict=True))
            return y if dy is None else None, dx[..., skipped:]

        kernel = functools.partial(load_calls().input_gradient, self.shape, skipped)
        return Operation("input_gradient", kernel, plain)(networks, inputs, dy)

    def weight_gradient(
        self, networks: Networks, inputs: Inputs, saved: Saved, dy: jax.Array
    ) -> Networks:
        def plain(networks: Networks, inputs: Inputs, _saved: Saved, dy: jax.Array) -> Networks:
            return jax.vjp(lambda weights: self._plain(weights, inputs), networks)[1](dy)[0]

        kernel = functools.partial(load_calls().weight_gradient, self.shape)
        return WeightGradient("weight_gradient", kernel, plain, shape=self.shape)(
            networks, inputs, saved, dy
        )

    def _plain(self, networks: Networks, inputs: Inputs) -> jax.Array:
        x = jnp.concatenate(inputs, -1)
        return jnp.stack([self._plain_one(layers, x) for layers in networks])

    def _plain_one(self, layers: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        with matmuls.multiplying_in(self.shape.operands):
            return self.plain(layers, x, self.shape.layer_norm)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class WeightGradient(Operation):
    """With its shape, so that `stepping` can launch an optimiser step in its place."""

    shape: Shape


def apply(
    plain: Callable[..., jax.Array], networks: Sequence[Params], inputs: Inputs, layer_norm: bool
) -> jax.Array | None:
    """Each network's outputs `[networks, ..., outputs]`, or None if that is left to XLA.

    Args:
        plain: As `Perceptrons` takes it.
        networks: Each one's arrays, by name.
        inputs: One or two arrays `[..., width]`, which are joined on the last axis.
        layer_norm: Whether both hidden layers are normalised.
    """
    if using.value is None:
        return None
    networks = tuple(map(dict, networks))
    shape = shapes.covered(networks, inputs, layer_norm, matmuls.gpu_operands(), using.value)
    if shape is None:
        return None
    rows = tuple(jnp.asarray(x, jnp.float32).reshape(shape.batch, -1) for x in inputs)
    y = _outputs(Perceptrons(shape, plain), networks, rows)
    return y.reshape(shape.networks, *inputs[0].shape[:-1], shape.outputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _outputs(kernels: Perceptrons, networks: Networks, inputs: Inputs) -> jax.Array:
    return kernels.forward(networks, inputs, saves=False)[0]


def _outputs_jvp(
    kernels: Perceptrons, primals: PyTree, tangents: PyTree
) -> tuple[jax.Array, jax.Array]:
    """Launches only what the arguments that vary call for."""
    (networks, inputs), (d_networks, d_inputs), shape = primals, tangents, kernels.shape
    d_networks, dx, skipped = _unless_zero(d_networks), None, 0
    if _unless_zero(d_inputs[:1]) is None:  # As in an actor's loss, where only the action varies.
        d_inputs, skipped = d_inputs[1:], shape.parts[0]
    if (d_inputs := _unless_zero(d_inputs)) is not None:
        dx = jnp.concatenate(d_inputs, -1)

    if d_networks is None and dx is not None and shape.outputs == 1:
        # One kernel then gives the value and its slope, and the backward pass needs none.
        y, slope = kernels.input_gradient(networks, inputs, skipped, None)
        return y, (slope * dx[None]).sum(-1, keepdims=True)

    def tangent(
        networks: Networks, inputs: Inputs, _saved: Saved | None, varied: PyTree
    ) -> jax.Array:
        x, (d_networks, dx) = jnp.concatenate(inputs, -1), varied
        d_networks = jax.tree.map(jnp.zeros_like, networks) if d_networks is None else d_networks
        dx = jnp.zeros_like(x) if dx is None else jnp.pad(dx, [(0, 0), (skipped, 0)])
        return jax.jvp(kernels._plain, (networks, (x,)), (d_networks, (dx,)))[1]

    of_weights, of_inputs = d_networks is not None, dx is not None

    def backward(networks: Networks, inputs: Inputs, saved: Saved, dy: jax.Array) -> PyTree:
        return (
            kernels.weight_gradient(networks, inputs, saved, dy) if of_weights else None,
            kernels.input_gradient(networks, inputs, skipped, dy)[1].sum(0) if of_inputs else None,
        )

    y, saved = kernels.forward(networks, inputs, saves=of_weights)
    linear = Operation("tangent", jax.vmap(tangent), tangent, backward)
    return y, linear(networks, inputs, saved, (d_networks, dx))


_outputs.defjvp(_outputs_jvp, symbolic_zeros=True)


def _unless_zero(tangents: PyTree) -> PyTree:
    """As arrays, or None if they are all known to be zero."""
    if all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents)):
        return None
    return jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, tangents
    )


def load_calls() -> ModuleType:
    """The module of launches. It imports Triton, which is an extra."""
    from ddpg_jax.backends.kernels import calls

    return calls
