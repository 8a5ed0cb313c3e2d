"""An agent's PRNG keys, which depend only on its seed, their purpose and the step.

A seed is held as its root: the two uint32 words of a threefry key, which NumPy can store.
"""

import enum
import hashlib
import math
import struct
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from ddpg_jax.backends.counter import Counter
from ddpg_jax.backends.types import AnyArray, PRNGKey
from ddpg_jax.errors import InputError

# Of JAX's generators, this one gives the same numbers under any vmap or sharding.
_GENERATOR = "threefry2x32"

# The two words of a key, or of each key in a batch.
type KeyData = UInt32[AnyArray, "... 2"]


class Purpose(enum.IntEnum):
    """What a key is for. Each purpose has its own independent stream."""

    INIT = 0
    TRAIN = 1
    EVALUATE = 2
    REEVALUATE = 3


def root(seed: Any) -> KeyData:
    """Returns the root of an integer seed or a PRNG key, and refuses anything else."""
    dtype, shape = getattr(seed, "dtype", np.dtype(type(seed))), getattr(seed, "shape", ())
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        if jax.random.key_impl(seed) == _GENERATOR:
            return jax.random.key_data(seed)
        return jax.random.bits(seed, (2,), jnp.uint32)
    if dtype == np.uint32 and shape == (2,):
        return seed
    if jnp.issubdtype(dtype, jnp.integer) and shape == ():
        if isinstance(seed, jax.core.Tracer):
            return jnp.stack([jnp.uint32(0), jnp.uint32(seed)])
        if 0 <= int(seed) < 2**32:  # JAX would silently keep only the low word of a larger one.
            return np.array([0, int(seed)], np.uint32)
    raise InputError(f"A seed is an integer from 0 to 2**32 - 1, or one PRNG key; got {seed!r}.")


def key_of(seed: int | PRNGKey) -> PRNGKey:
    """Returns a key of training's generator. JAX's default may draw other numbers under `vmap`."""
    return wrap(root(seed))


def seed_of(root: KeyData) -> int:
    """Returns a root as one integer. That of a split key can need all 64 bits."""
    high, low = map(int, root)
    return high << 32 | low


def root_of(seed: int) -> KeyData:
    """Inverts `seed_of`."""
    return np.array(divmod(seed, 2**32), np.uint32)


def derive(root: KeyData, purpose: Purpose, step: Counter) -> PRNGKey:
    """Returns an agent's key for one purpose at one step."""
    # The purpose shares a word with the top of the count, which saves a hash.
    key = jax.random.fold_in(wrap(root), 4 * step.high + int(purpose))
    return jax.random.fold_in(key, step.low)


def episode_seeds(root: KeyData, purpose: Purpose, step: int, index: int) -> tuple[int, int]:
    """Returns two seeds for episode `index` of a host environment.

    The first is for the simulator, and fits a C int. The second is for sampling `env_ranges`.
    """
    message = struct.pack("<2I3Q", *map(int, root), purpose, step, index)
    first, second = struct.unpack("<IQ", hashlib.blake2b(message, digest_size=12).digest())
    return first >> 1, second


def words(key: PRNGKey, *shapes: tuple[int, ...]) -> list[UInt32[Array, "..."]]:
    """Draws random bits of each shape in one call, since each such call is slow to compile."""
    sizes = [math.prod(shape) for shape in shapes]
    pieces = jax.lax.split(jax.random.bits(key, (sum(sizes),), jnp.uint32), sizes)
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def is_key(array: AnyArray) -> bool:
    """Whether an array holds PRNG keys."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_data(array: AnyArray) -> AnyArray:
    """Returns the words of an array of keys, which NumPy can store. Other arrays are unchanged."""
    return jax.random.key_data(array) if is_key(array) else array


def from_data(data: AnyArray, like: AnyArray) -> AnyArray:
    """Inverts `as_data`, for an array of the same kind as `like`."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like)) if is_key(like) else data


def wrap(words: KeyData) -> PRNGKey:
    """Makes a key from each pair of words on the last axis."""
    return jax.random.wrap_key_data(words, impl=_GENERATOR)
