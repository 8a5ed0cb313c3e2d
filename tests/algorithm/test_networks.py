import jax
import numpy as np
import pytest
from scipy import stats

from ddpg_jax import InputError
from ddpg_jax.algorithm.networks import Actor, Critic, PaperCritic

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
CRITICS = [PaperCritic((8, 6)), Critic((8, 6)), Critic((8,), layer_norm=True)]


def pairs(*leading):
    return np.float32(RNG.normal(size=(*leading, 5))), np.float32(RNG.normal(size=(*leading, 2)))


def test_the_paper_critic_is_the_papers_formula():
    critic, (s, a) = PaperCritic(), pairs(7)
    weights = critic.init(KEY, s, a)
    p = jax.tree.map(np.float64, weights["params"])
    h1 = np.maximum(s @ p["W1"] + p["b1"], 0)
    h2 = np.maximum(h1 @ p["W2"] + a @ p["W2a"] + p["b2"], 0)
    assert (h1.shape, h2.shape) == ((7, 400), (7, 300))
    np.testing.assert_allclose(critic.apply(weights, s, a), (h2 @ p["W3"] + p["b3"])[:, 0], 1e-4)


def test_the_paper_networks_start_in_the_papers_ranges():
    s, a = np.zeros(5), np.zeros(100)
    joint = 1 / np.sqrt(400 + 100)
    critic = {"W1": 5**-0.5, "W2": joint, "W2a": joint, "W3": 3e-3}
    actor = {"W1": 5**-0.5, "W2": 400**-0.5, "W3": 3e-3}
    for weights, limits in [
        (PaperCritic().init(KEY, s, a), critic),
        (Actor(2, (400, 300)).init(KEY, s), actor),
    ]:
        for name, values in weights["params"].items():
            limit = limits[name.replace("b", "W")]
            assert abs(values).max() <= limit
            assert stats.kstest(values.ravel(), stats.uniform(-limit, 2 * limit).cdf).pvalue > 1e-3


@pytest.mark.parametrize("critic", CRITICS)
def test_a_critic_takes_any_leading_axes(critic):
    s, a = pairs(3, 4)
    weights = critic.init(KEY, s[0, 0], a[0, 0])
    values = critic.apply(weights, s, a)
    assert values.shape == (3, 4)
    np.testing.assert_allclose(critic.apply(weights, s[1], a[1]), values[1], atol=1e-7)
    np.testing.assert_allclose(critic.apply(weights, s[1, 2], a[1, 2]), values[1, 2], atol=1e-7)


@pytest.mark.parametrize("critic", CRITICS)
@pytest.mark.parametrize("leading", [(4, 4), (1,), ()])
def test_a_critic_never_broadcasts(critic, leading):
    (s, a), (_, other) = pairs(4), pairs(*leading)
    with pytest.raises(InputError) as error:
        critic.apply(critic.init(KEY, s, a), s, other)
    assert f"{s.shape} and {other.shape}" in str(error.value)


def test_weights_of_another_network_are_refused():
    obs = np.zeros((2, 3), np.float32)
    weights = Actor(1, (4,)).init(jax.random.key(0), obs)
    with pytest.raises(InputError, match=r"W1 must be \(3, 8\), got \(3, 4\)"):
        Actor(1, (8,)).apply(weights, obs)
