import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ddpg_jax import AffineBijector, Chain, TanhBijector

TANH = TanhBijector()
LOW, HIGH = np.float32([0, -5]), np.float32([1, 20])
SQUASH = Chain((TANH, AffineBijector(LOW, HIGH)))


@pytest.mark.parametrize(
    "bijector",
    [TANH, AffineBijector(3.0, -1.0), Chain((TANH, AffineBijector(0.1, 7.0))), Chain((TANH, TANH))],
)
def test_a_bijector_agrees_with_autodiff_and_inverts(bijector):
    x = jnp.arange(-12, 13) / 4
    slope = jax.vmap(jax.grad(bijector.forward))(x)
    np.testing.assert_allclose(bijector.log_abs_det_jacobian(x), np.log(abs(slope)), atol=1e-4)
    np.testing.assert_array_equal(np.sign(slope), np.broadcast_to(bijector.sign, x.shape))
    np.testing.assert_allclose(bijector.inverse(bijector.forward(x)), x, atol=1e-4)
    assert bijector.domain.check(x).all()
    assert bijector.codomain.check(bijector.forward(x)).all()


def test_the_log_determinant_holds_far_into_the_tails():
    x = np.float32([-100, -20, -9, 0, 1e-3, 9, 20, 100])
    truth = -2 * np.log(np.cosh(x.astype(np.float64)))
    np.testing.assert_allclose(TANH.log_abs_det_jacobian(x), truth, rtol=1e-6, atol=1e-6)
    gradient = jax.vmap(jax.grad(TANH.log_abs_det_jacobian))(x)
    np.testing.assert_allclose(gradient, -2 * np.tanh(x.astype(np.float64)), atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "edge"),
    [
        (jnp.float64, 0.99999997),
        (jnp.float32, 1 - 2.0**-24),
        (jnp.float16, 1 - 2.0**-11),
        (jnp.bfloat16, 1 - 2.0**-8),
    ],
)
@pytest.mark.without_nan_check
def test_the_inverse_is_finite_at_the_ends_and_hides_nothing_beyond(dtype, edge):
    with jax.enable_x64(dtype == jnp.float64):
        x = TANH.inverse(jnp.array([-1, 1, 1 + jnp.finfo(dtype).eps, -2, np.nan], dtype))
        assert x.dtype == dtype
        x, tolerance = np.asarray(x, np.float64), 1e-8 + 2 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(x[:2], np.arctanh([-edge, edge]), rtol=tolerance)
    assert np.isnan(x[2:]).all()


@pytest.mark.without_nan_check
def test_constraints_check_values():
    assert TANH.domain.check(jnp.array([1e30, np.inf, np.nan])).tolist() == [True, False, False]
    assert TANH.codomain.check(jnp.array([-1, 1, 1.001])).tolist() == [True, True, False]


def test_a_chain_reports_its_own_domain_and_codomain():
    np.testing.assert_array_equal([SQUASH.codomain.low, SQUASH.codomain.high], [LOW, HIGH])
    assert SQUASH.codomain.check(jnp.array([15.0, 15.0])).tolist() == [False, True]
    assert SQUASH.domain.check(1e6)
    other_way = Chain((AffineBijector(20.0, -5.0), TANH))
    assert (other_way.codomain.low, other_way.codomain.high, other_way.sign) == (-1, 1, -1)


def test_rounding_never_crosses_any_bounds():
    rng = np.random.default_rng(0)
    low, high = np.sort(np.float32(rng.normal(size=(2, 5000)) * 10 ** rng.uniform(-3, 4, 5000)), 0)
    high[:100] = low[:100]
    chain = Chain((TANH, AffineBijector(low, high)))
    for x in (-100.0, -7.9, 0.3, 7.9, 100.0):
        y = chain.forward(x)
        assert ((low <= y) & (y <= high)).all()
        assert np.isfinite(chain.inverse(y)).all()
    np.testing.assert_array_equal([chain.forward(-100.0), chain.forward(100.0)], [low, high])
    assert np.isnan(chain.inverse(high + abs(high) + abs(low))).all()
