"""What a learner holds, and how its networks are applied. Inputs are in the networks' units."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.algorithm import categorical, networks
from ddpg_jax.algorithm.categorical import ReturnRange
from ddpg_jax.algorithm.normalize import Units
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.config.config import Config, Reduction
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.spaces.bijectors import TanhBijector
from ddpg_jax.spaces.choices import Choices
from ddpg_jax.spaces.packing import Packing

# As in the code of SAC's authors.
_LOG_DEVIATIONS = (-20.0, 2.0)


class LearnerState(struct.PyTreeNode):
    """`temperature` learns the logarithm of a factor on `Config.temperature`."""

    actor: Network
    critic: Network
    units: Units
    temperature: Network | None
    returns: ReturnRange | None
    observations: Packing = struct.field(pytree_node=False)
    actor_observations: Packing = struct.field(pytree_node=False)
    actions: Packing = struct.field(pytree_node=False)
    architecture: str = struct.field(pytree_node=False)


class Choice(NamedTuple):
    """An action in [-1, 1], the mean before tanh, and a stochastic actor's log-density.

    A discrete action is 1 at the chosen values and -1 at the others. Its `pre_tanh` is the logits,
    and its `log_prob` the expected one.
    """

    action: jax.Array
    pre_tanh: jax.Array
    log_prob: Any = None


def actor_module(config: Config, actions: Packing) -> Any:
    if config.actor is not None:
        return config.actor
    residual = config.architecture == "residual"
    return networks.Actor(_outputs(config, actions), config.actor_hidden or config.hidden, residual)


def samples(config: Config, actions: Packing) -> bool:
    """Whether the actor gives a distribution, from which it draws to explore and to learn."""
    return config.temperature is not None or actions.choices is not None


def choose(
    config: Config,
    state: LearnerState,
    weights: Any,
    obs: jax.Array,
    noise: Any = None,
    scale: Any = 1.0,
) -> Choice:
    """A stochastic or discrete actor samples if it is given standard normal `noise`."""
    actions, units = state.actions, state.units
    obs = state.observations.select(obs, state.actor_observations)
    output = actor_module(config, actions).apply(weights, obs)
    _check_output("actor", output, obs, (*obs.shape[:-1], _outputs(config, actions)))
    mean = output[..., : actions.size]
    if noise is None or not samples(config, actions):
        return Choice(greedy(actions, units, output), mean)
    if actions.choices:
        return _gumbel_softmax(config, actions.choices, output, scale * _as_gumbel(noise))
    noise, log_deviation = scale * noise, jnp.clip(output[..., actions.size :], *_LOG_DEVIATIONS)
    sample = mean + jnp.exp(log_deviation) * noise
    log_prob = -(noise**2 + math.log(2 * math.pi)) / 2 - log_deviation
    log_prob -= TanhBijector().log_abs_det_jacobian(sample)
    return Choice(units.squash(sample), mean, units.where_free(log_prob).sum(-1))


def greedy(actions: Packing, units: Units, output: jax.Array) -> jax.Array:
    """The action that an actor's output stands for without noise."""
    if actions.choices:
        return 2 * actions.choices.best(output) - 1
    return units.squash(output[..., : actions.size])


def _gumbel_softmax(config: Config, choices: Choices, logits: jax.Array, noise: Any) -> Choice:
    """Straight through (Jang et al. 2017): a one-hot sample with the softmax's gradient."""
    soft = choices.each(jax.nn.softmax, logits + noise)
    sample = choices.best(logits + noise) + (soft - jax.lax.stop_gradient(soft))
    if config.temperature is None:
        return Choice(2 * sample - 1, logits)
    log_chances = choices.each(jax.nn.log_softmax, logits)
    return Choice(2 * sample - 1, logits, (jnp.exp(log_chances) * log_chances).sum(-1))


def _as_gumbel(normal: jax.Array) -> jax.Array:
    """By quantile, so that noise that is correlated in time stays so."""
    share = jax.lax.erfc(-jnp.clip(normal, -5, 5) / math.sqrt(2)) / 2
    return -jnp.log(-jnp.log(share))


def _outputs(config: Config, actions: Packing) -> int:
    """A Gaussian actor gives the means, and then the logarithms of the deviations."""
    is_gaussian = config.temperature is not None and actions.choices is None
    return actions.size * (2 if is_gaussian else 1)


def temperature(config: Config, state: LearnerState) -> jax.Array:
    assert state.temperature is not None
    assert config.temperature is not None
    return config.temperature * jnp.exp(state.temperature.weights)


@dataclasses.dataclass(frozen=True)
class Critics:
    """Several critics of one shape. Their weights are a tuple, and a lone critic's are bare."""

    module: Any
    count: int
    atoms: int | None

    @classmethod
    def of(cls, config: Config) -> "Critics":
        kind = config.architecture
        if config.critic is not None:
            module: Any = config.critic
        elif kind == "paper":
            module = networks.PaperCritic(config.hidden, config.atoms)
        else:
            module = networks.Critic(
                config.hidden, kind == "layer_norm", config.atoms, kind == "residual"
            )
        return cls(module, config.critics, config.atoms)

    def init(self, key: jax.Array, obs: jax.Array, action: jax.Array) -> Any:
        if self.count == 1:
            return self.module.init(key, obs, action)
        # One draw for all, since each call to the generator is slow to compile.
        stacked = jax.vmap(lambda key: self.module.init(key, obs, action))(
            jax.random.split(key, self.count)
        )
        return tuple(jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(self.count))

    def outputs(self, weights: Any, obs: jax.Array, action: jax.Array) -> list[jax.Array]:
        """Each critic's values `[B]`, or its logits `[B, atoms]`."""
        outputs, batch = [], obs.shape[:-1]
        each = [weights] if self.count == 1 else weights
        for output in networks.apply_critics(self.module, each, obs, action):
            if self.atoms is None and jnp.shape(output) == (*batch, 1):
                output = output[..., 0]
            _check_output("critic", output, obs, (*batch, self.atoms) if self.atoms else batch)
            outputs.append(output)
        return outputs

    def values(self, weights: Any, support: Any, obs: jax.Array, action: jax.Array) -> list[Any]:
        outputs = self.outputs(weights, obs, action)
        return [categorical.mean(logits, support) for logits in outputs] if self.atoms else outputs


def support(config: Config, state: LearnerState) -> jax.Array | None:
    """The values of a categorical critic's atoms."""
    if config.atoms is None:
        return None
    given: Any = config.value_min, config.value_max
    low, high = state.returns.ends if state.returns else given
    share = jnp.linspace(0, 1, config.atoms, dtype=jnp.float32)
    return (low + share * (high - low)) / state.units.value_unit(config.reward_scale)


def value(
    config: Config,
    state: LearnerState,
    weights: Any,
    obs: jax.Array,
    action: jax.Array,
    reduction: Reduction = "mean",
) -> jax.Array:
    """The critics' values `[B]`, combined."""
    if reduction == "first" and config.critics > 1:  # A fused kernel would compute them all.
        weights = weights[:1]
    return reduced(
        Critics.of(config).values(weights, support(config, state), obs, action), reduction
    )


def outputs(config: Config, weights: Any, obs: jax.Array, action: jax.Array) -> list[jax.Array]:
    """Each critic's values `[B]`, or its logits `[B, atoms]`."""
    return Critics.of(config).outputs(weights, obs, action)


def reduced(each: Sequence[jax.Array], reduction: Reduction) -> jax.Array:
    if reduction not in get_args(Reduction):
        raise unknown_name("reduction", reduction, get_args(Reduction))
    if reduction == "first" or len(each) == 1:
        return each[0]
    if reduction == "min":
        return functools.reduce(jnp.minimum, each)
    return functools.reduce(jnp.add, each) / len(each)


def _check_output(name: str, output: Any, obs: jax.Array, expected: tuple[int, ...]) -> None:
    if getattr(output, "shape", None) != expected:
        raise InputError(
            f"For observations of shape {obs.shape}, this configuration's {name} must give one "
            f"array of shape {expected}; got {jax.tree.map(jnp.shape, output)}."
        )
