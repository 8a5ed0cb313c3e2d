"""A new learner, and new networks for an old one."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ddpg_jax.algorithm import hooks, models, modules, optimization
from ddpg_jax.algorithm.categorical import ReturnRange
from ddpg_jax.algorithm.models import Critics, LearnerState
from ddpg_jax.algorithm.normalize import Extremes, RunningStatistics, Units
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.algorithm.pretrained import Pretrained
from ddpg_jax.backends import keys
from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import BoundedArraySpec, flat_bounds


def init(
    config: Config,
    seed: int | PRNGKey,
    observation_spec: PyTree,
    action_spec: BoundedArraySpec,
    pretrained: Pretrained | None = None,
) -> LearnerState:
    """Initialises the networks, their optimisers, the normalisation statistics and `extra`.

    Args:
        config: The configuration.
        seed: An integer or a PRNG key.
        observation_spec: A spec or a pytree of specs. `specs_of(env)` returns it and the next.
        action_spec: The action's shape and bounds.
        pretrained: What `train` makes of its argument `init`.
    """
    actions, observations = Packing.of_action(action_spec), Packing.of_observation(observation_spec)
    config.as_arrays()  # Raises if a hyperparameter is invalid.
    scales_obs, scales_rewards = config.normalize_observations, config.reward_scale is not None
    key, actor_observations = keys.key_of(seed), observations.for_actor(config.actor_observation)
    statistics = RunningStatistics.empty((observations.size,))
    if actor_observations.size < observations.size:  # A pretrained policy knows only its part.
        statistics = statistics.replace(unseen=statistics.mean)
    units = Units(
        bounds=AffineBijector(*flat_bounds(action_spec, actions.size)),
        observations=statistics if scales_obs else None,
        rewards=RunningStatistics.empty(()) if scales_rewards else None,
        extremes=Extremes.empty(observations.size) if scales_obs or scales_rewards else None,
    )
    tracks_returns = config.atoms and config.value_min is None
    state = LearnerState(
        **_new_networks(config, key, observations, actor_observations, actions),
        units=units,
        returns=ReturnRange.empty(config.vector_size) if tracks_returns else None,
        observations=observations,
        actor_observations=actor_observations,
        actions=actions,
        architecture=config.architecture,
    )
    if config.init_state is None:
        return state if pretrained is None else pretrained.loaded_into(state)
    if pretrained is None:
        return hooks.init_state(config, state, key)
    # The hook sees the pretrained networks, and then a pretrained `extra` replaces its result.
    return pretrained.loaded_into(hooks.init_state(config, pretrained.loaded_into(state), key))


def reset(config: Config, state: LearnerState, key: int | PRNGKey) -> LearnerState:
    """Returns the state with a new actor, critics and temperature, and new optimisers for them.

    The normalisation statistics and `extra` stay. To reset only the critics, take `.critic` of it.
    """
    packings = state.observations, state.actor_observations, state.actions
    return state.replace(**_new_networks(config, keys.key_of(key), *packings))


def _new_networks(
    config: Config, key: PRNGKey, observations: Packing, seen_by_actor: Packing, actions: Packing
) -> dict[str, Any]:
    actor_key, critic_key = jax.random.split(key)
    obs, action = (jnp.zeros((1, space.size), jnp.float32) for space in (observations, actions))
    actor_obs = observations.select(obs, seen_by_actor)
    actor = modules.init(models.actor_module(config, actions), actor_key, actor_obs)
    critic = Critics.of(config).init(critic_key, obs, action)
    for name, weights in [("actor", actor), ("critic", critic[0])]:
        if "params" not in weights:
            raise InputError(f"The {name} has no 'params' to train, only {list(weights)}.")

    has_targets, temperature = config.tau is not None, None
    if is_stochastic := config.temperature is not None:
        zero, count = jnp.float32(0), jnp.int32(0) if callable(config.temperature_lr) else None
        temperature = Network(zero, None, optax.adam(0.0).init(zero), count)
    return {
        "actor": optimization.init(
            config, actor, config.actor_lr, has_target=has_targets and not is_stochastic
        ),
        "critic": optimization.init(config, critic, config.critic_lr, has_targets),
        "temperature": temperature,
    }
