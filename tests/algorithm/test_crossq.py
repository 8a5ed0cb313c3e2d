"""CrossQ's updates against float64 NumPy, with batch renormalisation as Ioffe (2017) gives it."""

import jax
import numpy as np
import oracle
import pytest
from algorithm.test_learner import SPECS, random_batch
from flax import traverse_util
from oracle import FREE, HIGH, LOW
from scipy import stats
from toys import assert_close, sweep

import ddpg_jax as dj


def flat(tree):
    leaves = traverse_util.flatten_dict(tree, sep="/")
    return {name: np.array(x, np.float64) for name, x in leaves.items()}


class Network:
    def __init__(self, variables):
        self.params, self.running = flat(variables["params"]), flat(variables["batch_stats"])

    def __call__(self, x, train=False, is_probe=False):
        """A probe is a finite difference: r and d are constants to it, and it records nothing."""
        for layer in range(1, last := 1 + sum(name[0] == "W" for name in self.params)):
            x = self.renormalized(f"norm{layer}/", x, train, is_probe)
            x = x @ self.params[f"W{layer}"] + self.params[f"b{layer}"]
            x = oracle.relu(x) if layer < last - 1 else x
        return x

    def renormalized(self, name, x, train, is_probe):
        mean, variance = self.running[name + "mean"], self.running[name + "variance"]
        if not train:
            y = (x - mean) / np.sqrt(variance + 1e-3)
        else:
            std, running_std = np.sqrt(x.var(0) + 1e-3), np.sqrt(variance + 1e-3)
            if not is_probe:
                r = np.clip(std / running_std, 1 / 3, 3)
                d = np.clip((x.mean(0) - mean) / running_std, -5, 5)
                vars(self)[name] = (r, d) if self.running[name + "passes"] >= 100_000 else (1, 0)
                self.running[name + "mean"] = 0.99 * mean + 0.01 * x.mean(0)
                self.running[name + "variance"] = 0.99 * variance + 0.01 * x.var(0)
                self.running[name + "passes"] = min(self.running[name + "passes"] + 1, 100_000)
            r, d = vars(self)[name]
            y = (x - x.mean(0)) / std * r + d
        return self.params[name + "scale"] * y + self.params[name + "bias"]


def sample(output, noise):
    mean, deviation = output[:, :3], np.exp(np.clip(output[:, 3:], -20, 2))
    u = mean + deviation * noise
    log_density = stats.norm.logpdf(u, mean, deviation) + 2 * np.log(np.cosh(u))
    return FREE * np.tanh(u), log_density[:, FREE].sum(1)


@pytest.mark.slow
def test_updates_equal_the_numpy_oracle_across_the_end_of_the_warm_up():
    rng, sizes = np.random.default_rng(0), {"hidden": (5, 4), "actor_hidden": (4,)}
    config = dj.Config.preset("crossq", **sizes, policy_delay=2, temperature_lr=0, temperature=0.3)
    config = config.replace(actor_lr=0.01, critic_lr=0.02)
    state = jax.jit(lambda: dj.learner.init(config, 0, *SPECS))()

    def scrambled(path, x):
        if (name := path[-1].key) == "passes":
            return np.float32(99_999)
        low, high = {"variance": (0.01, 2), "scale": (0.5, 1.5)}.get(name, (-0.5, 0.5))
        return np.float32(rng.uniform(low, high, x.shape))

    actor, critic = (
        network.replace(weights=jax.tree.map_with_path(scrambled, network.weights))
        for network in (state.actor, state.critic)
    )
    state, update = state.replace(actor=actor, critic=critic), jax.jit(dj.learner.update)
    assert (state.actor.target, state.critic.target) == (None, None)
    actor, critics = Network(actor.weights), [*map(Network, critic.weights)]
    actor_adam, critic_adam = (
        oracle.Adam([x.params for x in networks], [], 0.5) for networks in ([actor], critics)
    )

    def oracle_update(batch, step):
        action = (2 * batch.action - LOW - HIGH) / np.where(FREE, HIGH - LOW, 1)
        next_action, log_density = sample(actor(batch.next_obs), batch.noise[0])
        both = np.block([[batch.obs, action], [batch.next_obs, next_action]])
        next_q = np.min([critic(both, True)[40:, 0] for critic in critics], 0)
        y = batch.reward + batch.discount * (next_q - 0.3 * log_density)

        def critic_loss():
            errors = [critic(both, True, is_probe=True)[:40, 0] - y for critic in critics]
            return np.mean(batch.weight * batch.importance * np.square(errors).sum(0))

        def actor_loss():
            action, log_density = sample(actor(batch.obs, True, is_probe=True), batch.noise[1])
            q = np.min([critic(np.hstack([batch.obs, action]))[:, 0] for critic in critics], 0)
            return np.mean(batch.weight * (0.3 * log_density - q))

        critic_adam.descend(critic_loss, 0.02)
        if step % 2 == 0:
            actor(batch.obs, True)
            actor_adam.descend(actor_loss, 0.01)

    for step in range(5):
        batch = random_batch(rng, 40)
        state, _ = update(config, state, jax.tree.map(np.float32, batch), step)
        oracle_update(batch, step)
        ours = map(Network, [state.actor.weights, *state.critic.weights])
        for new, right in zip(ours, [actor, *critics], strict=True):
            assert_close((new.params, new.running), (right.params, right.running), 5e-4)


def test_the_preset_has_its_authors_values():
    config = dj.Config.preset("crossq")
    assert (config.hidden, config.actor_hidden, config.batch_size) == ((2048,) * 2, (256,) * 2, 256)
    assert (config.actor_lr, config.critic_lr, config.temperature_lr) == (1e-3,) * 3
    assert (config.adam_beta1, config.policy_delay, config.critics, config.tau) == (0.5, 3, 2, None)
    assert (config.temperature, config.actor_reduction, config.updates_per_step) == (1, "min", 1)


@pytest.mark.slow
def test_it_learns_pendulum_in_10_000_steps_with_narrower_critics():
    config = dj.Config.preset("crossq", steps=10_000, hidden=(256, 256), eval_episodes=128)
    assert sweep("Pendulum-v1", config, seeds=8).members.final_return.median() > -200
