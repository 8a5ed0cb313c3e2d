"""One optimiser step of a network, and of the target that follows it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from ddpg_jax.backends import loops, matmuls
from ddpg_jax.backends.kernels import perceptron, stepping
from ddpg_jax.backends.programs import as_libraries_expect, one_kernel
from ddpg_jax.config.config import Config


class Network(struct.PyTreeNode):
    """A network's weights, their slowly following copy if it has one, and its optimiser's state."""

    weights: Any
    target: Any
    optimizer: optax.OptState


def start(config: Config, weights: Any, rate: Any, has_target: bool = True) -> Network:
    optimizer = (config.optimizer or optax.adam)(jnp.float32(rate))
    return Network(weights, weights if has_target else None, optimizer.init(weights))


def descend(
    config: Config,
    loss: Callable[[Any], tuple[jax.Array, Any]],
    network: Network,
    rate: Any,
    tau: Any,
    is_taken: Any = True,
) -> tuple[Network, Any]:
    """An optimiser step down a loss, and the Polyak update of the target network.

    Args:
        config: For the optimiser, clipping, weight decay and precision.
        loss: From weights to a number and a dict, which is returned with the new network.
        network: Whose weights are trained.
        rate: The learning rate.
        tau: The share of the way that the target moves, or None if it stays.
        is_taken: If false, the network is returned as it is. It may be traced.
    """
    differentiated = jax.grad(loss, has_aux=True)
    is_plain_adam = config.optimizer is None and config.gradient_clip is None
    with matmuls.multiplying_in(config.precision):
        if perceptron.using.value and is_plain_adam:
            gradient, info = stepping.gradient_or_last_pass(differentiated, network.weights)
        else:
            gradient, info = differentiated(network.weights)
    if isinstance(gradient, stepping.LastPass):
        return _fused_step(gradient, network, rate, tau, config.weight_decay, is_taken), info
    return loops.kept_if(is_taken, step(config, network, gradient, rate, tau), network), info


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


def _fused_step(
    last_pass: stepping.LastPass, network: Network, rate: Any, tau: Any, decay: Any, is_taken: Any
) -> Network:
    (adam, *others), target = network.optimizer, network.target
    state = [network.weights, adam.mu, adam.nu]
    if target is not None and tau is not None:
        state.append(target)
    rate, decay, tau = (jnp.float32(0 if x is None else x) for x in (rate, decay, tau))
    numbers = stepping.Step(adam.count, rate, decay, tau, is_taken)
    weights, mu, nu, *moved = last_pass.stepped(state, numbers, _unfused_step)
    count = loops.kept_if(is_taken, optax.safe_increment(adam.count), adam.count)
    optimizer = adam._replace(count=count, mu=mu, nu=nu), *others
    return Network(weights, moved[0] if moved else target, optimizer)


def _unfused_step(state: list[Any], numbers: stepping.Step, gradient: Any) -> list[Any]:
    weights, mu, nu, *target = state
    optimizer = optax.ScaleByAdamState(numbers.steps_before, mu, nu), optax.EmptyState()
    network = Network(weights, target[0] if target else None, optimizer)
    new = _step(optax.adam, network, gradient, numbers.rate, numbers.tau, numbers.decay)
    stepped = [new.weights, new.optimizer[0].mu, new.optimizer[0].nu, new.target]
    return loops.kept_if(numbers.is_taken, stepped[: len(state)], state)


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
    if network.target is None or tau is None:
        return Network(weights, network.target, state)
    return Network(weights, optax.incremental_update(weights, network.target, tau), state)
