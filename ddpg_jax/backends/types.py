"""Names for the values that annotations describe throughout the package.

Arrays are annotated with jaxtyping, as in `Float[Array, "batch obs"]`, and the tests check those
shapes. docs/contributing.md lists the names of the axes.
"""

from typing import Any, TypeAlias

import jax
import numpy as np

# Nested containers of arrays.
PyTree: TypeAlias = Any
# A network's weights, as flax's `init` gives them.
Params: TypeAlias = PyTree
# A key from `jax.random.key`.
PRNGKey: TypeAlias = jax.Array
# An array of JAX's or of NumPy's, in code that works on both. Type checkers cannot follow that.
AnyArray: TypeAlias = Any
# One number, which may be traced.
Scalar: TypeAlias = float | np.number | np.ndarray | jax.Array
# A Python bool if it is known while tracing, and otherwise a traced one.
Predicate: TypeAlias = bool | jax.Array
# What `json.loads` returns.
Json: TypeAlias = Any
# A `jax.Device`, whose class type checkers cannot see.
JaxDevice: TypeAlias = Any
# What `jax.jit` returns.
Jitted: TypeAlias = jax.stages.Wrapped
