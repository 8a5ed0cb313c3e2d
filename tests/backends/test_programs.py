import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import assert_close, assert_same_bits

from ddpg_jax.backends import loops, matmuls, programs

ON_CPU = jax.default_backend() == "cpu"


@pytest.mark.parametrize("shape", [(4,), (6, 4), (6, 20), (200, 100), (2, 3, 4)])
@pytest.mark.parametrize(("width", "relu"), [(1, False), (5, False), (5, True)])
@pytest.mark.parametrize("tuned", [False, ON_CPU])
def test_dense_equals_the_plain_layer_in_value_and_derivatives(shape, width, relu, tuned):
    def plain(x, weights, bias, relu):
        y = x @ weights + jnp.expand_dims(bias, range(x.ndim - 1))
        return jax.nn.relu(y) if relu else y

    def derivatives(layer):
        def loss(args):
            return jnp.sin(layer(*args, relu)).sum()

        return programs.jit(lambda x: jax.jvp(jax.value_and_grad(loss), (x,), (x,)), tuned)(args)

    rng = np.random.default_rng(0)
    args = [jnp.float32(rng.normal(0, 0.3, size)) for size in [shape, (shape[-1], width), width]]
    assert_close(derivatives(matmuls.dense), derivatives(plain))


def test_a_packed_loop_equals_a_plain_one():
    def body(i, carry):
        first, second, flags, count, numbers, large = carry
        numbers = [x + i + jax.random.uniform(second) for x in numbers]
        return second, jax.random.fold_in(first, i), [~x for x in flags], count + 1, numbers, -large

    flags, numbers = [jnp.bool_(True), jnp.zeros(3, bool)], [jnp.ones(n) for n in [(), 0, (2, 3)]]
    carry = *jax.random.split(jax.random.key(0)), flags, jnp.int32(2**30), numbers, jnp.ones(5000)
    packed = loops.packed_loop(5, body, carry, leave_alone=numbers[2])
    assert_same_bits(packed[2:], jax.lax.fori_loop(0, 5, body, carry)[2:])


def test_one_kernel_is_used_only_where_its_options_are_set():
    def function(tree):
        return jax.tree.map(lambda x: 2 * x + 1, tree)

    tree = [jnp.arange(3.0), jnp.ones((1000, 1000))]
    shared = jax.jit(lambda x: programs.one_kernel(function, x))
    for tuned in (ON_CPU, False):
        compiled = programs.jit(lambda x: shared(x), tuned).lower(tree).compile()
        assert_same_bits(compiled(tree), function(tree))
        assert ("xla_cpu_small_call" in compiled.as_text()) == tuned


def test_what_is_computed_once_keeps_its_bits():
    tree = {"a": jnp.float32([[1e-30, -np.inf]]), "b": jnp.int32([3, 0]), "c": jnp.bool_(True)}
    result = programs.jit(programs.computed_once, ON_CPU)(tree)
    assert_same_bits(result, tree)
    assert [x.dtype for x in result.values()] == [x.dtype for x in tree.values()]


def test_tuning_gives_way_to_an_outer_jit_and_to_the_users_flags(monkeypatch):
    assert programs.can_tune("cpu")
    assert not programs.can_tune("gpu")
    assert not jax.jit(lambda: programs.can_tune("cpu"))()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=128")
    assert not programs.can_tune("cpu")
