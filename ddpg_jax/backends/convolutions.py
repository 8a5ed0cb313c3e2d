"""A convolution in the form that XLA runs fastest."""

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
    # Inside a loop, XLA's own gradient of a convolution is over ten times slower than this matmul.
    size, (count, *sides, channels) = len(kernel), x.shape
    height, width = (stride * ((side - size) // stride) + 1 for side in sides)
    windows = [
        lax.slice(x, (0, i, j, 0), (count, i + height, j + width, channels), (1, stride, stride, 1))
        for i in range(size)
        for j in range(size)
    ]
    patches = jnp.concatenate(windows, -1)
    y = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return y.reshape(*patches.shape[:-1], -1)
