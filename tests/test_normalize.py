import jax
import numpy as np
import pytest

from ddpg_jax.algorithm.normalize import Moments

including = jax.jit(Moments.including)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e4, 0), (1e-6, 0), (0.05, 1e3)])
@pytest.mark.parametrize("rows", [1, 7])
def test_moments_equal_numpys_over_the_valid_rows(scale, offset, rows):
    rng = np.random.default_rng(0)
    data = np.float32(offset + scale * rng.normal(size=(300, rows, 2)))
    valid = rng.random((300, rows)) < 0.8
    valid[0], data[~valid] = False, np.nan
    moments = Moments.empty((2,))
    for batch, mask in zip(data, valid, strict=True):
        moments = including(moments, batch, mask)
    kept = np.float64(data[valid])
    assert moments.count == len(kept)
    np.testing.assert_allclose(moments.mean, kept.mean(0), atol=0.02 * scale)
    np.testing.assert_allclose(moments.variance, kept.var(0), rtol=0.01)
    np.testing.assert_allclose(moments.standardize(data[valid]).std(0), 1, rtol=0.03)


def test_a_constant_feature_stays_near_zero_and_a_surprise_stays_bounded():
    constants = np.tile(np.float32([0, 0.1, -1234.567]), (7, 1))
    moments = Moments.empty((3,))
    for _ in range(50):
        moments = including(moments, constants, np.ones(7, bool))
    assert abs(moments.standardize(constants)).max() < 0.2
    np.testing.assert_array_equal(moments.standardize(constants + 1), 10)
