"""Actors and critics, as flax modules.

An actor maps `[..., obs]` to `[..., action]` before tanh. A critic maps `[..., obs]` and
`[..., action]` to a value for each pair, `[...]`, or with `atoms` to logits `[..., atoms]`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ddpg_jax.backends.kernels import perceptron
from ddpg_jax.backends.matmuls import compute_dtype, dense
from ddpg_jax.errors import InputError

# The paper's range for output layers: actions start central and values near zero.
_OUTPUT_LIMIT = 3e-3
RESIDUAL_EXPANSION = 4

# By name, each parameter's shape and the limit within which it starts.
_Layout = dict[str, tuple[tuple[int, ...], float]]


class Actor(nn.Module):
    """A ReLU network, initialised as the actor of the DDPG paper."""

    action_size: int
    hidden: Sequence[int] = (64, 64)
    residual: bool = False

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        if self.residual:
            return _residual(self, obs, self.action_size)
        return _perceptron(self, (obs,), self.action_size, layer_norm=False)


class Critic(nn.Module):
    """A ReLU network of observation and action, joined at its input."""

    hidden: Sequence[int] = (64, 64)
    layer_norm: bool = False
    atoms: int | None = None
    residual: bool = False

    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        check_leading_axes(obs, action)
        if self.residual:
            y = _residual(self, jnp.concatenate([obs, action], -1), self.atoms or 1)
        else:
            y = _perceptron(self, (obs, action), self.atoms or 1, self.layer_norm)
        return y if self.atoms else y[..., 0]


class PaperCritic(nn.Module):
    """The critic of Lillicrap et al. 2016, in which the action joins at the second layer."""

    hidden: Sequence[int] = (400, 300)
    atoms: int | None = None

    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        check_leading_axes(obs, action)
        (first, second), actions = self.hidden, action.shape[-1]
        limit = 1 / math.sqrt(first + actions)
        layout = _layer(1, obs.shape[-1], first) | _layer(2, first, second, limit)
        layout |= {"W2a": ((actions, second), limit)}
        params = _parameters(self, layout | _layer(3, second, self.atoms or 1, _OUTPUT_LIMIT))
        h1, from_action = _dense(params, 1, obs, relu=True), action @ params["W2a"]
        h2 = nn.relu(_dense(params, 2, h1).astype(from_action.dtype) + from_action)
        y = _output(params, 3, h2)
        return y if self.atoms else y[..., 0]


def apply_critics(
    critic: nn.Module, weights: Sequence[Any], obs: jax.Array, action: jax.Array
) -> list[Any]:
    """A critic's output with each of `weights`: in one launch, where fused kernels are in use."""
    if type(critic) is Critic and not critic.residual and len(weights) > 1:
        each = [own["params"] for own in weights]
        y = perceptron.apply(_layers, each, (obs, action), critic.layer_norm)
        if y is not None:
            return list(y if critic.atoms else y[..., 0])
    return [critic.apply(own, obs, action) for own in weights]


def check_leading_axes(obs: jax.Array, action: jax.Array) -> None:
    """Refuses flat observations and actions that do not pair up one to one."""
    if min(obs.ndim, action.ndim) == 0 or obs.shape[:-1] != action.shape[:-1]:
        raise InputError(
            f"Observations and actions need the same leading axes and one last axis each; "
            f"got shapes {obs.shape} and {action.shape}."
        )


def _perceptron(
    module: Actor | Critic, inputs: tuple[jax.Array, ...], size: int, layer_norm: bool
) -> jax.Array:
    width = sum(x.shape[-1] for x in inputs)
    params = _parameters(module, _chain([width, *module.hidden], size))
    y = (
        None
        if module.is_initializing()
        else perceptron.apply(_layers, [params], inputs, layer_norm)
    )
    return _layers(params, jnp.concatenate(inputs, -1), layer_norm) if y is None else y[0]


def _layers(params: dict[str, jax.Array], x: jax.Array, layer_norm: bool) -> jax.Array:
    last = len(params) // 2
    for layer in range(1, last):
        x = _dense(params, layer, x, relu=not layer_norm)
        x = nn.relu(_normalized(x)) if layer_norm else x
    return _output(params, last, x)


def _residual(module: Actor | Critic, x: jax.Array, size: int) -> jax.Array:
    """SimBa's blocks (Lee et al. 2025), one for each width in `hidden`."""
    blocks = [each for width in module.hidden for each in (RESIDUAL_EXPANSION * width, width)]
    params = _parameters(module, _chain([x.shape[-1], module.hidden[0], *blocks], size))
    x = _dense(params, 1, x)
    for layer in range(2, 2 + len(blocks), 2):
        x += _dense(params, layer + 1, _dense(params, layer, _normalized(x), relu=True))
    return _output(params, 2 + len(blocks), _normalized(x))


def _normalized(x: jax.Array) -> jax.Array:
    """LayerNorm with no learned scale or shift, which cost time and did not help learning."""
    return jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6)


def _output(params: dict[str, jax.Array], layer: int, x: jax.Array) -> jax.Array:
    """Always float32, as bfloat16 could not tell a value from the next state's."""
    return _dense(params, layer, x, dtype=jnp.float32)


def _dense(
    params: dict[str, jax.Array], layer: int, x: jax.Array, relu: bool = False, dtype: Any = None
) -> jax.Array:
    weights, bias, dtype = params[f"W{layer}"], params[f"b{layer}"], dtype or compute_dtype()
    return dense(x.astype(dtype), weights.astype(dtype), bias.astype(dtype), relu)


def _layer(number: int, inputs: int, width: int, limit: float | None = None) -> _Layout:
    limit = limit or 1 / math.sqrt(inputs)
    return {f"W{number}": ((inputs, width), limit), f"b{number}": ((width,), limit)}


def _chain(widths: Sequence[int], outputs: int) -> _Layout:
    layout: _Layout = {}
    for number, sizes in enumerate(itertools.pairwise(widths), 1):
        layout |= _layer(number, *sizes)
    return layout | _layer(len(widths), widths[-1], outputs, _OUTPUT_LIMIT)


def _parameters(module: nn.Module, layout: _Layout) -> dict[str, jax.Array]:
    """They start uniform. One draw serves all, as a draw for each takes a second to compile."""

    @functools.cache
    def drawn() -> dict[str, jax.Array]:
        sizes = [math.prod(shape) for shape, _ in layout.values()]
        numbers = jax.random.uniform(module.make_rng("params"), (sum(sizes),), jnp.float32, -1, 1)
        return dict(zip(layout, jax.lax.split(numbers, sizes), strict=True))

    def initial(name: str) -> jax.Array:
        shape, limit = layout[name]
        return limit * drawn()[name].reshape(shape)

    params = {name: module.variable("params", name, initial, name).value for name in layout}
    for name, (shape, _) in layout.items():
        if (has := params[name].shape) != shape:
            raise InputError(f"This {type(module).__name__}'s {name} must be {shape}, got {has}.")
    return params
