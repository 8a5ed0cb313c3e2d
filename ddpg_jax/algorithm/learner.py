"""The learner of the whole DDPG family: pure functions that start it, act and update it."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from ddpg_jax.algorithm import losses, models, optimization
from ddpg_jax.algorithm.categorical import ReturnRange
from ddpg_jax.algorithm.losses import Info
from ddpg_jax.algorithm.models import Critics, LearnerState
from ddpg_jax.algorithm.normalize import Extremes, RunningStatistics, Units
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.algorithm.policy import Policy, QFunction
from ddpg_jax.backends import keys, loops
from ddpg_jax.backends.devices import default_device
from ddpg_jax.backends.kernels import availability, perceptron
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.buffers.transitions import Batch, Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import BoundedArraySpec, flat_bounds

# Adam moves a weight by about the learning rate per update, so sound training stays far below.
_LARGEST_WEIGHT = 1e4


def update(
    config: Config, state: LearnerState, batch: Batch, step: Any = None
) -> tuple[LearnerState, Info]:
    """Steps the critics, then the actor against the new critics, and with it the targets.

    Args:
        config: With its schedules already applied by `Config.at`.
        state: From `init` or an earlier update.
        batch: In the environment's units.
        step: The update's number. The actor and the targets move if `policy_delay` divides it.

    Returns:
        The new state, and what the critic's loss reports, such as each transition's `error`.
    """
    with _asked_kernels(config):
        return masked_update(config, state, batch, is_due_at(config, step))


def masked_update(
    config: Config, state: LearnerState, batch: Batch, is_due: Any, is_taken: Any = True
) -> tuple[LearnerState, Info]:
    """`update`, in which the actor and the targets move if `is_due`, and nothing unless `is_taken`.

    Each may be traced. As a Python bool, it leaves no branch or mask in the program.
    """
    batch = in_network_units(config, state.units, batch)

    if isinstance(is_due, bool):
        tau: Any = config.tau if is_due else None
    else:
        tau = jnp.where(is_due, config.tau, 0)
    with jax.named_scope("critic"):
        loss = functools.partial(critic_loss, config=config, state=state, batch=batch)
        critic, info = optimization.descend(
            config, loss, state.critic, config.critic_lr, tau, is_taken
        )
    state = state.replace(critic=critic)

    @jax.named_scope("actor")
    def improve(learned: tuple[Network, Any]) -> tuple[Network, Any]:
        actor, temperature = learned
        now = state.replace(actor=actor, temperature=temperature)
        loss = functools.partial(actor_loss, config=config, state=now, batch=batch)
        actor, info = optimization.descend(
            config, loss, actor, config.actor_lr, config.tau, is_taken
        )
        if temperature is not None:
            given = temperature.weights, config, now, batch, info["log_prob"]
            gradient = jax.grad(losses.temperature_loss)(*given)
            stepped = optimization.adam_step(temperature, gradient, config.temperature_lr)
            temperature = loops.kept_if(is_taken, stepped, temperature)
        return actor, temperature

    actor, temperature = loops.only_if(is_due, improve, (state.actor, state.temperature))
    return state.replace(actor=actor, temperature=temperature), info


def init(
    config: Config, seed: Any, observation_spec: Any, action_spec: BoundedArraySpec
) -> LearnerState:
    """A learner that has seen nothing. `seed` is an integer or a PRNG key."""
    actions, observations = Packing.of_action(action_spec), Packing.of_observation(observation_spec)
    config.as_arrays()
    is_scaled = config.normalize_observations or config.reward_scale is not None
    units = Units(
        AffineBijector(*flat_bounds(action_spec, actions.size)),
        observations=RunningStatistics.empty((observations.size,))
        if config.normalize_observations
        else None,
        rewards=None if config.reward_scale is None else RunningStatistics.empty(()),
        extremes=Extremes.empty(observations.size) if is_scaled else None,
    )
    actor_key, critic_key = jax.random.split(keys.wrap(keys.root(seed)))
    obs, action = (jnp.zeros((1, each.size), jnp.float32) for each in (observations, actions))
    actor_observations = observations.for_actor(config.actor_observation)
    actor_obs = observations.select(obs, actor_observations)
    actor = models.actor_module(config, actions).init(actor_key, actor_obs)
    critic = Critics.of(config).init(critic_key, obs, action)
    for name, weights in [
        ("actor", actor),
        ("critic", critic[0] if config.critics > 1 else critic),
    ]:
        if set(weights) != {"params"}:
            raise InputError(f"The {name}'s variables must be 'params' alone, got {list(weights)}.")

    is_stochastic, zero = config.temperature is not None, jnp.float32(0)
    finds_range = config.atoms and config.value_min is None
    return LearnerState(
        optimization.start(config, actor, config.actor_lr, has_target=not is_stochastic),
        optimization.start(config, critic, config.critic_lr),
        units,
        Network(zero, None, optax.adam(0.0).init(zero)) if is_stochastic else None,
        ReturnRange.empty(config.num_envs) if finds_range else None,
        observations,
        actor_observations,
        actions,
        config.architecture,
    )


@jax.named_scope("storing")
def observe(config: Config, state: LearnerState, transitions: Transition) -> LearnerState:
    """Adds one vector step, or a stack of them, to the statistics that scale what networks see."""

    def include(seen: Any, step: Transition) -> tuple[Any, None]:
        units, returns = seen
        units = units.including(step.obs, step.reward, step.outcome != int(Outcome.DROPPED))
        terminated = step.outcome == int(Outcome.TERMINATED)
        reward = units.without_outlier(step.reward)
        return (units, returns and returns.including(reward, terminated, config.gamma)), None

    transitions.check(config.num_envs, state.observations.size, state.actions.size)
    over_steps = include if transitions.reward.ndim == 1 else lambda *x: jax.lax.scan(include, *x)
    (units, returns), _ = over_steps((state.units, state.returns), transitions)
    return state.replace(units=units, returns=returns)


def act(config: Config, state: LearnerState, obs: Any, key: jax.Array | None = None) -> jax.Array:
    """From raw observations to actions within the bounds. With a key, explores by white noise."""
    flat = state.observations.pack(obs, batched=True)
    rows = flat.reshape(-1, state.observations.size)
    shape = len(rows), state.actions.size
    noise = None if key is None else jax.random.normal(key, shape, jnp.float32)
    choice = choose(config, state, rows, noise, config.noise_scale)
    action = state.units.bounds.forward(jnp.clip(choice, -1, 1))
    return state.actions.unpack(action.reshape(*flat.shape[:-1], state.actions.size))


def choose(
    config: Config, state: LearnerState, obs: jax.Array, noise: Any = None, scale: Any = 1.0
) -> jax.Array:
    """From flat raw observations to about [-1, 1], exploring by `scale` times normal `noise`."""
    weights, obs = state.actor.weights, state.units.observation(obs)
    if noise is None or models.samples(config, state.actions):
        return models.choose(config, state, weights, obs, noise, scale).action
    return models.choose(config, state, weights, obs).action + scale * noise


def policy(config: Config, state: LearnerState) -> Policy:
    """The actor as it stands, as a function of raw observations."""
    network = models.actor_module(config, state.actions)
    units = state.units.replace(extremes=None)
    if moments := units.observations:
        select = functools.partial(state.observations.select, subset=state.actor_observations)
        moments = moments.replace(mean=select(moments.mean), variance=select(moments.variance))
        units = units.replace(observations=moments)
    made = Policy(network, state.actor_observations, state.actions, state.actor.weights, units)
    return made if config.actor is None else made.versioned()


def q_function(config: Config, state: LearnerState) -> QFunction:
    """The critics' mean as it stands, in the environment's units."""
    own = state.observations, state.actions, state.critic.weights, state.units
    unit = state.units.value_unit(config.reward_scale)
    made = QFunction(Critics.of(config), *own, unit, models.support(config, state))
    return made if config.critic is None else made.versioned()


def critic_loss(
    weights: Any, config: Config, state: LearnerState, batch: Batch
) -> tuple[jax.Array, Info]:
    """The configuration's own, or else the built-in one."""
    result = (config.critic_loss or losses.critic_loss)(weights, config, state, batch)
    needs = None if config.priority_exponent is None else ("error", "priority_exponent")
    return _checked("critic_loss", result, batch, needs)


def actor_loss(
    weights: Any, config: Config, state: LearnerState, batch: Batch
) -> tuple[jax.Array, Info]:
    """The configuration's own, or else the built-in one."""
    if batch.key is not None:  # Not the critic's, nor any that a split of that gives.
        batch = batch._replace(key=jax.random.fold_in(batch.key, np.uint32(2**31)))
    result = (config.actor_loss or losses.actor_loss)(weights, config, state, batch)
    needs = None if config.temperature is None else ("log_prob", "temperature")
    return _checked("actor_loss", result, batch, needs)


@jax.named_scope("sampling")
def in_network_units(config: Config, units: Units, batch: Batch) -> Batch:
    return batch._replace(
        obs=units.observation(batch.obs),
        action=units.bounds.inverse(batch.action),
        reward=units.without_outlier(batch.reward, config.n_step)
        / units.value_unit(config.reward_scale),
        next_obs=units.observation(batch.next_obs),
    )


def is_sound(state: LearnerState) -> jax.Array:
    """False once a number is not finite or a weight has blown up."""
    learned = [net for net in (state.actor, state.critic, state.temperature) if net is not None]
    weights, _ = ravel_pytree([net.weights for net in learned])
    # An optimiser whose squared gradients overflow stops for good, with finite weights.
    squares = [nu for net in learned for _, nu in optax.tree.get_all_with_path(net.optimizer, "nu")]
    others, _ = ravel_pytree((squares, state.units))
    return (abs(weights) < _LARGEST_WEIGHT).all() & jnp.isfinite(others).all()


def is_due_at(config: Config, step: Any) -> Any:
    """Whether the actor and the targets move in the update with this number."""
    if config.policy_delay == 1:
        return True
    if step is None:
        raise InputError("With a policy_delay, `update` needs `step`, the update's number.")
    return jnp.asarray(step) % config.policy_delay == 0


def _asked_kernels(config: Config) -> contextlib.AbstractContextManager[Any]:
    """In a loop of the user's own, which nothing has timed: fused kernels only if they insist."""
    if config.kernels != "fused":
        return contextlib.nullcontext()
    if obstacle := availability.obstacle(default_device()):
        raise availability.refusal(obstacle)
    return perceptron.using(Tiling())


def _checked(name: str, result: Any, batch: Batch, needs: Any) -> tuple[jax.Array, Info]:
    loss, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if getattr(loss, "shape", None) != () or not isinstance(info, dict):
        raise InputError(
            f"{name} must return one number, or that and a dict; "
            f"got shapes {jax.tree.map(jnp.shape, result)}."
        )
    if needs and jnp.shape(info.get(needs[0], 0)) != batch.reward.shape:
        raise InputError(
            f"With a {needs[1]}, {name} must also return a dict with {needs[0]!r}, "
            f"one number for each transition."
        )
    return loss, info
