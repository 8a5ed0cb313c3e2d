"""The learner of DDPG and its family, as pure functions of a `Config` and a `LearnerState`.

`init` makes the state, `act` chooses actions, `observe` updates the normalisation statistics, and
`update` takes one gradient step. These take and return values in the environment's units. The
losses are in `losses.py`, and work in the networks' units, which `normalize.py` describes.

A custom update is built from `normalize`, `minimize`, `optimizer_step` and `polyak_update`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from ddpg_jax.algorithm import averages, encoder, hooks, losses, models, modules, optimization
from ddpg_jax.algorithm.categorical import ReturnRange
from ddpg_jax.algorithm.initialization import init, reset
from ddpg_jax.algorithm.losses import Info, LossAndInfo
from ddpg_jax.algorithm.models import Critics, LearnerState, Value
from ddpg_jax.algorithm.normalize import RunningStatistics, Units
from ddpg_jax.algorithm.optimization import Network, checked_loss, minimize, polyak_update
from ddpg_jax.algorithm.optimization import step as optimizer_step
from ddpg_jax.algorithm.policy import Policy, QFunction
from ddpg_jax.backends import loops
from ddpg_jax.backends.devices import default_device
from ddpg_jax.backends.kernels import availability, perceptron
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.backends.types import Params, Predicate, PRNGKey, PyTree, Scalar
from ddpg_jax.buffers.transitions import Action, Batch, Obs, Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError

__all__ = [
    "Network",
    "act",
    "init",
    "minimize",
    "normalize",
    "observe",
    "optimizer_step",
    "policy",
    "polyak_update",
    "q_function",
    "reset",
    "temperature_step",
    "update",
]

# The actor, the temperature, and the scalars in the dict of the actor's loss.
type _ActorCarry = tuple[Network, Network | None, dict[str, averages.Mean]]

# Adam moves a weight by about the learning rate per update, so stable training stays far below.
_LARGEST_WEIGHT = 1e4


def update(
    config: Config, state: LearnerState, batch: Batch, step: int | Array | None = None
) -> tuple[LearnerState, Info]:
    """Takes one gradient step on a batch (Lillicrap et al. 2016, algorithm 1).

    1. The critics descend `losses.critic_loss`, the error against the TD target.
    2. The actor descends `losses.actor_loss`, using the critics from step 1.
    3. A stochastic actor's temperature descends `losses.temperature_loss`.
    4. The target networks take a Polyak step, `target = tau * weights + (1 - tau) * target`.

    Steps 2 to 4 happen once in `config.policy_delay` updates, as in TD3 (Fujimoto et al. 2018).
    `config.update` replaces all four, and `config.after_update` follows them.

    Args:
        config: The configuration, with its schedules already applied by `Config.at`.
        state: The state from `init` or from an earlier update.
        batch: Transitions in the environment's units, as `Buffer.sample` returns them.
        step: The number of this update. It is required if `policy_delay` is above 1.

    Returns:
        The new state, and the critic loss's dict, which has each transition's `error`.
    """
    updates_actor = updates_actor_at(config, step)
    if step is not None:
        batch = batch._replace(update_number=jnp.asarray(step).astype(jnp.int32))
    # Nothing has timed the kernels for a custom loop, so "auto" does not choose the fused ones.
    if config.kernels != "fused" or perceptron.using.value:
        return masked_update(config, state, batch, updates_actor)
    if obstacle := availability.obstacle(default_device()):
        raise availability.refusal(obstacle)
    with perceptron.using(Tiling()):
        return masked_update(config, state, batch, updates_actor)


def masked_update(
    config: Config,
    state: LearnerState,
    batch: Batch,
    updates_actor: Predicate,
    is_taken: Predicate = True,
) -> tuple[LearnerState, Info]:
    """The body of `update`, with two switches for the training loop.

    Either switch may be traced. As a Python bool, it leaves no branch or mask in the program.

    Args:
        config: As for `update`.
        state: As for `update`.
        batch: As for `update`.
        updates_actor: Whether the actor, the temperature and the target networks are updated too.
        is_taken: If false, the update is masked out and the state does not change.
    """
    if config.update is None or config.update is update:
        state, info = _builtin_update(config, state, batch, updates_actor, is_taken)
    else:
        new, info = hooks.update(config, state, batch, builtin=update)
        state = loops.kept_if(is_taken, new, state)
    if config.priority_exponent is not None:
        part = "critic_loss" if config.update is None else "update"
        _check_info(part, info, "error", batch, needed_by="priority_exponent")
    if config.after_update is not None:
        new = hooks.after_update(config, state, normalize(config, state, batch))
        state = loops.kept_if(is_taken, new, state)
    return state, info


def _builtin_update(
    config: Config, state: LearnerState, batch: Batch, updates_actor: Predicate, is_taken: Predicate
) -> tuple[LearnerState, Info]:
    batch = normalize(config, state, batch)

    # The critics' targets move in the critics' own step, but only if the actor is updated too.
    if isinstance(updates_actor, bool) or config.tau is None:
        tau: Scalar | None = None if updates_actor is False else config.tau
    else:
        tau = jnp.where(updates_actor, config.tau, 0)

    def loss_of_critics(weights: Params) -> LossAndInfo:
        """Also returns the features of any images, so that the actor need not encode them again."""
        encoded = models.training_encoder(weights, state, batch)
        loss, info = critic_loss(weights, config, state, encoded)
        return loss, {"info": info, "features": None if batch.pixels is None else encoded.obs}

    with jax.named_scope("critic"):
        critic, more = minimize(
            config, loss_of_critics, state.critic, config.critic_lr, tau, is_taken
        )
    state, info = state.replace(critic=critic), more["info"]
    if batch.pixels is not None:
        batch = batch._replace(obs=more["features"])

    @jax.named_scope("actor")
    def update_actor(carry: _ActorCarry) -> _ActorCarry:
        actor, temperature, _ = carry
        current = state.replace(actor=actor, temperature=temperature)
        loss = functools.partial(actor_loss, config=config, state=current, batch=batch)
        actor, info = minimize(config, loss, actor, config.actor_lr, config.tau, is_taken)
        if temperature is not None:
            updated = temperature_step(config, current, batch, info["log_prob"])
            temperature = loops.kept_if(is_taken, updated, temperature)
        return actor, temperature, averages.scalars(info)

    means: dict[str, averages.Mean] = {}
    if config.actor_loss is not None and not isinstance(updates_actor, bool):
        # A loop's carry needs the structure of the scalars, even if the actor is not updated.
        shapes = jax.eval_shape(lambda: actor_loss(state.actor.weights, config, state, batch)[1])
        means = averages.emptied(jax.eval_shape(averages.scalars, shapes))
    actor, temperature, means = loops.only_if(
        updates_actor, update_actor, (state.actor, state.temperature, means)
    )
    info = info | {averages.ACTOR: means} if means else info
    return state.replace(actor=actor, temperature=temperature), info


def temperature_step(config: Config, state: LearnerState, batch: Batch, log_prob: Value) -> Network:
    """Returns `state.temperature` after one step towards the target entropy.

    `log_prob` is that of the actor's samples, from its loss's dict.
    """
    assert state.temperature is not None
    grad_fn = jax.grad(losses.temperature_loss)
    gradient = grad_fn(state.temperature.weights, config, state, batch, log_prob)
    return optimization.adam_step(state.temperature, gradient, config.temperature_lr)


@jax.named_scope("storing")
def observe(config: Config, state: LearnerState, transitions: Transition) -> LearnerState:
    """Updates the normalisation statistics, and a categorical critic's range of returns.

    Pass it everything that is added to the replay buffer: one vector step, whose leading axis is
    `[envs]`, or a stack of them, `[steps, envs]`.
    """
    Statistics = tuple[Units, ReturnRange | None]

    def add(carry: Statistics, step: Transition) -> tuple[Statistics, None]:
        units, returns = carry
        units = units.update(step.obs, step.reward, step.outcome != int(Outcome.DROPPED))
        terminated = step.outcome == int(Outcome.TERMINATED)
        reward = units.clip_reward(step.reward)
        return (units, returns and returns.update(reward, terminated, config.gamma)), None

    transitions.check(config.vector_size, state.observations.size, state.actions.size)
    add_all = add if transitions.reward.ndim == 1 else functools.partial(jax.lax.scan, add)
    (units, returns), _ = add_all((state.units, state.returns), transitions)
    return state.replace(units=units, returns=returns)


def act(config: Config, state: LearnerState, obs: PyTree, key: PRNGKey | None = None) -> Array:
    """Returns actions within the environment's bounds, for raw observations.

    Args:
        config: The configuration.
        state: The learner's state.
        obs: One observation as the environment gives it, or a batch with any leading axes.
        key: With a key, the actor explores with white noise scaled by `config.noise_scale`.
    """
    flat = state.observations.pack(obs, batched=True)
    rows = flat.reshape(-1, state.observations.size)
    shape = len(rows), state.actions.size
    noise = None if key is None else jax.random.normal(key, shape, jnp.float32)
    action = behaviour_action(config, state, rows, noise, config.noise_scale)
    action = state.units.bounds.forward(jnp.clip(action, -1, 1))
    return state.actions.unpack(action.reshape(*flat.shape[:-1], state.actions.size))


def behaviour_action(
    config: Config, state: LearnerState, obs: Obs, noise: Action | None = None, scale: Scalar = 1.0
) -> Action:
    """The behaviour policy, from flat raw observations to actions on the scale of [-1, 1].

    Given standard normal `noise`, a deterministic actor explores with `pi(s) + scale * noise`,
    which the caller clips. A stochastic or discrete actor samples with the scaled noise instead.
    """
    weights, obs = state.actor.weights, models.observed(state, obs)
    if noise is None or models.samples_actions(config, state.actions):
        return models.choose(config, state, weights, obs, noise, scale).action
    return models.choose(config, state, weights, obs).action + scale * noise


def policy(config: Config, state: LearnerState) -> Policy:
    """Returns the current actor as a function from raw observations to actions, without noise."""
    network = models.actor_module(config, state.actions)
    packings = state.actor_observations, state.actions
    policy = Policy(network, *packings, *policy_arrays(state), framing=config.framing)
    return policy if config.actor is None else policy.versioned()


def policy_arrays(state: LearnerState) -> tuple[Params, Units]:
    """Returns the actor's weights with its images' encoders, and the units of what it sees."""
    units, inputs, weights = state.units, state.actor_inputs, modules.at_rest(state.actor.weights)
    everything, seen = map(units.with_statistics, (state.observations, inputs.seen))
    statistics = None
    if (of_all := units.observations) and seen.size:
        select = functools.partial(everything.select, subset=seen)
        statistics = RunningStatistics(of_all.count, select(of_all.mean), select(of_all.variance))
    if inputs.images:
        encoders = {part.path: state.encoders[part.path] for part in inputs.images}
        weights = encoder.with_params(weights, {encoder.ENCODER: encoders})
    with_images = inputs.seen if inputs.images else None
    return weights, units.replace(observations=statistics, extremes=None, with_images=with_images)


def q_function(config: Config, state: LearnerState) -> QFunction:
    """Returns the mean of the current critics as a function Q(obs, action), in reward units."""
    weights = tuple(map(modules.at_rest, state.critic.weights))
    fields = state.observations, state.actions, weights, state.units
    unit = state.units.value_unit(config.reward_scale)
    support = models.support(config, state)
    q = QFunction(Critics.of(config), *fields, unit, support, seen=state.critic_inputs.seen)
    return q if config.critic is None else q.versioned()


def critic_loss(weights: Params, config: Config, state: LearnerState, batch: Batch) -> LossAndInfo:
    """Evaluates `config.critic_loss`, or else `losses.critic_loss`, and checks its result."""
    loss_fn = config.critic_loss or losses.critic_loss
    batch = models.training_encoder(weights, state, batch)
    return checked_loss("critic_loss", loss_fn(weights, config, state, batch))


def actor_loss(weights: Params, config: Config, state: LearnerState, batch: Batch) -> LossAndInfo:
    """Evaluates `config.actor_loss`, or else `losses.actor_loss`, and checks its result."""
    if batch.key is not None:  # It must differ from the critic's key, and from any split of that.
        batch = batch._replace(key=jax.random.fold_in(batch.key, np.uint32(2**31)))
    loss_fn = config.actor_loss or losses.actor_loss
    batch = models.training_encoder(weights, state, batch)
    loss, info = checked_loss("actor_loss", loss_fn(weights, config, state, batch))
    if config.temperature is not None:
        _check_info("actor_loss", info, "log_prob", batch, needed_by="temperature")
    return loss, info


@jax.named_scope("sampling")
def normalize(config: Config, state: LearnerState, batch: Batch) -> Batch:
    """Returns a batch in the networks' units, as the losses take it.

    That normalises its observations, encodes their images, maps its actions to [-1, 1] and scales
    its rewards.
    """
    units = state.units
    obs, action = units.normalize_obs(batch.obs), units.bounds.inverse(batch.action)
    reward = units.clip_reward(batch.reward, config.n_step) / units.value_unit(config.reward_scale)
    next_obs = units.normalize_obs(batch.next_obs)
    batch = batch._replace(obs=obs, action=action, reward=reward, next_obs=next_obs)
    return models.encoded(config, state, batch)


def has_diverged(state: LearnerState) -> Bool[Array, ""]:
    """Whether a weight has blown up, or a statistic or one of Adam's moments is not finite."""
    nets = [net for net in (state.actor, state.critic, state.temperature) if net is not None]
    weights, _ = ravel_pytree(modules.trainable([net.weights for net in nets]))
    # An optimiser whose squared gradients overflow stops for good, with finite weights.
    squares = [nu for net in nets for _, nu in optax.tree.get_all_with_path(net.optimizer, "nu")]
    others, _ = ravel_pytree((squares, state.units))
    return ~((abs(weights) < _LARGEST_WEIGHT).all() & jnp.isfinite(others).all())


def updates_actor_at(config: Config, step: int | Array | None) -> Predicate:
    """Whether update number `step` also updates the actor and the target networks."""
    if config.policy_delay == 1:
        return True
    if step is None:
        raise InputError("With a policy_delay, `update` needs `step`, the update's number.")
    return jnp.asarray(step) % config.policy_delay == 0


def _check_info(name: str, info: Info, key: str, batch: Batch, needed_by: str) -> None:
    if jnp.shape(info.get(key, 0)) != batch.reward.shape:
        raise InputError(
            f"With a {needed_by}, {name} must also return a dict with {key!r}, "
            f"one number for each transition."
        )
