import functools

import jax
import numpy as np
import pytest
from scipy import signal, stats

import ddpg_jax as dj
from ddpg_jax.algorithm import noise


@functools.cache
def series(**changes):
    """`[steps, independent series]`."""
    config = dj.Config(num_envs=32, **changes)
    white = jax.random.normal(jax.random.key(0), (2**14 + 1, *noise.white_shape(config, 2)))
    step = functools.partial(noise.step, config, key=None)
    values = jax.lax.scan(step, noise.init(config, white[0], None), white[1:])[1]
    return np.asarray(values).reshape(2**14, 64)


@pytest.mark.parametrize("correlation", [None, 0.5, 0.9])
def test_gaussian_noise_has_the_autocorrelation_that_it_claims(correlation):
    x = series(noise_correlation=correlation)
    for lag in (1, 2, 5, 20):
        assert np.mean(x[lag:] * x[:-lag]) == pytest.approx((correlation or 0) ** lag, abs=0.015)


def test_pink_noise_has_equal_power_in_every_octave():
    frequency, power = signal.welch(series(noise="pink"), nperseg=2**13, axis=0)
    octaves = [(2.0**-i <= frequency) & (frequency < 2.0 ** (1 - i)) for i in range(3, 12)]
    shares = np.array([power[octave].sum() for octave in octaves])
    np.testing.assert_allclose(shares, shares.mean(), rtol=0.2)
    band = (frequency > 1e-3) & (frequency < 0.25)
    slope = np.polyfit(np.log(frequency[band]), np.log(power[band].mean(1)), 1)[0]
    assert slope == pytest.approx(-1, abs=0.07)


@pytest.mark.parametrize("changes", [{"noise": "pink"}, {"noise_correlation": 0.9}])
def test_every_value_is_standard_normal_from_the_first_step(changes):
    x = series(**changes)
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=0.04)
    assert stats.kstest(x[0], "norm").pvalue > 0.01
    assert abs(np.corrcoef(np.diff(x, axis=0).T) - np.eye(64)).max() < 0.05


@pytest.mark.parametrize(("decay", "quarter"), [("linear", 0.8), ("cosine", 0.2 + 0.8 * 0.85355)])
def test_schedules_follow_their_own_horizons(decay, quarter):
    config = dj.Config(decay=decay, lr_decay_steps=400, lr_decay_to=0.2, noise_decay_steps=100)
    config = config.replace(noise_scale_min=0.1, priority_exponent=0.5, importance_steps=200)
    assert config.at(0).critic_lr == pytest.approx(2e-3)
    now, late = config.at(100), config.at(1e12)
    assert (now.actor_lr, late.critic_lr) == pytest.approx((2e-3 * quarter, 4e-4), rel=1e-4)
    assert (now.noise_scale, now.noise_scale_min) == pytest.approx((0.05, 0.01), rel=1e-4)
    assert (now.importance_exponent, late.importance_exponent) == pytest.approx((0.7, 1))
