"""The DDPG learner: its networks, how it acts and the one update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from ddpg_jax import losses
from ddpg_jax.bijectors import AffineBijector
from ddpg_jax.config import Config
from ddpg_jax.kernels import one_kernel
from ddpg_jax.networks import Actor, Critic, PaperCritic
from ddpg_jax.normalize import Moments, Units
from ddpg_jax.replay import Batch

# Adam moves a weight by about the learning rate per update, so sound training stays far below.
_LARGEST_WEIGHT = 1e4


class Network(struct.PyTreeNode):
    """A network's weights, their slowly following copy and their optimiser's state."""

    weights: Any
    target: Any
    optimizer: optax.OptState


class LearnerState(struct.PyTreeNode):
    actor: Network
    critic: Network
    units: Units


class UpdateInfo(NamedTuple):
    """Measured on the way through an update, in the networks' units."""

    critic_loss: jax.Array
    actor_loss: jax.Array
    q: jax.Array
    action: jax.Array


def networks(config: Config, units: Units) -> tuple[Any, Any]:
    """The actor's and the critic's flax modules."""
    actor = Actor(units.bounds.low.shape[-1], config.hidden)
    if config.architecture == "paper":
        return actor, PaperCritic(config.hidden)
    return actor, Critic(config.hidden, layer_norm=config.architecture == "layer_norm")


def init(config: Config, key: jax.Array, obs_size: int, bounds: AffineBijector) -> LearnerState:
    units = Units(
        bounds,
        observations=Moments.empty((obs_size,)) if config.normalize_observations else None,
        rewards=None if config.reward_scale is None else Moments.empty(()),
    )
    actor, critic = networks(config, units)
    actor_key, critic_key = jax.random.split(key)
    obs = jnp.zeros(obs_size, jnp.float32)
    weights = actor.init(actor_key, obs), critic.init(critic_key, obs, bounds.low)
    actor_state, critic_state = (Network(w, w, _optimizer(0.0).init(w)) for w in weights)
    return LearnerState(actor_state, critic_state, units)


def act(config: Config, state: LearnerState, obs: jax.Array) -> jax.Array:
    """The actor's choice in [-1, 1] for flat raw observations."""
    actor, _ = networks(config, state.units)
    return state.units.squash(actor.apply(state.actor.weights, state.units.observation(obs)))


def update(config: Config, state: LearnerState, batch: Batch) -> tuple[LearnerState, UpdateInfo]:
    """One step for the critic, one for the actor against the new critic, one for each target."""
    units = state.units
    pi, q = (network.apply for network in networks(config, units))
    obs, next_obs = units.observation(batch.obs), units.observation(batch.next_obs)
    action = units.bounds.inverse(batch.action)
    reward = batch.reward / units.value_unit(config.reward_scale)

    next_action = units.squash(pi(state.actor.target, next_obs))
    target = reward + batch.discount * q(state.critic.target, next_obs, next_action)

    def critic_loss(weights: Any) -> tuple[jax.Array, jax.Array]:
        value = q(weights, obs, action)
        return losses.critic_loss(value, target, batch.weight), value

    (td, value), gradient = jax.value_and_grad(critic_loss, has_aux=True)(state.critic.weights)
    critic = one_kernel(_descend, state.critic, gradient, config.critic_lr, config.tau)

    def actor_loss(weights: Any) -> tuple[jax.Array, jax.Array]:
        pre_tanh = pi(weights, obs)
        choice = units.squash(pre_tanh)
        value = q(critic.weights, obs, choice)
        return losses.actor_loss(value, pre_tanh, batch.weight, config.saturation_penalty), choice

    (cost, choice), gradient = jax.value_and_grad(actor_loss, has_aux=True)(state.actor.weights)
    actor = one_kernel(_descend, state.actor, gradient, config.actor_lr, config.tau)

    return LearnerState(actor, critic, units), UpdateInfo(td, cost, value, choice)


def is_sound(state: LearnerState) -> jax.Array:
    """False once a number is not finite or a weight has blown up."""
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]
    weights = jax.tree.leaves((state.actor.weights, state.critic.weights))
    return jnp.stack(finite + [(abs(leaf) < _LARGEST_WEIGHT).all() for leaf in weights]).all()


def _optimizer(learning_rate: float) -> optax.GradientTransformation:
    return optax.adam(learning_rate)


def _descend(network: Network, gradient: Any, learning_rate: float, tau: float) -> Network:
    step, optimizer = _optimizer(learning_rate).update(gradient, network.optimizer)
    weights = optax.apply_updates(network.weights, step)
    return Network(weights, optax.incremental_update(weights, network.target, tau), optimizer)
