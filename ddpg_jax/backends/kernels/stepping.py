"""Taking an optimiser step inside the kernel that computes its gradient.

That is right only if one backward pass gives the whole gradient, which is for the loss to decide:
it might apply the network twice, or penalise its weights. So the gradient is traced, and the
kernel is replaced only if the trace ends in it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ddpg_jax.backends.kernels import perceptron, primitive
from ddpg_jax.backends.kernels.shapes import ADAM_DECAYS, Networks, StepNumbers
from ddpg_jax.backends.types import Params, Predicate, PyTree, Scalar


class Step(NamedTuple):
    """An AdamW step and a Polyak update.

    Attributes:
        steps_before: Adam's count.
        decay: The weight decay for each unit of `rate`.
        tau: The share of the way that the targets move.
        is_taken: If false, nothing changes.
    """

    steps_before: jax.Array
    rate: Scalar
    decay: Scalar
    tau: Scalar
    is_taken: Predicate

    def numbers(self) -> jax.Array:
        """`StepNumbers`, on a last axis."""
        count = jnp.float32(self.steps_before) + 1
        first, second = (1 / (1 - beta**count) for beta in ADAM_DECAYS)
        numbers = StepNumbers(self.rate, self.decay, self.tau, first, second, self.is_taken)
        return jnp.stack([jnp.float32(number) for number in numbers], -1)


class LastPass(NamedTuple):
    """A gradient that is computed but for the backward pass through the network that is trained."""

    operation: perceptron.WeightGradient
    networks: Networks
    arguments: Sequence[Any]

    def stepped(self, state: list[Params], step: Step, plain: Callable[..., Any]) -> list[Params]:
        """Finishes the gradient, and takes a step with it.

        Args:
            state: The weights, Adam's two moments, and the targets if they are to move.
            step: Its numbers.
            plain: The same step in ordinary JAX, as `plain(state, step, gradient)`.
        """
        operation = self.operation

        def fused(state: list[Networks], step: Step, *given: PyTree) -> list[Networks]:
            return perceptron.load_calls().step(operation.shape, state, step.numbers(), *given)

        def unfused(state: list[Networks], step: Step, *given: PyTree) -> list[Networks]:
            return plain(state, step, operation.plain(state[0], *given))

        given = [_like(self.networks, part) for part in state], jax.tree.map(jnp.asarray, step)
        return _like(state, primitive.Operation("step", fused, unfused)(*given, *self.arguments))


def gradient_or_last_pass(
    gradient: Callable[[Any], Any], weights: Params
) -> tuple[Params | LastPass, PyTree]:
    """`gradient(weights)`: a gradient, or a `LastPass` if one will do, and the loss's extras."""
    traced, shapes = jax.make_jaxpr(gradient, return_shape=True)(weights)
    jaxpr, leaves = traced.jaxpr, jax.tree.leaves(weights)
    of_gradient, of_extras = jaxpr.outvars[: len(leaves)], jaxpr.outvars[len(leaves) :]

    for last in jaxpr.eqns:
        found = primitive.arguments_of(last, "weight_gradient")
        if found and last.outvars == of_gradient and last.invars[: len(leaves)] == jaxpr.invars:
            operation, (networks, *arguments) = found
            assert isinstance(operation, perceptron.WeightGradient)
            rest = jaxpr.replace(
                eqns=[equation for equation in jaxpr.eqns if equation is not last],
                outvars=[*jax.tree.leaves(arguments), *of_extras],
                debug_info=jaxpr.debug_info.with_unknown_names(),
            )
            values = jax.core.eval_jaxpr(rest, traced.consts, *leaves)
            arguments, extras = _like((arguments, shapes[1]), values)
            return LastPass(operation, networks, arguments), extras
    return _like(shapes, jax.core.eval_jaxpr(jaxpr, traced.consts, *leaves))


def _like(structure: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(structure), jax.tree.leaves(tree))
