"""Whole updates against a float64 NumPy learner whose gradients are finite differences."""

import copy

import jax
import numpy as np
import pytest
from toys import assert_close

from ddpg_jax import AffineBijector, Config, learner
from ddpg_jax.replay import Batch

LOW, HIGH = np.array([0.0, -5.0, 2.0]), np.array([1.0, 20.0, 2.0])


def relu(x):
    return np.maximum(x, 0)


def actor(p, s):
    return relu(relu(s @ p["W1"] + p["b1"]) @ p["W2"] + p["b2"]) @ p["W3"] + p["b3"]


def critic(architecture, p, s, a):
    if architecture == "paper":
        x = relu(relu(s @ p["W1"] + p["b1"]) @ p["W2"] + a @ p["W2a"] + p["b2"])
    else:
        x = np.hstack([s, a])
        for layer in "12":
            x = x @ p["W" + layer] + p["b" + layer]
            if architecture == "layer_norm":
                x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
            x = relu(x)
    return (x @ p["W3"] + p["b3"])[:, 0]


class Network:
    def __init__(self, state):
        self.weights, self.target = (
            {name: np.array(value, np.float64) for name, value in tree["params"].items()}
            for tree in (state.weights, state.target)
        )
        self.mean, self.square, self.steps = dict.fromkeys(self.weights, 0), {}, 0

    def descend(self, loss, rate, tau):
        self.steps += 1
        before = copy.deepcopy(self.weights)
        for name, value in before.items():
            gradient = np.zeros_like(value)
            for index in np.ndindex(value.shape):
                nudge = np.zeros_like(value)
                nudge[index] = 1e-6
                up, down = (loss(before | {name: value + step}) for step in (nudge, -nudge))
                gradient[index] = (up - down) / 2e-6
            self.mean[name] = 0.9 * self.mean[name] + 0.1 * gradient
            self.square[name] = 0.999 * self.square.get(name, 0) + 0.001 * gradient**2
            size = np.sqrt(self.square[name] / (1 - 0.999**self.steps)) + 1e-8
            self.weights[name] = value - rate * self.mean[name] / (1 - 0.9**self.steps) / size
            self.target[name] = (1 - tau) * self.target[name] + tau * self.weights[name]


def oracle_update(config, pi, q, batch, seen):
    s, s2, r, free = batch.obs, batch.next_obs, batch.reward, HIGH > LOW
    if config.normalize_observations:
        s, s2 = ((x - seen.obs.mean(0)) / seen.obs.std(0) for x in (s, s2))
    if config.reward_scale is not None:
        r = r * config.reward_scale / np.sqrt(np.mean(seen.reward**2))
    a = (2 * batch.action - LOW - HIGH) / np.where(free, HIGH - LOW, 1)
    kind = config.architecture
    y = r + batch.discount * critic(kind, q.target, s2, free * np.tanh(actor(pi.target, s2)))

    def critic_loss(weights):
        return np.mean(batch.weight * (critic(kind, weights, s, a) - y) ** 2)

    def actor_loss(weights):
        raw = actor(weights, s)
        penalty = (config.saturation_penalty or 0) * np.mean(raw**2, 1)
        return np.mean(batch.weight * (penalty - critic(kind, q.weights, s, free * np.tanh(raw))))

    losses = critic_loss(q.weights), actor_loss(pi.weights)
    q.descend(critic_loss, config.critic_lr, config.tau)
    pi.descend(actor_loss, config.actor_lr, config.tau)
    return losses


def random_batch(rng, size=12):
    return Batch(
        obs=3 + 2 * rng.normal(size=(size, 4)),
        action=rng.uniform(LOW, HIGH, (size, 3)),
        reward=5 * rng.normal(size=size) - 2,
        discount=rng.choice([0, 0.9, 0.81], size),
        next_obs=3 + 2 * rng.normal(size=(size, 4)),
        weight=rng.choice([0.0, 1.0], size, p=[0.2, 0.8]),
    )


@pytest.mark.parametrize("preset", ["default", "plain", "paper"])
def test_updates_equal_the_numpy_oracle(preset):
    rng = np.random.default_rng(0)
    config = Config.preset(preset, hidden=(9, 5), actor_lr=0.01, critic_lr=0.03, tau=0.2)
    bounds = AffineBijector(np.float32(LOW), np.float32(HIGH))
    state = learner.init(config, jax.random.key(0), 4, bounds)

    def scrambled(network):  # Targets apart from weights, and outputs far from zero.
        def draw():
            return jax.tree.map(lambda x: np.float32(rng.normal(0, 0.4, x.shape)), network.weights)

        return network.replace(weights=draw(), target=draw())

    seen = random_batch(rng, 50)
    units = state.units.including(np.float32(seen.obs), np.float32(seen.reward), np.ones(50, bool))
    state = learner.LearnerState(scrambled(state.actor), scrambled(state.critic), units)
    pi, q = Network(state.actor), Network(state.critic)

    # Adam's first step is the gradient's sign alone, so later ones are needed to check its size.
    for _ in range(3):
        batch = random_batch(rng)
        raw = jax.tree.map(np.float32, batch)
        given = config, state, learner.in_network_units(config, units, raw)
        losses = (
            learner.critic_loss(state.critic.weights, *given)[0],
            learner.actor_loss(state.actor.weights, *given)[0],
        )
        state = jax.jit(learner.update)(config, state, raw)
        assert_close(losses, oracle_update(config, pi, q, batch, seen))
        for ours, truth in [(state.actor, pi), (state.critic, q)]:
            assert_close(ours.weights["params"], truth.weights)
            assert_close(ours.target["params"], truth.target)
