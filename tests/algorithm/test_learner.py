"""Whole updates against a float64 NumPy learner whose gradients are finite differences."""

import jax
import numpy as np
import optax
import oracle
import pytest
from oracle import HIGH, LOW
from toys import assert_close

import ddpg_jax as dj
from ddpg_jax.algorithm import categorical, learner
from ddpg_jax.config.presets import PRESETS

SPECS = dj.BoundedArraySpec((4,), np.float32), dj.BoundedArraySpec((3,), np.float32, LOW, HIGH)
SMALL = {"hidden": (5, 5), "actor_hidden": (4,), "actor_lr": 0.01, "critic_lr": 0.03, "tau": 0.2}
CASES = {
    **{name: (name, {"atoms": 7} if "atoms" in PRESETS[name] else {}) for name in PRESETS},
    # test_crossq.py has the oracle for its batch renormalisation.
    "crossq": ("crossq", {"architecture": "plain", "tau": None}),
    "large": ("large", {"atoms": 7, "hidden": (3, 3), "actor_hidden": (3,)}),
    "mean of three, clipped": (
        "td3",
        {"critics": 3, "target_reduction": "mean", "actor_reduction": "mean", "gradient_clip": 0.2},
    ),
    "twin categorical": ("td3", {"atoms": 5, "reward_scale": 2.0, "target_noise": 0.6}),
    "categorical sac": (
        "sac",
        {
            "atoms": 5,
            "value_min": -9,
            "value_max": 4,
            "target_reduction": "mean",
            "policy_delay": 2,
        },
    ),
}


def random_batch(rng, size=12):
    return dj.Batch(
        obs=3 + 2 * rng.normal(size=(size, 4)),
        action=rng.uniform(LOW, HIGH, (size, 3)),
        reward=5 * rng.normal(size=size) - 2,
        discount=rng.choice([0, 0.9, 0.81], size),
        next_obs=3 + 2 * rng.normal(size=(size, 4)),
        weight=rng.choice([0.0, 1.0], size, p=[0.2, 0.8]),
        importance=rng.uniform(0.2, 1, size),
        noise=rng.normal(size=(2, size, 3)),
    )


def as_dicts(weights):
    if weights is None:
        return []
    networks = weights if isinstance(weights, tuple) else [weights]
    return [
        {name: np.array(x, np.float64) for name, x in variables["params"].items()}
        for variables in networks
    ]


@pytest.mark.parametrize("case", CASES)
def test_updates_equal_the_numpy_oracle(case):
    assert_updates_equal_the_oracle(case, kernels="xla")


def assert_updates_equal_the_oracle(case, kernels):
    rng, (preset, changes) = np.random.default_rng(0), CASES[case]
    changes = changes | {"kernels": kernels, "precision": "float32"}
    config = dj.Config.preset(preset, **SMALL | {"num_envs": 50, "temperature_lr": 0.1} | changes)
    observed = random_batch(rng, 50)

    @jax.jit
    def start():
        step = dj.Transition.of(
            observed.obs, observed.action, observed.reward, observed.next_obs, False
        )
        return learner.observe(config, learner.init(config, 0, *SPECS), step)

    def scrambled(network):  # Targets apart from weights, and outputs far from zero.
        def draw(tree):
            return jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), tree)

        return network.replace(weights=draw(network.weights), target=draw(network.target))

    @jax.jit
    def update(state, batch, step):
        given = config, state, learner.normalize(config, state, batch)
        with jax.default_matmul_precision("highest"):
            critic_loss = dj.losses.critic_loss(state.critic.weights, *given)[0]
            actor_loss = dj.losses.actor_loss(state.actor.weights, *given)[0]
        state, info = learner.update(config, state, batch, step)
        return state, (critic_loss, actor_loss, info["error"])

    state = start()
    state = state.replace(actor=scrambled(state.actor), critic=scrambled(state.critic))
    adams = (
        oracle.Adam(as_dicts(n.weights), as_dicts(n.target), config.adam_beta1 or 0.9)
        for n in (state.actor, state.critic)
    )
    truth = oracle.Learner(config, *adams, observed)

    # Adam's first step is the gradient's sign alone, so later ones are needed to check its size.
    for step in range(3):
        batch = random_batch(rng)
        state, losses = update(state, jax.tree.map(np.float32, batch), step)
        assert_close(losses, truth.update(batch, step), 3e-4)
        for ours, theirs in [(state.actor, truth.actor), (state.critic, truth.critics)]:
            assert_close(as_dicts(ours.weights), theirs.weights, 3e-4)
            assert_close(as_dicts(ours.target), theirs.targets, 3e-4)
    if config.temperature:
        assert state.temperature.weights == pytest.approx(np.log(truth.alpha), abs=1e-4)


@pytest.mark.parametrize("atoms", [2, 11, 51])
def test_the_projection_equals_the_papers_algorithm_and_keeps_mass_and_mean(atoms):
    rng, support = np.random.default_rng(atoms), np.linspace(-3, 7, atoms)
    values = rng.uniform(-5, 9, (40, atoms))
    values[0], values[1] = support, support[1]  # Exactly on atoms, where a naive one loses mass.
    probs = rng.dirichlet(np.ones(atoms), 40)
    ours = np.asarray(categorical.project(*map(np.float32, (values, probs, support))))
    assert_close(ours, oracle.project(values, probs, support), 1e-5)
    assert_close(ours.sum(1), np.ones(40), 1e-5)
    assert_close(ours @ support, (probs * values.clip(-3, 7)).sum(1), 1e-4)


def test_a_stochastic_actors_density_is_that_of_its_samples():
    config = dj.Config.preset("sac", hidden=(4,))
    state = learner.init(config, 0, SPECS[0], dj.BoundedArraySpec((), np.float32, 3, 5))
    noise = np.linspace(-4, 4, 2001, dtype=np.float32)[:, None]
    choice = dj.losses.choose(config, state, state.actor.weights, np.ones((2001, 4)), noise)
    mass = np.trapezoid(np.exp(choice.log_prob[:1251]), choice.action[:1251, 0])
    assert mass == pytest.approx(
        0.8413, abs=2e-3
    )  # The probability that a normal number is below 1.
    far = dj.losses.choose(config, state, state.actor.weights, np.ones((1, 4)), 30 + noise[:1])
    assert np.isfinite(far.log_prob).all()


def test_each_loss_gets_a_key_of_its_own():
    observed = []

    def loss(weights, config, state, batch):
        observed.extend(map(jax.random.key_data, [batch.key, *jax.random.split(batch.key, 3)]))
        return optax.tree.sum(weights)

    config = dj.Config(hidden=(2,), critic_loss=loss, actor_loss=loss)
    batch = dj.Batch(*[None] * 6, key=jax.random.key(0))
    for loss_fn in (learner.critic_loss, learner.actor_loss):
        loss_fn(np.float32(0), config, None, batch)
    assert len({tuple(key.tolist()) for key in observed}) == 8
