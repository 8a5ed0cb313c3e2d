"""An optimiser step and the Polyak update of the target network.

    weights <- weights + optimizer(gradient) - lr * weight_decay * weights
    target  <- tau * weights + (1 - tau) * target

`_step` is those two lines. The rest chooses how to run them: on a GPU, a fused kernel can take
Adam's step inside the backward pass.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import struct

from ddpg_jax.backends import loops, matmuls
from ddpg_jax.backends.kernels import perceptron, stepping
from ddpg_jax.backends.programs import as_libraries_expect, one_kernel
from ddpg_jax.backends.types import Params, Predicate, PyTree, Scalar
from ddpg_jax.config.config import Config

# None switches off what the number controls: the Polyak update, or weight decay.
Rate = Scalar | None


class Network(struct.PyTreeNode):
    """A network's weights, its target network's weights or None, and its optimiser's state."""

    weights: Params
    target: Params
    optimizer: optax.OptState


def init(config: Config, weights: Params, lr: Scalar, has_target: bool = True) -> Network:
    """Initialises the optimiser, and starts the target network as a copy of `weights`."""
    optimizer = (config.optimizer or optax.adam)(jnp.float32(lr))
    return Network(weights, weights if has_target else None, optimizer.init(weights))


def minimize(
    config: Config,
    loss: Callable[[Params], tuple[jax.Array, PyTree]],
    network: Network,
    lr: Scalar,
    tau: Rate,
    is_taken: Predicate = True,
) -> tuple[Network, PyTree]:
    """Differentiates a loss, and takes one optimiser step and one Polyak update.

    Args:
        config: Gives the optimiser, gradient clipping, weight decay and precision.
        loss: A function from weights to a scalar loss and a dict.
        network: The network to train.
        lr: The learning rate.
        tau: The Polyak coefficient, or None to leave the target network as it is.
        is_taken: If false, the network is returned unchanged. It may be traced.

    Returns:
        The new network, and the loss's dict.
    """
    grad_fn = jax.grad(loss, has_aux=True)
    is_plain_adam = config.optimizer is None and config.gradient_clip is None
    with matmuls.multiplying_in(config.precision):
        if perceptron.using.value and is_plain_adam:
            gradient, info = stepping.gradient_or_last_pass(grad_fn, network.weights)
        else:
            gradient, info = grad_fn(network.weights)
    if isinstance(gradient, stepping.LastPass):
        return _fused_step(gradient, network, lr, tau, config.weight_decay, is_taken), info
    return loops.kept_if(is_taken, step(config, network, gradient, lr, tau), network), info


def step(config: Config, network: Network, gradient: Params, lr: Scalar, tau: Rate) -> Network:
    """Clips a gradient, applies it with the configured optimiser, and updates the target."""
    if config.gradient_clip is not None:
        clip = optax.clip_by_global_norm(config.gradient_clip)
        gradient, _ = clip.update(gradient, optax.EmptyState())
    if config.optimizer is None:
        return adam_step(network, gradient, lr, tau, config.weight_decay)
    if optax.tree.get_all_with_path(network.optimizer, "learning_rate", _is_array):
        # `optax.inject_hyperparams` reads the learning rate from its state.
        state = optax.tree.set(network.optimizer, _is_array, learning_rate=jnp.float32(lr))
        network = network.replace(optimizer=state)
    # A custom optimiser may not be elementwise, so it cannot be one kernel as Adam is.
    return _step(config.optimizer, network, gradient, lr, tau, config.weight_decay)


def adam_step(
    network: Network, gradient: Params, lr: Scalar, tau: Rate = None, decay: Rate = None
) -> Network:
    """Takes an Adam step, with AdamW's decoupled weight decay (Loshchilov and Hutter 2019)."""
    tau = None if network.target is None else tau
    return one_kernel(functools.partial(_step, optax.adam), network, gradient, lr, tau, decay)


def _step(
    optimizer: Callable, network: Network, gradient: Params, lr: Scalar, tau: Rate, decay: Rate
) -> Network:
    with as_libraries_expect():
        updates, state = optimizer(lr).update(gradient, network.optimizer, network.weights)
    if decay is not None:
        updates = jax.tree.map(lambda x, weight: x - lr * decay * weight, updates, network.weights)
    weights = optax.apply_updates(network.weights, updates)
    if network.target is None or tau is None:
        return Network(weights, network.target, state)
    return Network(weights, optax.incremental_update(weights, network.target, tau), state)


def _fused_step(
    last_pass: stepping.LastPass,
    network: Network,
    lr: Scalar,
    tau: Rate,
    decay: Rate,
    is_taken: Predicate,
) -> Network:
    """`adam_step`, inside the kernel that finishes the backward pass."""
    (adam, *others), target = network.optimizer, network.target
    state = [network.weights, adam.mu, adam.nu]
    if target is not None and tau is not None:
        state.append(target)
    lr, decay, tau = (jnp.float32(0 if x is None else x) for x in (lr, decay, tau))
    numbers = stepping.Step(adam.count, lr, decay, tau, is_taken)
    weights, mu, nu, *new_target = last_pass.stepped(state, numbers, _unfused_step)
    count = loops.kept_if(is_taken, optax.safe_increment(adam.count), adam.count)
    optimizer = adam._replace(count=count, mu=mu, nu=nu), *others
    return Network(weights, new_target[0] if new_target else target, optimizer)


def _unfused_step(state: list[Params], numbers: stepping.Step, gradient: Params) -> list[Params]:
    """The fused kernel's step in ordinary JAX, for the transformations that have no kernel."""
    weights, mu, nu, *target = state
    optimizer = optax.ScaleByAdamState(numbers.steps_before, mu, nu), optax.EmptyState()
    network = Network(weights, target[0] if target else None, optimizer)
    new = _step(optax.adam, network, gradient, numbers.rate, numbers.tau, numbers.decay)
    new_state = [new.weights, new.optimizer[0].mu, new.optimizer[0].nu, new.target]
    return loops.kept_if(numbers.is_taken, new_state[: len(state)], state)


def _is_array(_path: object, value: object) -> bool:
    return isinstance(value, jax.Array)
