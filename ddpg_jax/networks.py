"""Actors and critics, as flax modules.

An actor maps `[..., obs]` to `[..., action]` before tanh. A critic maps `[..., obs]` and
`[..., action]` to a value for each pair, `[...]`, or with `atoms` to logits `[..., atoms]`.
"""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from ddpg_jax.errors import InputError
from ddpg_jax.support.matmuls import compute_dtype, dense

# The paper's range for output layers: actions start central and values near zero.
_OUTPUT_LIMIT = 3e-3
RESIDUAL_EXPANSION = 4


class Actor(nn.Module):
    """A ReLU network, initialised as the actor of the DDPG paper."""

    action_size: int
    hidden: Sequence[int] = (64, 64)
    residual: bool = False

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x, layer = _residual(self, obs) if self.residual else _layers(self, obs, False)
        return _output(self, layer, x, self.action_size)


class Critic(nn.Module):
    """A ReLU network of observation and action, joined at its input."""

    hidden: Sequence[int] = (64, 64)
    layer_norm: bool = False
    atoms: int | None = None
    residual: bool = False

    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        check_leading_axes(obs, action)
        x = jnp.concatenate([obs, action], -1)
        x, layer = _residual(self, x) if self.residual else _layers(self, x, self.layer_norm)
        return _value(self, layer, x)


class PaperCritic(nn.Module):
    """The critic of Lillicrap et al. 2016, in which the action joins at the second layer."""

    hidden: Sequence[int] = (400, 300)
    atoms: int | None = None

    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        check_leading_axes(obs, action)
        first, second = self.hidden
        limit = 1 / math.sqrt(first + action.shape[-1])
        h1 = _dense(self, 1, obs, first, relu=True)
        from_action = action @ self.param("W2a", _uniform(limit), (action.shape[-1], second))
        h2 = nn.relu(_dense(self, 2, h1, second, limit).astype(from_action.dtype) + from_action)
        return _value(self, 3, h2)


def check_leading_axes(obs: jax.Array, action: jax.Array) -> None:
    """Refuses flat observations and actions that do not pair up one to one."""
    if min(obs.ndim, action.ndim) == 0 or obs.shape[:-1] != action.shape[:-1]:
        raise InputError(
            f"Observations and actions need the same leading axes and one last axis each; "
            f"got shapes {obs.shape} and {action.shape}."
        )


def _layers(module: Actor | Critic, x: jax.Array, layer_norm: bool) -> tuple[jax.Array, int]:
    """The last hidden layer, and the next layer's number."""
    for layer, width in enumerate(module.hidden, 1):
        x = _dense(module, layer, x, width, relu=not layer_norm)
        x = nn.relu(_normalized(x)) if layer_norm else x
    return x, len(module.hidden) + 1


def _residual(module: Actor | Critic, x: jax.Array) -> tuple[jax.Array, int]:
    """The same for SimBa's blocks (Lee et al. 2025), one for each width in `hidden`."""
    x = _dense(module, 1, x, module.hidden[0])
    for block, width in enumerate(module.hidden, 1):
        inner = _dense(module, 2 * block, _normalized(x), RESIDUAL_EXPANSION * width, relu=True)
        x += _dense(module, 2 * block + 1, inner, width)
    return _normalized(x), 2 * len(module.hidden) + 2


def _normalized(x: jax.Array) -> jax.Array:
    """LayerNorm with no learned scale or shift, which cost time and did not help learning."""
    return jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6)


def _value(module: Critic | PaperCritic, layer: int, x: jax.Array) -> jax.Array:
    output = _output(module, layer, x, module.atoms or 1)
    return output if module.atoms else output[..., 0]


def _output(module: nn.Module, layer: int, x: jax.Array, width: int) -> jax.Array:
    """Always float32, as bfloat16 could not tell a value from the next state's."""
    return _dense(module, layer, x, width, _OUTPUT_LIMIT, dtype=jnp.float32)


def _dense(
    module: nn.Module,
    layer: int,
    x: jax.Array,
    width: int,
    limit: float | None = None,
    relu: bool = False,
    dtype: Any = None,
) -> jax.Array:
    """`x W + b`, both starting uniform within `limit`, by default 1 / sqrt(inputs)."""
    init = _uniform(limit or 1 / math.sqrt(x.shape[-1]))
    weights = module.param(f"W{layer}", init, (x.shape[-1], width))
    bias, dtype = module.param(f"b{layer}", init, (width,)), dtype or compute_dtype()
    return dense(x.astype(dtype), weights.astype(dtype), bias.astype(dtype), relu)


def _uniform(limit: float) -> Initializer:
    def init(key: jax.Array, shape: Sequence[int], *_: object, **__: object) -> jax.Array:
        return jax.random.uniform(key, shape, jnp.float32, -limit, limit)

    return init
