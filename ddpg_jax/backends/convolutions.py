"""A convolution in the form that XLA runs fastest."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ddpg_jax.backends.programs import platform


def convolve(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "size size inputs outputs"],
    stride: int,
) -> Float[Array, "batch _ _ outputs"]:
    """Convolves images with a square kernel, without padding."""
    if platform() != "cpu":
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", dimension_numbers=layout)
    # Inside a loop, XLA's own gradient of a convolution is over ten times slower than a matmul's.
    # This one applies every row of the kernel at once, and the sum then shifts each into place.
    size, outputs = len(kernel), kernel.shape[-1]
    height, width = (stride * ((side - size) // stride) + 1 for side in x.shape[1:3])
    windows = jnp.concatenate(
        [lax.slice_in_dim(x, j, j + width, stride, 2) for j in range(size)], -1
    )
    weights = kernel.transpose(1, 2, 0, 3).reshape(-1, size * outputs)
    products = (windows.reshape(-1, len(weights)) @ weights).reshape(*windows.shape[:-1], -1)
    of_rows = (products[..., i * outputs : (i + 1) * outputs] for i in range(size))
    shifted = (lax.slice_in_dim(y, i, i + height, stride, 1) for i, y in enumerate(of_rows))
    return functools.reduce(jnp.add, shifted)
