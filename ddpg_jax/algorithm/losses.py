"""The losses. Each takes the weights that it trains and a batch in the networks' units.

A user's own loss has the same signature, and may call these.
"""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp

from ddpg_jax.algorithm import categorical, models
from ddpg_jax.algorithm.models import LearnerState, choose, outputs, temperature, value
from ddpg_jax.buffers.transitions import Batch
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError

__all__ = [
    "actor_loss",
    "choose",
    "critic_loss",
    "critic_target",
    "outputs",
    "temperature",
    "value",
]

Info = dict[str, jax.Array]

# Each is a pass through the critic.
_MOST_NEIGHBOURS = 4


def critic_loss(
    weights: Any, config: Config, state: LearnerState, batch: Batch
) -> tuple[jax.Array, Info]:
    """The squared error or the cross-entropy against the target, summed over the critics.

    Also each transition's `error`, which prioritised replay takes for its priority.
    """
    target = critic_target(config, state, batch)
    each = outputs(config, weights, batch.obs, batch.action)
    chex.assert_equal_shape([target, *each])
    if config.atoms:
        losses = errors = [-(target * jax.nn.log_softmax(logits)).sum(-1) for logits in each]
    else:
        losses = [(q - target) ** 2 for q in each]
        errors = [abs(q - target) for q in each]
    weight = batch.weight if batch.importance is None else batch.weight * batch.importance
    loss = jnp.mean(weight * functools.reduce(jnp.add, losses))
    return loss, {"error": models.reduced(errors, "mean")}


def critic_target(config: Config, state: LearnerState, batch: Batch) -> jax.Array:
    """The n-step return `[B]`, or its distribution over the atoms `[B, atoms]`."""
    chex.assert_equal_shape([batch.reward, batch.discount, batch.weight])
    action, reward = _next_action_and_reward(config, state, batch)
    each = outputs(config, state.critic.target, batch.next_obs, action)
    support = models.support(config, state)
    if support is None:
        return reward + batch.discount * models.reduced(each, config.target_reduction)

    chances = [jax.nn.softmax(logits) for logits in each]
    if config.target_reduction == "min":  # The whole distribution whose mean is lowest.

        def lower(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.where(((a - b) * support[None]).sum(-1, keepdims=True) <= 0, a, b)

        chances = [functools.reduce(lower, chances)]
    shifted = reward[:, None] + batch.discount[:, None] * support[None]
    return categorical.project(shifted, models.reduced(chances, config.target_reduction), support)


def actor_loss(
    weights: Any, config: Config, state: LearnerState, batch: Batch
) -> tuple[jax.Array, Info]:
    """Minus the mean value of the actor's actions, and of a stochastic actor's entropy.

    Also each `action` and its `value`, and the `log_prob` from which the temperature learns.
    """
    noise = _noise(batch, 1) if models.samples(config, state.actions) else None
    choice = choose(config, state, weights, batch.obs, noise)
    if state.actions.choices:
        q = _value_by_differences(config, state, batch, choice.action)
    else:
        q = _value_to_actor(config, state, batch.obs, choice.action)
    loss, info = -q, {"action": choice.action, "value": q}
    if choice.log_prob is not None:
        loss += temperature(config, state) * choice.log_prob
        info["log_prob"] = choice.log_prob
    if config.saturation_penalty is not None:
        # Deep in tanh's tails the gradient vanishes, and an actor that got there would stay.
        loss += config.saturation_penalty * jnp.mean(choice.pre_tanh**2, -1)
    return jnp.mean(batch.weight * loss), info


def temperature_loss(
    log_factor: jax.Array, config: Config, state: LearnerState, batch: Batch, log_prob: jax.Array
) -> jax.Array:
    """Falls with the temperature while the entropy is above its target."""
    if choices := state.actions.choices:
        # A uniform density with the target's entropy covers this share of [-1, 1].
        target = jnp.exp(config.target_entropy) / 2 * choices.most_entropy
    else:
        target = config.target_entropy * state.units.where_free(jnp.ones(state.actions.size)).sum()
    return -log_factor * jnp.mean(batch.weight * (log_prob + target))


def _value_to_actor(config: Config, state: LearnerState, obs: Any, action: Any) -> jax.Array:
    return value(config, state, state.critic.weights, obs, action, config.actor_reduction)


def _value_by_differences(
    config: Config, state: LearnerState, batch: Batch, action: jax.Array
) -> jax.Array:
    """A discrete action's value, whose slope is what changing one of its elements would gain.

    The critic has only seen one-hot actions, so its own slope at one is arbitrary, and often has
    the wrong sign. If there are many changes, a random few stand for all.
    """
    choices = state.actions.choices
    assert choices
    soft, count = (action + 1) / 2, min(choices.changes, _MOST_NEIGHBOURS)
    hot = jax.lax.stop_gradient(soft)
    if not count:
        return _value_to_actor(config, state, batch.obs, 2 * hot - 1)
    first = (jax.scipy.special.ndtr(_noise(batch, 0)[:, 0]) * choices.changes).astype(jnp.int32)
    tried = jnp.concatenate([hot[None], choices.neighbours(hot, first, count)])
    obs = jnp.tile(batch.obs, (count + 1, 1))
    values = _value_to_actor(config, state, obs, 2 * jnp.concatenate(tried) - 1).reshape(
        count + 1, -1
    )
    towards = (tried[1:] * ((1 - hot) * soft)[None]).sum(-1)  # 0, with the softmax's gradient.
    return values[0] + choices.changes / count * ((values[1:] - values[:1]) * towards).sum(0)


def _next_action_and_reward(
    config: Config, state: LearnerState, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    if config.temperature is not None:
        choice = choose(config, state, state.actor.weights, batch.next_obs, _noise(batch, 0))
        bonus = -temperature(config, state) * choice.log_prob
        return choice.action, batch.reward + batch.discount * bonus
    if config.target_noise is not None and state.actions.choices:
        given = batch.next_obs, _noise(batch, 0), config.target_noise
        return choose(config, state, state.actor.target, *given).action, batch.reward
    action = choose(config, state, state.actor.target, batch.next_obs).action
    if config.target_noise is not None:
        most = config.target_noise_clip
        noise = jnp.clip(config.target_noise * _noise(batch, 0), -most, most)
        action = state.units.where_free(jnp.clip(action + noise, -1, 1))
    return action, batch.reward


def _noise(batch: Batch, index: int) -> jax.Array:
    if batch.noise is None:
        raise InputError("This configuration needs `batch.noise`, which `Buffer.sample` gives.")
    return batch.noise[index]
