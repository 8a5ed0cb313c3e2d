"""The losses of the critics, the actor and the temperature.

Each takes the weights that it trains, and a batch in the networks' units: normalised observations,
actions in [-1, 1] and scaled rewards. A custom loss has the same signature, and may call these.

In the formulas, Q_i is a critic, pi is the actor, alpha is the temperature, and a prime on a
network marks its target network. A batch holds n-step transitions (s, a, r, d, s'), in which r is
the discounted sum of n rewards, and the discount d is gamma^n, or 0 after termination.
"""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ddpg_jax.algorithm import categorical, models
from ddpg_jax.algorithm.models import (
    LearnerState,
    Value,
    choose,
    outputs,
    temperature,
    training_encoder,
    value,
)
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.backends.types import Params
from ddpg_jax.buffers.transitions import Action, Batch, Obs
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError

__all__ = [
    "actor_loss",
    "choose",
    "critic_loss",
    "critic_target",
    "next_action",
    "outputs",
    "temperature",
    "training_encoder",
    "value",
]

# What a loss reports beside its value, such as each transition's error.
type Info = dict[str, Any]
type LossAndInfo = tuple[Float[Array, ""], Info]

# Each neighbour of a discrete action costs a pass through the critic.
_MOST_NEIGHBOURS = 4
# The indices in `Batch.noise` of the draws for the target's action and for the actor's.
_TARGET_NOISE, _ACTOR_NOISE = 0, 1


def critic_loss(weights: Params, config: Config, state: LearnerState, batch: Batch) -> LossAndInfo:
    """The critics' loss against the TD target y of `critic_target`, averaged over the batch.

        scalar critics:       sum_i (Q_i(s, a) - y)^2              (Lillicrap et al. 2016)
        categorical critics:  sum_i cross_entropy(y, Q_i(s, a))    (Barth-Maron et al. 2018)

    Each transition is weighted by `batch.weight`, and with prioritised replay by its importance.
    Without target networks, the critics see (s, a) and (s', a') in one batch, so that batch
    normalisation treats both alike (Bhatt et al. 2024).

    Returns:
        The loss, and a dict whose `error` `[batch]` sets the priorities of prioritised replay. It
        is the absolute TD error or the cross-entropy, averaged over the critics.
    """
    batch = training_encoder(weights, state, batch)
    if config.tau is None:
        predictions, target = _joint_pass(weights, config, state, batch)
    else:
        target = critic_target(config, state, batch)
        predictions = outputs(config, weights, batch.obs, batch.action)
    chex.assert_equal_shape([target, *predictions])
    if config.atoms:
        losses = errors = [-(target * jax.nn.log_softmax(logits)).sum(-1) for logits in predictions]
    else:
        losses = [(q - target) ** 2 for q in predictions]
        errors = [abs(q - target) for q in predictions]
    weight = batch.weight if batch.importance is None else batch.weight * batch.importance
    loss = jnp.mean(weight * functools.reduce(jnp.add, losses))
    return loss, {"error": models.reduce_critics(errors, "mean")}


def critic_target(config: Config, state: LearnerState, batch: Batch) -> Float[Array, "batch ..."]:
    """The n-step TD target, y = r + d min_i Q'_i(s', a').

    `config.target_reduction` can replace the minimum. With `tau=None`, the online networks stand
    in for the target networks. The next action a' is:

        DDPG:  pi'(s')                                                  (Lillicrap et al. 2016)
        TD3:   pi'(s') + clipped Gaussian noise                         (Fujimoto et al. 2018)
        DrQ:   pi(s') + clipped exploration noise                       (Yarats et al. 2022)
        SAC:   a sample of pi(s'), and y gains -d alpha log pi(a'|s')    (Haarnoja et al. 2018)

    Returns:
        The targets, `[batch]`. For categorical critics, the distribution of r + d Z'(s', a')
        projected onto the atoms, `[batch, atoms]`, as in D4PG (Barth-Maron et al. 2018).
    """
    action, log_prob = next_action(config, state, batch)
    next_outputs = outputs(config, _target_or_online(state.critic), batch.next_obs, action)
    return _bootstrapped(config, state, batch, next_outputs, log_prob)


def _joint_pass(
    weights: Params, config: Config, state: LearnerState, batch: Batch
) -> tuple[list[Array], Float[Array, "batch ..."]]:
    """Returns each critic's predictions, and the TD target from the same pass."""
    action, log_prob = next_action(config, state, batch)
    obs, size = jnp.concatenate([batch.obs, batch.next_obs]), len(batch.obs)
    both = outputs(config, weights, obs, jnp.concatenate([batch.action, action]))
    next_outputs = jax.lax.stop_gradient([x[size:] for x in both])
    return [x[:size] for x in both], _bootstrapped(config, state, batch, next_outputs, log_prob)


def _bootstrapped(
    config: Config,
    state: LearnerState,
    batch: Batch,
    next_outputs: list[Array],
    log_prob: Value | None,
) -> Float[Array, "batch ..."]:
    """The TD target, from the critics' outputs at (s', a')."""
    chex.assert_equal_shape([batch.reward, batch.discount, batch.weight])
    reward, reduction = batch.reward, config.target_reduction
    if log_prob is not None:
        reward = reward + batch.discount * (-temperature(config, state) * log_prob)
    support = models.support(config, state)
    if support is None:
        if (shapes := jax.tree.map(jnp.shape, next_outputs[0])) != reward.shape:
            raise InputError(
                f"The built-in TD target needs one value for each transition, and this critic "
                f"gives shape {shapes}. Build yours on `dj.losses.next_action`."
            )
        return reward + batch.discount * models.reduce_critics(next_outputs, reduction)

    probs = [jax.nn.softmax(logits) for logits in next_outputs]
    if reduction == "min":  # It picks the whole distribution whose mean is lowest.

        def lower(a: Array, b: Array) -> Array:
            return jnp.where(((a - b) * support[None]).sum(-1, keepdims=True) <= 0, a, b)

        probs = [functools.reduce(lower, probs)]
    shifted_atoms = reward[:, None] + batch.discount[:, None] * support[None]
    return categorical.project(shifted_atoms, models.reduce_critics(probs, reduction), support)


def actor_loss(weights: Params, config: Config, state: LearnerState, batch: Batch) -> LossAndInfo:
    """The policy gradient loss, averaged over the batch.

        deterministic actor:  -Q(s, pi(s))                              (Silver et al. 2014)
        stochastic actor:     alpha log pi(a|s) - Q(s, a), a ~ pi(s)    (Haarnoja et al. 2018)

    Q combines the critics by `config.actor_reduction`. `config.saturation_penalty` adds that
    weight times the mean square of the actor's output before tanh.

    Returns:
        The loss, and a dict with the actor's `action` `[batch, action]` and its `value` `[batch]`.
        A stochastic actor adds `log_prob` `[batch]`, from which the temperature learns.
    """
    noise = _noise(batch, _ACTOR_NOISE) if models.samples_actions(config, state.actions) else None
    choice = choose(config, state, weights, training_encoder(weights, state, batch).obs, noise)
    if state.actions.choices:
        q = _discrete_q(config, state, batch, choice.action)
    elif config.update_noise_clip is not None:
        noisy = _exploring(config, state, choice.action, _noise(batch, _ACTOR_NOISE))
        q = _q(config, state, batch.obs, noisy)
    else:
        q = _q(config, state, batch.obs, choice.action)
    loss, info = -q, {"action": choice.action, "value": q}
    if choice.log_prob is not None:
        loss += temperature(config, state) * choice.log_prob
        info["log_prob"] = choice.log_prob
    if config.saturation_penalty is not None:
        # Deep in tanh's tails the gradient vanishes, and an actor that got there would stay.
        loss += config.saturation_penalty * jnp.mean(choice.pre_tanh**2, -1)
    return jnp.mean(batch.weight * loss), info


def temperature_loss(
    log_factor: Params, config: Config, state: LearnerState, batch: Batch, log_prob: Value
) -> Float[Array, ""]:
    """SAC's temperature loss, -log(alpha) (log pi(a|s) + target entropy) (Haarnoja et al. 2018).

    It lowers alpha while the entropy is above its target. `log_factor` is log(alpha) up to a
    constant, since alpha = `config.temperature * exp(log_factor)`.
    """
    if choices := state.actions.choices:
        # A uniform density with the target's entropy covers this fraction of [-1, 1].
        target = jnp.exp(config.target_entropy) / 2 * choices.max_entropy
    else:
        target = config.target_entropy * state.units.mask_fixed(jnp.ones(state.actions.size)).sum()
    return -log_factor * jnp.mean(batch.weight * (log_prob + target))


def next_action(config: Config, state: LearnerState, batch: Batch) -> tuple[Action, Value | None]:
    """Returns the action a' of the TD target, and a stochastic actor's log pi(a'|s') or None."""
    if config.temperature is not None:  # SAC has no target actor.
        noise = _noise(batch, _TARGET_NOISE)
        choice = choose(config, state, state.actor.weights, batch.next_obs, noise)
        return choice.action, choice.log_prob
    weights = _target_or_online(state.actor)
    target_actor = functools.partial(choose, config, state, weights, batch.next_obs)
    if config.update_noise_clip is not None and not state.actions.choices:
        return _exploring(config, state, target_actor().action, _noise(batch, _TARGET_NOISE)), None
    if config.target_noise is None:
        return target_actor().action, None
    # TD3's target policy smoothing. For discrete actions, the noise is on the logits.
    if state.actions.choices:
        return target_actor(_noise(batch, _TARGET_NOISE), config.target_noise).action, None
    action, limit = target_actor().action, config.target_noise_clip
    noise = jnp.clip(config.target_noise * _noise(batch, _TARGET_NOISE), -limit, limit)
    return state.units.mask_fixed(jnp.clip(action + noise, -1, 1)), None


def _exploring(config: Config, state: LearnerState, action: Action, normal: Action) -> Action:
    """Adds DrQ-v2's clipped noise. The gradient passes through the clip to [-1, 1]."""
    assert config.update_noise_clip is not None
    limit = config.update_noise_clip
    noisy = action + jnp.clip(config.noise_scale * normal, -limit, limit)
    return state.units.mask_fixed(noisy + jax.lax.stop_gradient(jnp.clip(noisy, -1, 1) - noisy))


def _target_or_online(network: Network) -> Params:
    return network.weights if network.target is None else network.target


def _q(config: Config, state: LearnerState, obs: Obs, action: Action) -> Value:
    """The value that the actor maximises."""
    return value(config, state, state.critic.weights, obs, action, config.actor_reduction)


def _discrete_q(config: Config, state: LearnerState, batch: Batch, action: Action) -> Value:
    """Q(s, a) for a discrete action, with finite differences in place of the critic's gradient.

    The critic has only seen one-hot actions, so its gradient at one is arbitrary, and often has
    the wrong sign. Instead, the gradient towards a neighbour b, which differs from a in one
    element, is Q(s, b) - Q(s, a). If there are many neighbours, a random few estimate the sum.
    """
    choices = state.actions.choices
    assert choices
    # `sample` is one-hot too, but carries the softmax's gradient.
    sample, count = (action + 1) / 2, min(choices.num_neighbours, _MOST_NEIGHBOURS)
    one_hot = jax.lax.stop_gradient(sample)
    if not count:
        return _q(config, state, batch.obs, 2 * one_hot - 1)
    uniform = jax.scipy.special.ndtr(_noise(batch, _TARGET_NOISE)[:, 0])
    first = (uniform * choices.num_neighbours).astype(jnp.int32)
    candidates = jnp.concatenate([one_hot[None], choices.neighbours(one_hot, first, count)])
    obs = jnp.tile(batch.obs, (count + 1, 1))
    q = _q(config, state, obs, 2 * jnp.concatenate(candidates) - 1).reshape(count + 1, -1)
    # This is 0, and its gradient is that of the softmax at each neighbour's changed element.
    towards = (candidates[1:] * ((1 - one_hot) * sample)[None]).sum(-1)
    return q[0] + choices.num_neighbours / count * ((q[1:] - q[:1]) * towards).sum(0)


def _noise(batch: Batch, index: int) -> Float[Array, "batch action"]:
    if batch.noise is None:
        raise InputError("This configuration needs `batch.noise`, which `Buffer.sample` gives.")
    return batch.noise[index]
