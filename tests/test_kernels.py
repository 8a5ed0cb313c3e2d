import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from ddpg_jax import kernels


@pytest.mark.parametrize("leading", [(), (6,), (2, 3)])
@pytest.mark.parametrize("width", [1, 5])
def test_matmul_has_the_derivatives_of_a_matmul(leading, width):
    rng = np.random.default_rng(0)
    x, w = (jnp.float32(rng.normal(size=shape)) for shape in [(*leading, 4), (4, width)])
    check_grads(lambda x, w: jnp.tanh(kernels.matmul(x, w)), (x, w), order=2, eps=1e-3, atol=3e-2)


def test_one_kernel_is_one_kernel_and_changes_no_value():
    def function(tree):
        return jax.tree.map(lambda x: 2 * x + 1, tree)

    tree = [jnp.arange(3.0), jnp.ones((2, 2))]
    compiled = jax.jit(lambda tree: kernels.one_kernel(function, tree)).lower(tree).compile()
    jax.tree.map(np.testing.assert_array_equal, compiled(tree), function(tree))
    assert ("xla_cpu_small_call" in compiled.as_text()) == (jax.default_backend() == "cpu")


def test_the_users_xla_flags_win(monkeypatch):
    assert "xla_cpu_prefer_vector_width" in kernels.compiler_options("cpu")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=128")
    assert "xla_cpu_prefer_vector_width" not in kernels.compiler_options("cpu")
    assert kernels.compiler_options("gpu") == {}
