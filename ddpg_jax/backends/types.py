"""Names for the values that annotations describe throughout the package.

Arrays are annotated with jaxtyping, as in `Float[Array, "batch obs"]`, and the tests check those
shapes. docs/contributing.md lists the names of the axes.
"""

from typing import Any

import jax
import numpy as np

# Nested containers of arrays.
type PyTree = Any
# A network's weights, as flax's `init` gives them.
type Params = PyTree
# A key from `jax.random.key`.
type PRNGKey = jax.Array
# An array of JAX's or of NumPy's, in code that works on both. Type checkers cannot follow that.
type AnyArray = Any
# One number, which may be traced.
type Scalar = float | np.number | np.ndarray | jax.Array
# A Python bool if it is known while tracing, and otherwise a traced one.
type Predicate = bool | jax.Array
# What `json.loads` returns.
type Json = Any
# A `jax.Device`, whose class type checkers cannot see.
type JaxDevice = Any
# What `jax.jit` returns.
type Jitted = jax.stages.Wrapped
