"""The built-in actor and critics, as flax modules.

An actor maps observations `[*batch, obs]` to actions before tanh, `[*batch, action]`. A critic maps
observations and actions to values `[*batch]`, or with `atoms` to logits `[*batch, atoms]`.

Layer i has the parameters `Wi` and `bi`. As in Lillicrap et al. 2016, they start uniform within
1 / sqrt(fan-in), and in the output layer within 3e-3.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ddpg_jax.algorithm.batch_renorm import BatchRenorm
from ddpg_jax.algorithm.modules import apply, init
from ddpg_jax.backends.kernels import perceptron
from ddpg_jax.backends.matmuls import compute_dtype, dense
from ddpg_jax.backends.types import Params, PyTree
from ddpg_jax.buffers.transitions import Action, Obs
from ddpg_jax.errors import InputError

__all__ = ["Actor", "BatchRenormNetwork", "Critic", "PaperCritic", "apply", "init"]

# The paper's range for output layers: actions start central and values near zero.
_OUTPUT_LIMIT = 3e-3
# A residual block is this many times wider inside.
RESIDUAL_EXPANSION = 4

# Maps each parameter's name to its shape and the limit of its uniform initialisation.
type _Layout = dict[str, tuple[tuple[int, ...], float]]
type _Inputs = Float[Array, "*batch inputs"]
type _Outputs = Float[Array, "*batch outputs"]


class Actor(nn.Module):
    """A multilayer perceptron with ReLUs, from observations to actions before tanh.

    Attributes:
        action_size: The number of outputs. A Gaussian actor has two for each action dimension.
        hidden: The widths of the hidden layers, or of the residual blocks.
        residual: Whether to use the residual blocks of SimBa (Lee et al. 2025).
    """

    action_size: int
    hidden: Sequence[int] = (64, 64)
    residual: bool = False

    @nn.compact
    def __call__(self, obs: Float[Array, "*batch obs"]) -> Float[Array, "*batch action"]:
        if self.residual:
            return _residual(self, obs, self.action_size)
        return _perceptron(self, (obs,), self.action_size, layer_norm=False)


class Critic(nn.Module):
    """A multilayer perceptron with ReLUs, of the concatenated observation and action.

    Attributes:
        hidden: The widths of the hidden layers, or of the residual blocks.
        layer_norm: Whether LayerNorm comes before each ReLU.
        atoms: The number of logits of a categorical critic, or None for one value.
        residual: Whether to use the residual blocks of SimBa (Lee et al. 2025).
    """

    hidden: Sequence[int] = (64, 64)
    layer_norm: bool = False
    atoms: int | None = None
    residual: bool = False

    @nn.compact
    def __call__(self, obs: Obs, action: Action) -> Array:
        _check_leading_axes(obs, action)
        if self.residual:
            y = _residual(self, jnp.concatenate([obs, action], -1), self.atoms or 1)
        else:
            y = _perceptron(self, (obs, action), self.atoms or 1, self.layer_norm)
        return y if self.atoms else y[..., 0]


class PaperCritic(nn.Module):
    """The critic of Lillicrap et al. 2016, in which the action joins at the second layer.

        h1 = relu(s W1 + b1),   h2 = relu(h1 W2 + a W2a + b2),   Q = h2 W3 + b3

    Attributes:
        hidden: The widths of the two hidden layers.
        atoms: The number of logits of a categorical critic, or None for one value.
    """

    hidden: Sequence[int] = (400, 300)
    atoms: int | None = None

    @nn.compact
    def __call__(self, obs: Obs, action: Action) -> Array:
        _check_leading_axes(obs, action)
        (first, second), action_size = self.hidden, action.shape[-1]
        limit = 1 / math.sqrt(first + action_size)
        layout = _layer(1, obs.shape[-1], first) | _layer(2, first, second, limit)
        layout |= {"W2a": ((action_size, second), limit)}
        params = _parameters(self, layout | _layer(3, second, self.atoms or 1, _OUTPUT_LIMIT))
        h1, from_action = _dense(params, 1, obs, relu=True), action @ params["W2a"]
        h2 = nn.relu(_dense(params, 2, h1).astype(from_action.dtype) + from_action)
        y = _output(params, 3, h2)
        return y if self.atoms else y[..., 0]


class BatchRenormNetwork(nn.Module):
    """CrossQ's actor or critic (Bhatt et al. 2024), of its concatenated inputs.

    It is a multilayer perceptron with batch renormalisation of its input and after each ReLU.

    Attributes:
        outputs: The number of outputs.
        hidden: The widths of the hidden layers.
    """

    outputs: int
    hidden: Sequence[int] = (256, 256)

    @nn.compact
    def __call__(self, *inputs: Array, train: bool = False) -> Float[Array, "*batch outputs"]:
        x = jnp.concatenate(inputs, -1)
        params = _parameters(self, _chain([x.shape[-1], *self.hidden], self.outputs))
        last = len(self.hidden) + 1
        for layer in range(1, last):
            norm = BatchRenorm(may_be_offset=layer == 1, name=f"norm{layer}")(x, train)
            x = _dense(params, layer, norm(x), relu=True)
        # The last layer is narrow, so scaling its weights is far cheaper than scaling the batch.
        norm = BatchRenorm(may_be_offset=False, name=f"norm{last}")(x, train)
        weights, bias = norm.folded_into(params[f"W{last}"], params[f"b{last}"])
        return dense(x.astype(jnp.float32), weights, bias, False)


def apply_critics(
    critic: nn.Module,
    weights: Sequence[Params],
    obs: Obs,
    action: Action,
    train: bool | None = None,
) -> list[PyTree]:
    """Applies a critic with each of `weights`. Fused kernels do it all in one launch."""
    if type(critic) is Critic and not critic.residual and len(weights) > 1:
        params = [variables["params"] for variables in weights]
        y = perceptron.apply(_layers, params, (obs, action), critic.layer_norm)
        if y is not None:
            return list(y if critic.atoms else y[..., 0])
    return [apply(critic, variables, obs, action, train=train) for variables in weights]


def _check_leading_axes(obs: Obs, action: Action) -> None:
    """Refuses flat observations and actions that do not pair up one to one."""
    if min(obs.ndim, action.ndim) == 0 or obs.shape[:-1] != action.shape[:-1]:
        raise InputError(
            f"Observations and actions need the same leading axes and one last axis each; "
            f"got shapes {obs.shape} and {action.shape}."
        )


def _perceptron(
    module: Actor | Critic, inputs: tuple[Array, ...], size: int, layer_norm: bool
) -> _Outputs:
    """Runs on the fused kernels if they are in use and cover its shape, and otherwise on XLA."""
    width = sum(x.shape[-1] for x in inputs)
    params = _parameters(module, _chain([width, *module.hidden], size))
    y = None
    if not module.is_initializing():
        y = perceptron.apply(_layers, [params], inputs, layer_norm)
    return _layers(params, jnp.concatenate(inputs, -1), layer_norm) if y is None else y[0]


def _layers(params: Params, x: _Inputs, layer_norm: bool) -> _Outputs:
    last = len(params) // 2
    for layer in range(1, last):
        x = _dense(params, layer, x, relu=not layer_norm)
        x = nn.relu(_normalized(x)) if layer_norm else x
    return _output(params, last, x)


def _residual(module: Actor | Critic, x: _Inputs, size: int) -> _Outputs:
    """SimBa's blocks, x + relu(norm(x) W1 + b1) W2 + b2, one for each width in `hidden`."""
    blocks = [units for width in module.hidden for units in (RESIDUAL_EXPANSION * width, width)]
    params = _parameters(module, _chain([x.shape[-1], module.hidden[0], *blocks], size))
    x = _dense(params, 1, x)
    for layer in range(2, 2 + len(blocks), 2):
        x += _dense(params, layer + 1, _dense(params, layer, _normalized(x), relu=True))
    return _output(params, 2 + len(blocks), _normalized(x))


def _normalized(x: _Inputs) -> _Inputs:
    """LayerNorm with no learned scale or shift, which cost time and did not help learning."""
    return jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6)


def _output(params: Params, layer: int, x: _Inputs) -> _Outputs:
    """The last layer is always float32, as bfloat16 cannot tell a value from the next state's."""
    return _dense(params, layer, x, dtype=jnp.float32)


def _dense(
    params: Params, layer: int, x: _Inputs, relu: bool = False, dtype: type | None = None
) -> _Outputs:
    weights, bias, dtype = params[f"W{layer}"], params[f"b{layer}"], dtype or compute_dtype()
    return dense(x.astype(dtype), weights.astype(dtype), bias.astype(dtype), relu)


def _layer(number: int, inputs: int, width: int, limit: float | None = None) -> _Layout:
    limit = limit or 1 / math.sqrt(inputs)
    return {f"W{number}": ((inputs, width), limit), f"b{number}": ((width,), limit)}


def _chain(widths: Sequence[int], outputs: int) -> _Layout:
    """The layout of dense layers through `widths`, followed by an output layer."""
    layout: _Layout = {}
    for number, sizes in enumerate(itertools.pairwise(widths), 1):
        layout |= _layer(number, *sizes)
    return layout | _layer(len(widths), widths[-1], outputs, _OUTPUT_LIMIT)


def _parameters(module: nn.Module, layout: _Layout) -> Params:
    """Declares the parameters. One draw initialises all, as each takes a second to compile."""

    @functools.cache
    def uniforms() -> dict[str, Array]:
        sizes = [math.prod(shape) for shape, _ in layout.values()]
        numbers = jax.random.uniform(module.make_rng("params"), (sum(sizes),), jnp.float32, -1, 1)
        return dict(zip(layout, jax.lax.split(numbers, sizes), strict=True))

    def initial(name: str) -> Array:
        shape, limit = layout[name]
        return limit * uniforms()[name].reshape(shape)

    params = {name: module.variable("params", name, initial, name).value for name in layout}
    for name, (shape, _) in layout.items():
        if (got := params[name].shape) != shape:
            raise InputError(f"This {type(module).__name__}'s {name} must be {shape}, got {got}.")
    return params
