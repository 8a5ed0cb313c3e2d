import numpy as np
import pytest
import scipy.stats

from ddpg_jax.results import stats

SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: -rng.lognormal(size=size),
    "some stuck": lambda rng, size: rng.normal(size=size) - 10 * (rng.random(size) < 0.15),
    "some failed": lambda rng, size: np.where(rng.random(size) < 0.1, -np.inf, rng.random(size)),
}


def test_the_interquartile_mean_is_scipys_and_skips_what_is_to_come():
    rng = np.random.default_rng(0)
    for count in range(1, 30):
        scores = rng.normal(size=count)
        gappy = rng.permutation(np.append(scores, [np.nan] * 3))
        assert stats.interquartile_mean(gappy) == pytest.approx(scipy.stats.trim_mean(scores, 0.25))


def test_a_failure_counts_as_the_worst():
    assert stats.interquartile_mean(np.array([9, -np.inf, 1, 3])) == 2
    assert stats.interquartile_mean(np.array([9, -np.inf, -np.inf, 3])) == -np.inf


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("envs", "seeds"), [(1, 5), (1, 8), (1, 20), (3, 5), (3, 10)])
@pytest.mark.slow
def test_intervals_cover_the_truth_95_times_in_100(shape, envs, seeds):
    rng, offsets = np.random.default_rng(0), 0.7 * np.arange(envs)[:, None]
    truth = scipy.stats.trim_mean(SHAPES[shape](rng, (envs, 10**6)) + offsets, 0.25, None)
    samples = SHAPES[shape](rng, (1000, envs, seeds)) + offsets
    low, high = np.transpose([stats.confidence_interval(sample) for sample in samples])
    assert 0.915 <= np.mean((low <= truth) & (truth <= high)) <= 0.985


def test_with_many_seeds_the_interval_is_scipys_percentile_bootstrap():
    scores = np.random.default_rng(0).normal(size=(2, 300)) + np.array([[0], [1]])

    def pooled(first, second, axis):
        return scipy.stats.trim_mean(np.concatenate([first, second], axis), 0.25, axis)

    ends = scipy.stats.bootstrap(scores, pooled, method="percentile", rng=1).confidence_interval
    assert stats.confidence_interval(scores) == pytest.approx(
        ends, abs=0.05 * (ends.high - ends.low)
    )


def test_the_bootstrap_is_stratified_and_needs_five_seeds():
    assert stats.confidence_interval(np.repeat([[0.0], [1.0]], 6, 1)) == (0.5, 0.5)
    assert np.isnan(stats.confidence_interval(np.ones((3, 4)))).all()
