"""The DDPG learner: its networks, how it acts and the one update."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.flatten_util import ravel_pytree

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


def value(config: Config, state: LearnerState, obs: jax.Array) -> jax.Array:
    """The critic's value of the actor's choice, in its own units, for flat raw observations."""
    _, critic = networks(config, state.units)
    return critic.apply(state.critic.weights, state.units.observation(obs), act(config, state, obs))


def update(config: Config, state: LearnerState, batch: Batch) -> LearnerState:
    """One step for the critic, one for the actor against the new critic, one for each target."""
    batch = in_network_units(config, state.units, batch)

    gradient, _ = jax.grad(critic_loss, has_aux=True)(state.critic.weights, config, state, batch)
    critic = one_kernel(_descend, state.critic, gradient, config.critic_lr, config.tau)
    state = state.replace(critic=critic)

    gradient, _ = jax.grad(actor_loss, has_aux=True)(state.actor.weights, config, state, batch)
    actor = one_kernel(_descend, state.actor, gradient, config.actor_lr, config.tau)
    return state.replace(actor=actor)


def critic_loss(
    weights: Any, config: Config, state: LearnerState, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """The mean squared error against the targets' n-step return, and the critic's values."""
    actor, critic = networks(config, state.units)
    next_action = state.units.squash(actor.apply(state.actor.target, batch.next_obs))
    next_value = critic.apply(state.critic.target, batch.next_obs, next_action)
    value = critic.apply(weights, batch.obs, batch.action)
    chex.assert_equal_shape([value, next_value, batch.reward, batch.discount, batch.weight])
    error = value - (batch.reward + batch.discount * next_value)
    return jnp.mean(batch.weight * error**2), value


def actor_loss(
    weights: Any, config: Config, state: LearnerState, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """Minus the mean value of the actor's actions, and those actions."""
    actor, critic = networks(config, state.units)
    pre_tanh = actor.apply(weights, batch.obs)
    action = state.units.squash(pre_tanh)
    loss = -critic.apply(state.critic.weights, batch.obs, action)
    if config.saturation_penalty is not None:
        # Deep in tanh's tails the gradient vanishes, and an actor that got there would stay.
        loss += config.saturation_penalty * jnp.mean(pre_tanh**2, -1)
    return jnp.mean(batch.weight * loss), action


def in_network_units(config: Config, units: Units, batch: Batch) -> Batch:
    return batch._replace(
        obs=units.observation(batch.obs),
        action=units.bounds.inverse(batch.action),
        reward=batch.reward / units.value_unit(config.reward_scale),
        next_obs=units.observation(batch.next_obs),
    )


def is_sound(state: LearnerState) -> jax.Array:
    """False once a number is not finite or a weight has blown up."""
    weights, _ = ravel_pytree((state.actor.weights, state.critic.weights))
    # An optimiser whose squared gradients overflow stops for good, with finite weights.
    squares = [optax.tree.get(net.optimizer, "nu") for net in (state.actor, state.critic)]
    others, _ = ravel_pytree((squares, state.units))
    return (abs(weights) < _LARGEST_WEIGHT).all() & jnp.isfinite(others).all()


def _optimizer(learning_rate: float) -> optax.GradientTransformation:
    return optax.adam(learning_rate)


def _descend(network: Network, gradient: Any, learning_rate: float, tau: float) -> Network:
    step, optimizer = _optimizer(learning_rate).update(gradient, network.optimizer)
    weights = optax.apply_updates(network.weights, step)
    return Network(weights, optax.incremental_update(weights, network.target, tau), optimizer)
