"""Networks with batch statistics, dropout and flags, in linen and in NNX."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm.test_learner import SPECS, random_batch
from flax import nnx
from policies.test_export import assert_exports_agree
from toys import TINY, Slider, assert_close, assert_same_bits, assert_same_runs, sweep

import ddpg_jax as dj

BATCH = jax.tree.map(np.float32, random_batch(np.random.default_rng(0)))
RAW = dj.Config(hidden=(4,), normalize_observations=False, reward_scale=None, tau=0.25)


class Linen(nn.Module):
    outputs: int = 1

    @nn.compact
    def __call__(self, *inputs, train):
        x = nn.BatchNorm(not train, momentum=0.9)(jnp.concatenate(inputs, -1))
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(nn.Dense(16)(x)))
        return nn.Dense(self.outputs)(x)


class Critic(nnx.Module):
    def __init__(self, obs_size, action_size, rngs, outputs=1):
        size = obs_size + action_size
        self.norm = nnx.BatchNorm(size, momentum=0.9, rngs=rngs)
        self.layers = nnx.List(
            [nnx.Linear(size, 16, rngs=rngs), nnx.Linear(16, outputs, rngs=rngs)]
        )
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.offset = jax.random.normal(rngs(), (1, 16))  # Not a variable, and still to be kept.

    def __call__(self, *inputs):
        x = self.layers[0](self.norm(jnp.concatenate(inputs, -1))) + self.offset
        return self.layers[1](self.dropout(nnx.relu(x)))


def make_actor(obs_size, action_size, rngs):
    return Critic(obs_size, 0, rngs, outputs=action_size)


def updated(config, times=1):
    @jax.jit
    def run():
        states = [dj.learner.init(config, 0, *SPECS)]
        for _ in range(times):
            states.append(dj.learner.update(config, states[-1], BATCH)[0])
        return states

    return run()


def running_mean(weights):
    if "state" in weights:
        return weights["state"]["norm.mean"]
    return weights["batch_stats"]["BatchNorm_0"]["mean"]


@pytest.mark.parametrize(("actor", "critic"), [(Linen(3), Linen()), (make_actor, Critic)])
@pytest.mark.slow
def test_statistics_follow_the_batch_once_an_update_and_only_params_are_trained(actor, critic):
    config = RAW.replace(actor=actor, critic=critic, critics=2, weight_decay=0.5)
    first, state = updated(config)
    for weights in state.actor.weights, *state.critic.weights:
        assert_close(running_mean(weights)[:4], 0.1 * BATCH.obs.mean(0), 1e-6)
    assert_close(running_mean(state.critic.target[1])[:4], 0.025 * BATCH.obs.mean(0), 1e-6)
    assert list(state.actor.optimizer[0].mu) == ["params"]
    one, other = (optax.tree.norm(x["params"]) for x in first.critic.weights)
    assert one != other

    def outputs(weights, train):
        return dj.losses.outputs(config, weights, BATCH.obs, BATCH.action, train=train)[0]

    outputs, weights = jax.jit(outputs, static_argnums=1), state.critic.weights
    rekeyed = [x | {"random_key": first.critic.weights[0]["random_key"]} for x in weights]
    assert_same_bits(outputs(weights, None), outputs(rekeyed, False))
    assert (outputs(weights, True) != outputs(rekeyed, True)).any()
    networks = [x for y in (first, state) for x in (*y.critic.weights, *y.critic.target)]
    assert len({tuple(x["random_key"].tolist()) for x in networks}) == 8


def test_statistics_are_the_mean_over_a_custom_losss_passes_even_under_vmap():
    def loss(weights, config, state, batch):
        def value(shift):
            return dj.losses.value(config, state, weights, batch.obs + shift, batch.action).sum()

        unseen = dj.losses.outputs(config, weights, batch.obs + 99, batch.action, train=False)
        return jax.vmap(value)(jnp.float32([1, 2])).sum() + value(6) + unseen[0].sum()

    _, state = updated(RAW.replace(critic=Linen(), critic_loss=loss))
    assert_close(running_mean(state.critic.weights[0])[:4], 0.1 * (BATCH.obs.mean(0) + 3), 1e-5)


def test_statistics_survive_a_gradient_penalty_and_a_penalty_on_every_leaf():
    def loss(weights, config, state, batch):
        value = functools.partial(dj.losses.value, config, state, weights, batch.obs)
        q, pull_back = jax.vjp(value, batch.action)
        sizes = sum(jnp.float32(abs(x)).sum() for x in jax.tree.leaves(weights))
        return q.sum() + (pull_back(jnp.ones_like(q))[0] ** 2).sum() + sizes

    _, state = updated(RAW.replace(critic=Linen(), critic_loss=loss))
    assert_close(running_mean(state.critic.weights[0])[:4], 0.1 * BATCH.obs.mean(0), 1e-5)


def test_weight_norm_is_stored_what_is_sown_is_dropped_and_a_key_is_kept_only_if_used(tmp_path):
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, obs):
            self.sow("features", "obs", obs)
            return nn.WeightNorm(nn.Dense(3))(obs)

    class Plain(nnx.Linear):
        def __init__(self, rngs):
            super().__init__(4, 1, rngs=rngs)

    _, state = updated(config := RAW.replace(actor=Normed()))
    dj.export(policy := dj.learner.policy(config, state), tmp_path / "a.safetensors")
    assert_same_bits(dj.load_policy(tmp_path / "a.safetensors", Normed()).weights, policy.weights)
    assert list(policy.weights) == ["params"]
    shapes = jax.eval_shape(lambda: dj.networks.init(Plain, jax.random.key(0), BATCH.obs))
    assert len(jax.tree.leaves(shapes)) == 2


@pytest.mark.slow
def test_a_flag_is_true_only_in_the_networks_own_loss_and_a_key_is_passed_by_name():
    class Told(nn.Module):
        @nn.compact
        def __call__(self, obs, action, training, key):
            value = 7.0 * training + self.param("zero", nn.initializers.zeros, ())
            return value + jax.random.uniform(key, obs.shape[:1]) / 100

    def loss(weights, config, state, batch):
        networks = {"own": weights, "online": state.critic.weights, "target": state.critic.target}
        seen = {k: dj.losses.value(config, state, x, *batch[:2])[0] for k, x in networks.items()}
        return seen["own"], seen

    config = RAW.replace(critic=Told(), critic_loss=loss)
    _, seen = dj.learner.update(config, dj.learner.init(config, 0, *SPECS), BATCH)
    assert_close(seen, {"own": 7, "online": 0, "target": 0}, 0.01)
    assert seen["online"] != seen["target"]


@pytest.mark.slow
@pytest.mark.parametrize(("actor", "critic"), [(Linen(), Linen()), (make_actor, Critic)])
def test_a_sweep_learns_resumes_exactly_and_exports(actor, critic, tmp_path):
    config = TINY.replace(steps=4000, actor=actor, critic=critic, batch_size=64, eval_episodes=32)
    sweep(Slider(), config, seeds=3, out=tmp_path / "a", callback=lambda row: row["step"] > 0)
    resumed = sweep(Slider(), config, seeds=3, out=tmp_path / "a")
    assert_same_runs(resumed, sweep(Slider(), config, seeds=3))
    assert resumed.members.final_return.median() > -3  # Doing nothing costs 10.
    policy = dj.load(tmp_path / "a", {"actor": actor}).policy(0)
    obs = np.float32([np.linspace(-1, 1, 50), np.zeros(50)]).T
    assert_exports_agree(policy, obs, tmp_path, actor)


def test_an_nnx_instance_is_refused_with_what_to_pass():
    with pytest.raises(dj.InputError, match=r"lambda rngs: Critic\(\.\.\., rngs=rngs\)"):
        dj.Config(critic=Critic(2, 1, nnx.Rngs(0)))


class Heads(nn.Module):
    @nn.compact
    def __call__(self, obs, action):
        return jnp.stack([nn.Dense(3)(jnp.concatenate([obs, action], 1)) for _ in range(2)])


def heads_loss(weights, config, state, batch):
    (heads,) = dj.losses.outputs(config, weights, batch.obs, batch.action)
    assert heads.shape == (2, len(batch.obs), 3)
    return heads.sum()


def test_a_critic_of_any_shape_has_the_mean_of_its_outputs_for_a_value():
    config = RAW.replace(critic=Heads(), critic_loss=heads_loss, actor_loss=dj.losses.actor_loss)
    _, state = updated(config)
    obs, action = BATCH.obs[:2], BATCH.action[:2]  # As many rows as heads.
    heads = Heads().apply(state.critic.weights[0], obs, state.units.bounds.inverse(action))
    assert_close(dj.learner.q_function(config, state)(obs, action), heads.mean((0, 2)), 1e-5)

    def update(config, state, batch, step):
        return state, {"sum": heads_loss(state.critic.weights, config, state, batch)}

    updated(RAW.replace(critic=Heads(), update=update))
    with pytest.raises(dj.InputError, match="need a custom critic_loss and actor_loss"):
        updated(config.replace(actor_loss=None))
    with pytest.raises(dj.InputError, match=r"gives shape \(2, 12, 3\)"):
        updated(config.replace(critic_loss=dj.losses.critic_loss))
