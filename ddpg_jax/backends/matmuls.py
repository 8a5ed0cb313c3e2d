"""A dense layer in the form that XLA runs fastest, and the precision in which it multiplies.

The CPU's form makes few kernels. On a GPU it would make more, and move more bytes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ddpg_jax.backends.programs import is_tuned, one_kernel, platform
from ddpg_jax.backends.types import PyTree

_in_bfloat16 = jax.make_user_context(default_value=False)
# Up to this many inputs, a layer takes less time than calling the matmul library does.
_THIN = 8
# Past this many numbers, adding a row while transposing is slower than summing the gradient.
_LARGEST_WITH_ONES = 2**14
# Of JAX's names for a matmul's precision.
_AT_MOST_TF32 = {None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32"}


@contextlib.contextmanager
def multiplying_in(precision: str) -> Iterator[None]:
    """Sets the precision of the networks traced inside. A CPU heeds only `compute_dtype`."""
    setting = {"float32": "highest", "bfloat16": "BF16_BF16_F32"}.get(precision)
    users = jax.default_matmul_precision(setting) if setting else contextlib.nullcontext()
    with users, _in_bfloat16(precision == "bfloat16"):
        yield


def compute_dtype() -> type:
    """The dtype of the built-in networks' hidden layers."""
    return jnp.bfloat16 if _in_bfloat16.value else jnp.float32


def gpu_operands() -> Literal["tf32", "float32", "bfloat16"]:
    """What a kernel of ours rounds to here: never fewer bits than XLA's matmul would keep."""
    if _in_bfloat16.value:
        return "bfloat16"
    asked = jax.default_matmul_precision.value
    return "tf32" if asked in _AT_MOST_TF32 else "float32"


def dense(
    x: Float[Array, "*batch inputs"],
    weights: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"],
    relu: bool,
) -> Float[Array, "*batch outputs"]:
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

    if is_tuned() and x.ndim == 2 and len(weights) <= _THIN:
        return one_kernel(thin, x, weights, bias)
    return finish(_matmul(x, weights), bias)


@_dense_on_cpu.defjvp
def _dense_jvp(relu: bool, primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    (x, weights, bias), (dx, dweights, dbias) = primals, tangents
    y = _dense_on_cpu(x, weights, bias, relu)
    if x.ndim != 2 or weights.shape[1] == 1:
        through_weights = _matmul(x, dweights) + jnp.broadcast_to(dbias, y.shape)
    elif x.size <= _LARGEST_WITH_ONES:
        through_weights = _transposed_matmul(
            _over_ones, x, jnp.concatenate([dweights, dbias[None]])
        )
    else:
        through_weights = _transposed_matmul(jnp.transpose, x, dweights) + dbias[None]
    dy = _matmul(dx, weights) + through_weights
    return y, jnp.where(y > 0, dy, 0) if relu else dy


def _transposed_matmul(
    transpose: Callable[..., Any], x: jax.Array, dweights: jax.Array
) -> jax.Array:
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
