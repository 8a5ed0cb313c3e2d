"""The learner of DDPG, TD3, D4PG and SAC, as pure functions of a `Config` and a `LearnerState`.

`init` makes the state, `act` chooses actions, `observe` updates the normalisation statistics, and
`update` takes one gradient step. These take and return values in the environment's units. The
losses are in `losses.py`, and work in the networks' units, which `normalize.py` describes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from ddpg_jax.algorithm import losses, models, optimization
from ddpg_jax.algorithm.categorical import ReturnRange
from ddpg_jax.algorithm.losses import Info, LossAndInfo
from ddpg_jax.algorithm.models import Critics, LearnerState
from ddpg_jax.algorithm.normalize import Extremes, RunningStatistics, Units
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.algorithm.policy import Policy, QFunction
from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.devices import default_device
from ddpg_jax.backends.kernels import availability, perceptron
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.backends.types import Params, Predicate, PRNGKey, PyTree, Scalar
from ddpg_jax.buffers.transitions import Action, Batch, Obs, Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import BoundedArraySpec, flat_bounds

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

    Args:
        config: The configuration, with its schedules already applied by `Config.at`.
        state: The state from `init` or from an earlier update.
        batch: Transitions in the environment's units, as `Buffer.sample` returns them.
        step: The number of this update. It is required if `policy_delay` is above 1.

    Returns:
        The new state, and the critic loss's dict, which has each transition's `error`.
    """
    updates_actor = updates_actor_at(config, step)
    # Nothing has timed the kernels for a custom loop, so "auto" does not choose the fused ones.
    if config.kernels != "fused":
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
    batch = in_network_units(config, state.units, batch)

    # The critics' targets move in the critics' own step, but only if the actor is updated too.
    if isinstance(updates_actor, bool):
        tau: Scalar | None = config.tau if updates_actor else None
    else:
        tau = jnp.where(updates_actor, config.tau, 0)
    with jax.named_scope("critic"):
        loss = functools.partial(critic_loss, config=config, state=state, batch=batch)
        critic, info = optimization.minimize(
            config, loss, state.critic, config.critic_lr, tau, is_taken
        )
    state = state.replace(critic=critic)

    @jax.named_scope("actor")
    def update_actor(carry: tuple[Network, Network | None]) -> tuple[Network, Network | None]:
        actor, temperature = carry
        current = state.replace(actor=actor, temperature=temperature)
        loss = functools.partial(actor_loss, config=config, state=current, batch=batch)
        actor, info = optimization.minimize(
            config, loss, actor, config.actor_lr, config.tau, is_taken
        )
        if temperature is not None:
            grad_fn = jax.grad(losses.temperature_loss)
            gradient = grad_fn(temperature.weights, config, current, batch, info["log_prob"])
            updated = optimization.adam_step(temperature, gradient, config.temperature_lr)
            temperature = loops.kept_if(is_taken, updated, temperature)
        return actor, temperature

    actor, temperature = loops.only_if(
        updates_actor, update_actor, (state.actor, state.temperature)
    )
    return state.replace(actor=actor, temperature=temperature), info


def init(
    config: Config, seed: int | PRNGKey, observation_spec: PyTree, action_spec: BoundedArraySpec
) -> LearnerState:
    """Initialises the networks, their optimisers and the normalisation statistics.

    Args:
        config: The configuration.
        seed: An integer or a PRNG key.
        observation_spec: A spec or a pytree of specs. `specs_of(env)` returns it and the next.
        action_spec: The action's shape and bounds.
    """
    actions, observations = Packing.of_action(action_spec), Packing.of_observation(observation_spec)
    config.as_arrays()  # Raises if a hyperparameter is invalid.
    scales_obs, scales_rewards = config.normalize_observations, config.reward_scale is not None
    units = Units(
        bounds=AffineBijector(*flat_bounds(action_spec, actions.size)),
        observations=RunningStatistics.empty((observations.size,)) if scales_obs else None,
        rewards=RunningStatistics.empty(()) if scales_rewards else None,
        extremes=Extremes.empty(observations.size) if scales_obs or scales_rewards else None,
    )
    actor_key, critic_key = jax.random.split(keys.key_of(seed))
    obs, action = (jnp.zeros((1, space.size), jnp.float32) for space in (observations, actions))
    actor_observations = observations.for_actor(config.actor_observation)
    actor_obs = observations.select(obs, actor_observations)
    actor = models.actor_module(config, actions).init(actor_key, actor_obs)
    critic = Critics.of(config).init(critic_key, obs, action)
    first_critic = critic[0] if config.critics > 1 else critic
    for name, weights in [("actor", actor), ("critic", first_critic)]:
        if set(weights) != {"params"}:
            raise InputError(f"The {name}'s variables must be 'params' alone, got {list(weights)}.")

    is_stochastic, zero = config.temperature is not None, jnp.float32(0)
    tracks_returns = config.atoms and config.value_min is None
    return LearnerState(
        actor=optimization.init(config, actor, config.actor_lr, has_target=not is_stochastic),
        critic=optimization.init(config, critic, config.critic_lr),
        units=units,
        temperature=Network(zero, None, optax.adam(0.0).init(zero)) if is_stochastic else None,
        returns=ReturnRange.empty(config.num_envs) if tracks_returns else None,
        observations=observations,
        actor_observations=actor_observations,
        actions=actions,
        architecture=config.architecture,
    )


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

    transitions.check(config.num_envs, state.observations.size, state.actions.size)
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
    weights, obs = state.actor.weights, state.units.normalize_obs(obs)
    if noise is None or models.samples_actions(config, state.actions):
        return models.choose(config, state, weights, obs, noise, scale).action
    return models.choose(config, state, weights, obs).action + scale * noise


def policy(config: Config, state: LearnerState) -> Policy:
    """Returns the current actor as a function from raw observations to actions, without noise."""
    network = models.actor_module(config, state.actions)
    units = state.units.replace(extremes=None)
    if stats := units.observations:
        select = functools.partial(state.observations.select, subset=state.actor_observations)
        stats = stats.replace(mean=select(stats.mean), variance=select(stats.variance))
        units = units.replace(observations=stats)
    policy = Policy(network, state.actor_observations, state.actions, state.actor.weights, units)
    return policy if config.actor is None else policy.versioned()


def q_function(config: Config, state: LearnerState) -> QFunction:
    """Returns the mean of the current critics as a function Q(obs, action), in reward units."""
    fields = state.observations, state.actions, state.critic.weights, state.units
    unit = state.units.value_unit(config.reward_scale)
    q = QFunction(Critics.of(config), *fields, unit, models.support(config, state))
    return q if config.critic is None else q.versioned()


def critic_loss(weights: Params, config: Config, state: LearnerState, batch: Batch) -> LossAndInfo:
    """Evaluates `config.critic_loss`, or else `losses.critic_loss`, and checks its result."""
    loss_fn = config.critic_loss or losses.critic_loss
    loss, info = _checked_loss("critic_loss", loss_fn(weights, config, state, batch))
    if config.priority_exponent is not None:
        _check_info("critic_loss", info, "error", batch, needed_by="priority_exponent")
    return loss, info


def actor_loss(weights: Params, config: Config, state: LearnerState, batch: Batch) -> LossAndInfo:
    """Evaluates `config.actor_loss`, or else `losses.actor_loss`, and checks its result."""
    if batch.key is not None:  # It must differ from the critic's key, and from any split of that.
        batch = batch._replace(key=jax.random.fold_in(batch.key, np.uint32(2**31)))
    loss_fn = config.actor_loss or losses.actor_loss
    loss, info = _checked_loss("actor_loss", loss_fn(weights, config, state, batch))
    if config.temperature is not None:
        _check_info("actor_loss", info, "log_prob", batch, needed_by="temperature")
    return loss, info


@jax.named_scope("sampling")
def in_network_units(config: Config, units: Units, batch: Batch) -> Batch:
    """Normalises a batch's observations, maps its actions to [-1, 1] and scales its rewards."""
    obs, action = units.normalize_obs(batch.obs), units.bounds.inverse(batch.action)
    reward = units.clip_reward(batch.reward, config.n_step) / units.value_unit(config.reward_scale)
    next_obs = units.normalize_obs(batch.next_obs)
    return batch._replace(obs=obs, action=action, reward=reward, next_obs=next_obs)


def has_diverged(state: LearnerState) -> Bool[Array, ""]:
    """Whether a weight has blown up, or a statistic or one of Adam's moments is not finite."""
    nets = [net for net in (state.actor, state.critic, state.temperature) if net is not None]
    weights, _ = ravel_pytree([net.weights for net in nets])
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


def _checked_loss(name: str, result: PyTree) -> LossAndInfo:
    """A custom loss may leave out the dict."""
    loss, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if getattr(loss, "shape", None) != () or not isinstance(info, dict):
        raise InputError(
            f"{name} must return one number, or that and a dict; "
            f"got shapes {jax.tree.map(jnp.shape, result)}."
        )
    return loss, info


def _check_info(name: str, info: Info, key: str, batch: Batch, needed_by: str) -> None:
    if jnp.shape(info.get(key, 0)) != batch.reward.shape:
        raise InputError(
            f"With a {needed_by}, {name} must also return a dict with {key!r}, "
            f"one number for each transition."
        )
