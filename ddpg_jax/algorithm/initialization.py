"""A new learner, and new networks for an old one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ddpg_jax.algorithm import encoder, hooks, models, modules, optimization
from ddpg_jax.algorithm.categorical import ReturnRange
from ddpg_jax.algorithm.encoder import Inputs
from ddpg_jax.algorithm.models import Critics, LearnerState
from ddpg_jax.algorithm.normalize import Extremes, RunningStatistics, Units
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.algorithm.pretrained import Pretrained
from ddpg_jax.backends import keys
from ddpg_jax.backends.types import Params, PRNGKey, PyTree
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.packing import Packing, Part
from ddpg_jax.spaces.specs import BoundedArraySpec, flat_bounds

# Folded into a key that the modules also get, so that it differs from any split of that.
_TRUNK_STREAM = 2**30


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
    key, has_encoder = keys.key_of(seed), config.encodes(observations)
    actor_inputs, critic_inputs = (
        Inputs(observations, seen, config.image_channels if has_encoder else None)
        for seen in (
            observations.for_actor(config.actor_observation),
            observations.for_critic(config.critic_observation),
        )
    )
    size = (observations.vectors if has_encoder else observations).size
    statistics = RunningStatistics.empty((size,))
    if actor_inputs.seen != observations:  # A pretrained policy knows only its part.
        statistics = statistics.replace(unseen=statistics.mean)
    units = Units(
        bounds=AffineBijector(*flat_bounds(action_spec, actions.size)),
        observations=statistics if scales_obs and size else None,
        rewards=RunningStatistics.empty(()) if scales_rewards else None,
        extremes=Extremes.empty(size) if scales_obs or scales_rewards else None,
        with_images=observations if has_encoder else None,
    )
    tracks_returns = config.atoms and config.value_min is None
    state = LearnerState(
        **_new_networks(config, key, actor_inputs, critic_inputs, actions),
        units=units,
        returns=ReturnRange.empty(config.vector_size) if tracks_returns else None,
        actor_inputs=actor_inputs,
        critic_inputs=critic_inputs,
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
    layouts = state.actor_inputs, state.critic_inputs, state.actions
    return state.replace(**_new_networks(config, keys.key_of(key), *layouts))


def _new_networks(
    config: Config, key: PRNGKey, actor_inputs: Inputs, critic_inputs: Inputs, actions: Packing
) -> dict[str, Any]:
    actor_key, critic_key = jax.random.split(key)
    sizes = [inputs.head_size(config.image_features) for inputs in (actor_inputs, critic_inputs)]
    actor_obs, obs, action = (jnp.zeros((1, size), jnp.float32) for size in (*sizes, actions.size))
    actor = modules.init(models.actor_module(config, actions), actor_key, actor_obs)
    critic = Critics.of(config).init(critic_key, obs, action)
    for name, weights in [("actor", actor), ("critic", critic[0])]:
        if "params" not in weights:
            raise InputError(f"The {name} has no 'params' to train, only {list(weights)}.")
    if actor_inputs.images:
        unshared = [part for part in actor_inputs.images if part not in critic_inputs.images]
        actor = _with_inputs(config, actor, actor_inputs, actor_key, 0, unshared)
    if not critic_inputs.is_whole:
        critic = tuple(
            _with_inputs(config, weights, critic_inputs, critic_key, i, critic_inputs.images)
            | {modules.INPUTS: critic_inputs}
            for i, weights in enumerate(critic)
        )

    has_targets, temperature = config.tau is not None, None
    if is_stochastic := config.temperature is not None:
        zero, count = jnp.float32(0), jnp.int32(0) if callable(config.temperature_lr) else None
        temperature = Network(zero, None, optax.adam(0.0).init(zero), count)
    has_target_actor = has_targets and not is_stochastic and config.update_noise_clip is None
    return {
        "actor": optimization.init(config, actor, config.actor_lr, has_target_actor),
        "critic": optimization.init(config, critic, config.critic_lr, has_targets),
        "temperature": temperature,
    }


def _with_inputs(
    config: Config,
    weights: Params,
    inputs: Inputs,
    key: PRNGKey,
    index: int,
    images: Sequence[Part],
) -> Params:
    """Adds a trunk to one network of an ensemble, and to the first the encoders of `images`."""
    key = jax.random.fold_in(key, _TRUNK_STREAM + index)
    params = inputs.init(key, images if index == 0 else (), config.image_features)
    return encoder.with_params(weights, params)
