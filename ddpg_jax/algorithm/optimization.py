"""An optimiser step and the Polyak update of the target network.

    weights <- weights + optimizer(gradient) - lr * weight_decay * weights
    target  <- tau * weights + (1 - tau) * target

`_step` is those two lines. The rest chooses how to run them: on a GPU, a fused kernel can take
Adam's step inside the backward pass.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Int

from ddpg_jax.algorithm import modules
from ddpg_jax.backends import loops, matmuls
from ddpg_jax.backends.kernels import perceptron, stepping
from ddpg_jax.backends.programs import as_libraries_expect, one_kernel
from ddpg_jax.backends.types import Params, Predicate, PyTree, Scalar
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError

# None switches off what the number controls: the Polyak update, or weight decay.
Rate = Scalar | None
type LearningRate = Scalar | optax.Schedule
type Loss = Callable[[Params], tuple[jax.Array, PyTree]]


class Network(struct.PyTreeNode):
    """A network in training.

    Attributes:
        weights: Its flax variables. The optimiser trains their "params".
        target: The weights of its target network, or None if it has none.
        optimizer: The optimiser's state.
        count: The optimiser's steps so far. Only a schedule needs it, so it may be None.
    """

    weights: Params
    target: Params
    optimizer: optax.OptState
    count: Int[Array, ""] | None = None

    @classmethod
    def of(cls, config: Config, weights: Params, has_target: bool = False) -> Self:
        """Starts to train any weights with the configuration's optimiser."""
        network = init(config, weights, config.critic_lr, has_target)
        return cls(network.weights, network.target, network.optimizer, jnp.int32(0))


def init(config: Config, weights: Params, lr: LearningRate, has_target: bool = True) -> Network:
    """Initialises the optimiser, and starts the target network as a copy of `weights`."""
    count = jnp.int32(0) if callable(lr) else None
    optimizer = (config.optimizer or optax.adam)(jnp.float32(rate_at(lr, count)))
    target = modules.with_new_keys(weights, weights, 1) if has_target else None
    return Network(weights, target, optimizer.init(modules.trainable(weights)), count)


def minimize(
    config: Config,
    loss: Loss,
    network: Network,
    lr: LearningRate,
    tau: Rate = None,
    is_taken: Predicate = True,
) -> tuple[Network, PyTree]:
    """Differentiates a loss, and takes one optimiser step and one Polyak update.

    Args:
        config: Gives the optimiser, gradient clipping, weight decay and precision.
        loss: A function from weights to a scalar loss, or to that and a dict.
        network: The network to train.
        lr: The learning rate, or an optax schedule.
        tau: The Polyak coefficient, or None to leave the target network as it is.
        is_taken: If false, the network is returned unchanged. It may be traced.

    Returns:
        The new network, and the loss's dict.
    """

    def checked(weights: Params) -> tuple[jax.Array, PyTree]:
        return checked_loss("A loss", loss(weights))

    grad_fn = jax.grad(lambda x: checked(modules.in_training(x)), has_aux=True)
    options = config.optimizer, config.gradient_clip, config.adam_beta1
    weights, is_plain_adam = network.weights, all(option is None for option in options)
    with matmuls.multiplying_in(config.precision):
        if not modules.has_only_params(weights):
            gradient, weights, info = modules.gradient_and_changes(checked, weights)
        elif perceptron.using.value and is_plain_adam:
            gradient, info = stepping.gradient_or_last_pass(grad_fn, weights)
        else:
            gradient, info = grad_fn(weights)
    if isinstance(gradient, stepping.LastPass):
        return _fused_step(gradient, network, lr, tau, config.weight_decay, is_taken), info
    stepped = step(config, network.replace(weights=weights), gradient, lr, tau)
    return loops.kept_if(is_taken, stepped, network), info


def step(
    config: Config, network: Network, gradient: Params, lr: LearningRate, tau: Rate = None
) -> Network:
    """Clips a gradient, applies it with the configured optimiser, and updates the target.

    Args:
        config: Gives the optimiser, gradient clipping and weight decay.
        network: The network to train.
        gradient: The gradient of a loss by `network.weights`.
        lr: The learning rate, or an optax schedule.
        tau: The Polyak coefficient, or None to leave the target network as it is.
    """
    params, target = modules.trainable((network.weights, network.target))
    trained = network.replace(weights=params, target=target)
    trained = _step_of_params(config, trained, modules.trainable(gradient), lr, tau)
    weights = modules.with_trainable(network.weights, trained.weights)
    if target is not None:
        is_plain = modules.has_only_params(weights)
        others = network.target if is_plain else polyak_update(network, tau).target
        target = modules.with_new_keys(modules.with_trainable(others, trained.target), weights, 3)
    return trained.replace(weights=modules.with_new_keys(weights, weights, 2), target=target)


def _step_of_params(
    config: Config, network: Network, gradient: Params, lr: LearningRate, tau: Rate
) -> Network:
    decay = config.weight_decay
    if config.gradient_clip is not None:
        clip = optax.clip_by_global_norm(config.gradient_clip)
        gradient, _ = clip.update(gradient, optax.EmptyState())
    if config.optimizer is None:
        return adam_step(network, gradient, lr, tau, decay, config.adam_beta1)
    lr = rate_at(lr, network.count)
    if optax.tree.get_all_with_path(network.optimizer, "learning_rate", _is_array):
        # `optax.inject_hyperparams` reads the learning rate from its state.
        state = optax.tree.set(network.optimizer, _is_array, learning_rate=jnp.float32(lr))
        network = network.replace(optimizer=state)
    # A custom optimiser may not be elementwise, so it cannot be one kernel as Adam is.
    return _step(config.optimizer(lr), network, gradient, lr, tau, decay)


def adam_step(
    network: Network,
    gradient: Params,
    lr: LearningRate,
    tau: Rate = None,
    decay: Rate = None,
    beta1: Scalar | None = None,
) -> Network:
    """Takes an Adam step, with AdamW's decoupled weight decay (Loshchilov and Hutter 2019)."""

    def adam(network: Network, gradient: Params, lr: Scalar, *numbers: Rate) -> Network:
        tau, decay, beta1 = numbers
        optimizer = optax.adam(lr) if beta1 is None else optax.adam(lr, b1=beta1)
        return _step(optimizer, network, gradient, lr, tau, decay)

    tau = None if network.target is None else tau
    return one_kernel(adam, network, gradient, rate_at(lr, network.count), tau, decay, beta1)


def polyak_update(network: Network, tau: Rate) -> Network:
    """Moves the target network, `target = tau * weights + (1 - tau) * target`.

    Batch statistics move in the same way. Integers, such as counters and keys, stay as they are.
    """

    def moved(weight: Array, target: Array) -> Array:
        is_float = jnp.issubdtype(target.dtype, jnp.floating)
        return optax.incremental_update(weight, target, tau) if is_float else target

    if network.target is None or tau is None:
        return network
    return network.replace(target=jax.tree.map(moved, network.weights, network.target))


def checked_loss(name: str, result: PyTree) -> tuple[jax.Array, dict[str, PyTree]]:
    """Returns a loss's value and its dict, which a custom one may leave out."""
    loss, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if getattr(loss, "shape", None) != () or not isinstance(info, dict):
        raise InputError(
            f"{name} must return one number, or that and a dict; "
            f"got shapes {jax.tree.map(jnp.shape, result)}."
        )
    return loss, info


def _step(
    optimizer: optax.GradientTransformation,
    network: Network,
    gradient: Params,
    lr: Scalar,
    tau: Rate,
    decay: Rate,
) -> Network:
    with as_libraries_expect():
        updates, state = optimizer.update(gradient, network.optimizer, network.weights)
    if decay is not None:
        updates = jax.tree.map(lambda x, weight: x - lr * decay * weight, updates, network.weights)
    weights = optax.apply_updates(network.weights, updates)
    return polyak_update(Network(weights, network.target, state, _next(network.count)), tau)


def rate_at(lr: LearningRate, count: Array | None) -> Scalar:
    """Returns a learning rate as it is, or a schedule's value after `count` optimiser steps."""
    if not callable(lr):
        return lr
    if count is None:
        raise InputError(
            "This network does not count its steps, which a schedule needs. Give the schedule to "
            "Config, or pass its value: schedule(step)."
        )
    with as_libraries_expect():
        rate = jnp.asarray(lr(count), jnp.float32)
    if rate.shape:
        raise InputError(f"A schedule must return one learning rate, got shape {rate.shape}.")
    return rate


def _next(count: Array | None) -> Array | None:
    return None if count is None else optax.safe_increment(count)


def _fused_step(
    last_pass: stepping.LastPass,
    network: Network,
    lr: LearningRate,
    tau: Rate,
    decay: Rate,
    is_taken: Predicate,
) -> Network:
    """`adam_step`, inside the kernel that finishes the backward pass."""
    (adam, *others), target = network.optimizer, network.target
    state = [network.weights, adam.mu, adam.nu]
    if target is not None and tau is not None:
        state.append(target)
    lr = rate_at(lr, network.count)
    lr, decay, tau = (jnp.float32(0 if x is None else x) for x in (lr, decay, tau))
    numbers = stepping.Step(adam.count, lr, decay, tau, is_taken)
    weights, mu, nu, *new_target = last_pass.stepped(state, numbers, _unfused_step)
    counts = adam.count, network.count
    adam_count, count = loops.kept_if(is_taken, tuple(map(_next, counts)), counts)
    optimizer = adam._replace(count=adam_count, mu=mu, nu=nu), *others
    return Network(weights, new_target[0] if new_target else target, optimizer, count)


def _unfused_step(state: list[Params], numbers: stepping.Step, gradient: Params) -> list[Params]:
    """The fused kernel's step in ordinary JAX, for the transformations that have no kernel."""
    weights, mu, nu, *target = state
    optimizer = optax.ScaleByAdamState(numbers.steps_before, mu, nu), optax.EmptyState()
    network, lr = Network(weights, target[0] if target else None, optimizer), numbers.rate
    new = _step(optax.adam(lr), network, gradient, lr, numbers.tau, numbers.decay)
    new_state = [new.weights, new.optimizer[0].mu, new.optimizer[0].nu, new.target]
    return loops.kept_if(numbers.is_taken, new_state[: len(state)], state)


def _is_array(_path: object, value: object) -> bool:
    return isinstance(value, jax.Array)
