"""One optimiser step of a network, and of the target that follows it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from ddpg_jax.configuration.config import Config
from ddpg_jax.support.programs import as_libraries_expect, one_kernel


class Network(struct.PyTreeNode):
    """A network's weights, their slowly following copy if it has one, and its optimiser's state."""

    weights: Any
    target: Any
    optimizer: optax.OptState


def start(config: Config, weights: Any, rate: Any, has_target: bool = True) -> Network:
    optimizer = (config.optimizer or optax.adam)(jnp.float32(rate))
    return Network(weights, weights if has_target else None, optimizer.init(weights))


def step(config: Config, network: Network, gradient: Any, rate: Any, tau: Any) -> Network:
    if config.gradient_clip is not None:
        clip = optax.clip_by_global_norm(config.gradient_clip)
        gradient, _ = clip.update(gradient, optax.EmptyState())
    if config.optimizer is not None:  # It may not be elementwise, as Adam is.
        if optax.tree.get_all_with_path(network.optimizer, "learning_rate", _is_number):
            # `optax.inject_hyperparams` reads the rate from its state.
            rates = {"learning_rate": jnp.float32(rate)}
            network = network.replace(
                optimizer=optax.tree.set(network.optimizer, _is_number, **rates)
            )
        return _step(config.optimizer, network, gradient, rate, tau, config.weight_decay)
    return adam_step(network, gradient, rate, tau, config.weight_decay)


def adam_step(
    network: Network, gradient: Any, rate: Any, tau: Any = None, decay: Any = None
) -> Network:
    tau = None if network.target is None else tau
    return one_kernel(functools.partial(_step, optax.adam), network, gradient, rate, tau, decay)


def _is_number(_: Any, value: Any) -> bool:
    return isinstance(value, jax.Array)


def _step(
    optimizer: Any, network: Network, gradient: Any, rate: Any, tau: Any, decay: Any
) -> Network:
    with as_libraries_expect():
        change, state = optimizer(rate).update(gradient, network.optimizer, network.weights)
    if decay is not None:
        change = jax.tree.map(lambda x, weight: x - rate * decay * weight, change, network.weights)
    weights = optax.apply_updates(network.weights, change)
    if network.target is None:
        return Network(weights, None, state)
    return Network(weights, optax.incremental_update(weights, network.target, tau), state)
