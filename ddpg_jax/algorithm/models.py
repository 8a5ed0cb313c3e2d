"""The learner's state, and the forward passes of its actor and critics.

Everything here is in the networks' units: normalised observations, actions in [-1, 1] and scaled
values. `normalize.py` converts to and from the environment's units.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
from flax import struct
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from ddpg_jax.algorithm import categorical, encoder, modules, networks
from ddpg_jax.algorithm.encoder import Inputs
from ddpg_jax.algorithm.normalize import Units
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.backends import matmuls
from ddpg_jax.backends.types import Params, PRNGKey, PyTree, Scalar
from ddpg_jax.buffers.transitions import Action, Batch, Obs
from ddpg_jax.config.config import Config, Reduction
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.spaces.bijectors import TanhBijector
from ddpg_jax.spaces.choices import Choices
from ddpg_jax.spaces.packing import Packing

# One number for each observation, such as Q(s, a).
type Value = Float[Array, "*batch"]

# As in the code of SAC's authors.
_LOG_STD_RANGE = (-20.0, 2.0)


class LearnerState(struct.PyTreeNode):
    """Everything that the learner has learned.

    Attributes:
        actor: The actor's weights, target weights and optimiser state.
        critic: The same for the critics. Their weights are a tuple, with an entry for each.
        units: The action's bounds, and the statistics that scale observations and rewards.
        temperature: For a stochastic actor, the log of a learned factor on `Config.temperature`.
        returns: For categorical critics without a fixed range, the range of returns so far.
        actor_inputs: What the actor sees of an observation.
        critic_inputs: What the critics see of it.
        actions: How an action is flattened into a vector.
        architecture: `Config.architecture`, kept so that a continued run cannot change it.
        extra: What `Config.init_state` returned, or None.
    """

    actor: Network
    critic: Network
    units: Units
    temperature: Network | None
    returns: categorical.ReturnRange | None
    actor_inputs: Inputs = struct.field(pytree_node=False)
    critic_inputs: Inputs = struct.field(pytree_node=False)
    actions: Packing = struct.field(pytree_node=False)
    architecture: str = struct.field(pytree_node=False)
    extra: PyTree = None

    @property
    def observations(self) -> Packing:
        """How an observation is flattened into a vector."""
        return self.actor_inputs.observations

    @property
    def actor_observations(self) -> Packing:
        """The same for the part of an observation that the actor sees."""
        return self.actor_inputs.seen

    @property
    def encoders(self) -> encoder.Encoders:
        """The weights of the convolutions for each image."""
        return encoder.encoders_in(self.actor.weights) | encoder.encoders_in(self.critic.weights)


class Choice(NamedTuple):
    """The result of the actor's forward pass.

    Attributes:
        action: The action, in [-1, 1]. A discrete one is 1 at the chosen values and -1 elsewhere.
        pre_tanh: The mean before tanh, or for a discrete action the logits.
        log_prob: log pi(action | obs), if a stochastic actor has sampled. For a discrete action it
            is the expectation of that, the negative entropy.
    """

    action: Float[Array, "*batch action"]
    pre_tanh: Float[Array, "*batch action"]
    log_prob: Float[Array, "*batch"] | None = None


def actor_module(config: Config, actions: Packing) -> Any:
    """Returns the actor's flax module: `config.actor`, or else the built-in one."""
    if config.actor is not None:
        return modules.as_linen(config.actor, action_size=actions.size)
    hidden, size = config.actor_hidden or config.hidden, _actor_output_size(config, actions)
    if config.architecture == "batch_norm":
        return networks.BatchRenormNetwork(size, hidden)
    return networks.Actor(size, hidden, residual=config.architecture == "residual")


def samples_actions(config: Config, actions: Packing) -> bool:
    """Whether the actor outputs a distribution, which it samples both to explore and to learn."""
    return config.temperature is not None or actions.choices is not None


def observed(state: LearnerState, obs: Obs) -> Float[Array, "*batch features"]:
    """Maps flat raw observations to what the actor and the critics take."""
    return state.actor_inputs.encode(state.encoders, state.units.normalize_obs(obs))


def encoded(config: Config, state: LearnerState, batch: Batch) -> Batch:
    """Replaces the images in a normalised batch by their features, which carry no gradient."""
    if state.actor_inputs.channels is None:
        return batch
    with matmuls.multiplying_in(config.precision):
        encode = functools.partial(state.actor_inputs.encode, state.encoders)
        return batch._replace(
            obs=encode(batch.obs), next_obs=encode(batch.next_obs), pixels=batch.obs
        )


def training_encoder(weights: Params, state: LearnerState, batch: Batch) -> Batch:
    """Returns the batch with `obs` as a function of any image encoder among `weights`.

    A loss trains the encoder by using that.
    """
    if batch.pixels is None:
        return batch
    obs = state.actor_inputs.encode(encoder.encoders_in(weights), batch.pixels, batch.obs)
    return batch._replace(obs=obs, pixels=None)


def choose(
    config: Config,
    state: LearnerState,
    weights: Params,
    obs: Float[Array, "*batch obs"],
    noise: Float[Array, "*batch action"] | None = None,
    scale: Scalar = 1.0,
    *,
    train: bool | None = None,
) -> Choice:
    """Applies the actor with `weights` to normalised observations.

    Without `noise`, the action is tanh(mean), or the discrete action with the highest logits. With
    standard normal `noise`, a stochastic actor returns the reparameterised sample
    tanh(mean + std * scale * noise) and its log-density (Haarnoja et al. 2018), and a discrete
    actor returns a Gumbel-softmax sample. A deterministic actor ignores the noise.

    `train` is the module's flag. By default it is true only for the weights that a loss trains.
    """
    actions, units = state.actions, state.units
    weights, obs = state.actor_inputs.of_head(weights, obs)
    output = modules.apply(actor_module(config, actions), weights, obs, train=train)
    _check_output("actor", output, obs, (*obs.shape[:-1], _actor_output_size(config, actions)))
    mean = output[..., : actions.size]
    if noise is None or not samples_actions(config, actions):
        return Choice(greedy(actions, units, output), mean)
    if choices := actions.choices:
        return _gumbel_softmax(config, choices, output, jnp.multiply(scale, _as_gumbel(noise)))
    return squashed_gaussian(units, output, jnp.multiply(scale, noise))


def squashed_gaussian(
    units: Units, output: Float[Array, "*batch outputs"], epsilon: Action
) -> Choice:
    """Samples tanh(mean + std * epsilon), from an output of means and then log deviations."""
    size = epsilon.shape[-1]
    mean, log_std = output[..., :size], jnp.clip(output[..., size:], *_LOG_STD_RANGE)
    sample = mean + jnp.exp(log_std) * epsilon
    log_prob = -(epsilon**2 + math.log(2 * math.pi)) / 2 - log_std
    log_prob -= TanhBijector().log_abs_det_jacobian(sample)
    return Choice(units.squash(sample), mean, units.mask_fixed(log_prob).sum(-1))


def greedy(actions: Packing, units: Units, output: Float[Array, "*batch outputs"]) -> Action:
    """Turns the actor's output into the action in [-1, 1] that it takes without noise."""
    if actions.choices:
        return 2 * actions.choices.one_hot_argmax(output) - 1
    return units.squash(output[..., : actions.size])


def _gumbel_softmax(config: Config, choices: Choices, logits: Action, gumbel: Action) -> Choice:
    """The straight-through estimator (Jang et al. 2017): one-hot, with the softmax's gradient."""
    soft = choices.per_element(jax.nn.softmax, logits + gumbel)
    sample = choices.one_hot_argmax(logits + gumbel) + (soft - jax.lax.stop_gradient(soft))
    if config.temperature is None:
        return Choice(2 * sample - 1, logits)
    log_probs = choices.per_element(jax.nn.log_softmax, logits)
    return Choice(2 * sample - 1, logits, (jnp.exp(log_probs) * log_probs).sum(-1))


def _as_gumbel(normal: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Maps normal noise to Gumbel noise by quantile, which keeps its correlation in time."""
    quantile = jax.lax.erfc(-jnp.clip(normal, -5, 5) / math.sqrt(2)) / 2
    return -jnp.log(-jnp.log(quantile))


def _actor_output_size(config: Config, actions: Packing) -> int:
    """A Gaussian actor outputs the means, and then the log standard deviations."""
    is_gaussian = config.temperature is not None and actions.choices is None
    return actions.size * (2 if is_gaussian else 1)


def temperature(config: Config, state: LearnerState) -> Float[Array, ""]:
    """Returns alpha, the current weight on a stochastic actor's entropy."""
    assert state.temperature is not None
    assert config.temperature is not None
    return config.temperature * jnp.exp(state.temperature.weights)


@dataclasses.dataclass(frozen=True)
class Critics:
    """An ensemble of `count` critics that share one flax module.

    Its weights are a tuple with an entry for each critic.

    Attributes:
        allows_any_shape: Whether only custom code trains it, so that it may output anything.
    """

    module: Any
    count: int
    atoms: int | None
    allows_any_shape: bool = False

    @classmethod
    def of(cls, config: Config) -> Self:
        """Returns the ensemble of `config.critic`, or else of the built-in critic."""
        kind, hidden, atoms = config.architecture, config.hidden, config.atoms
        if config.critic is not None:
            is_custom = bool(config.update or (config.actor_loss and config.critic_loss))
            return cls(config.critic, config.critics, atoms, is_custom and not atoms)
        if kind == "batch_norm":
            return cls(networks.BatchRenormNetwork(atoms or 1, hidden), config.critics, atoms)
        if kind == "paper":
            return cls(networks.PaperCritic(hidden, atoms), config.critics, atoms)
        module = networks.Critic(hidden, kind == "layer_norm", atoms, residual=kind == "residual")
        return cls(module, config.critics, atoms)

    def init(self, key: PRNGKey, obs: Obs, action: Action) -> Params:
        """Initialises each critic independently."""
        init = functools.partial(modules.init, self._linen(action))
        if self.count == 1:
            return (init(key, obs, action),)
        # One draw for all, since each call to the generator is slow to compile.
        keys = jax.random.split(key, self.count)
        stacked = jax.vmap(lambda key: init(key, obs, action))(keys)
        return tuple(jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(self.count))

    def outputs(
        self, weights: Params, obs: Obs, action: Action, train: bool | None = None
    ) -> list[PyTree]:
        """Returns each critic's values `[batch]`, or its logits `[batch, atoms]`."""
        if not isinstance(weights, tuple | list):
            raise InputError("Critics' weights are a tuple. For one of them, pass `weights[:1]`.")
        outputs, batch = [], obs.shape[:-1]
        for output in self._apply(weights, obs, action, train):
            if self.atoms is None and getattr(output, "shape", None) == (*batch, 1):
                output = output[..., 0]
            if not self.allows_any_shape:
                _check_output("critic", output, obs, (*batch, self.atoms) if self.atoms else batch)
            outputs.append(output)
        return outputs

    def values(
        self,
        weights: Params,
        support: Float[Array, " atoms"] | None,
        obs: Obs,
        action: Action,
        train: bool | None = None,
    ) -> list[Value]:
        """Returns each critic's Q(obs, action). A categorical critic's is its mean on `support`.

        A critic of another shape, such as one of quantiles, gives the mean of all its outputs.
        """
        if not self.has_standard_shape(weights, obs, action):
            # A row at a time, since any axis of the outputs could be the batch's.
            return jax.vmap(functools.partial(self._mean_outputs, weights))(obs, action)
        outputs = self.outputs(weights, obs, action, train)
        return outputs if support is None else [categorical.mean(x, support) for x in outputs]

    def has_standard_shape(self, weights: Params, obs: Obs, action: Action) -> bool:
        """Whether it outputs values or logits, as the built-in losses need."""
        if not self.allows_any_shape:
            return True
        (output,) = jax.eval_shape(self.outputs, weights[:1], obs, action)
        return getattr(output, "shape", None) == obs.shape[:-1]

    def _apply(self, weights: Params, obs: Obs, action: Action, train: bool | None) -> list[PyTree]:
        module = self._linen(action)
        if (inputs := weights[0].get(modules.INPUTS)) is None:
            return networks.apply_critics(module, weights, obs, action, train)
        return [
            modules.apply(module, *inputs.of_head(x, obs), action, train=train) for x in weights
        ]

    def _mean_outputs(self, weights: Params, obs: Obs, action: Action) -> list[Value]:
        outputs = self.outputs(weights, obs[None], action[None], train=False)
        return [ravel_pytree(output)[0].mean() for output in outputs]

    def _linen(self, action: Action) -> Any:
        return modules.as_linen(self.module, action_size=action.shape[-1])


def support(config: Config, state: LearnerState) -> Float[Array, " atoms"] | None:
    """Returns the values of a categorical critic's atoms, or None for a scalar critic."""
    if config.atoms is None:
        return None
    fixed_range: Any = config.value_min, config.value_max
    low, high = state.returns.ends if state.returns else fixed_range
    fraction = jnp.linspace(0, 1, config.atoms, dtype=jnp.float32)
    return (low + fraction * (high - low)) / state.units.value_unit(config.reward_scale)


def value(
    config: Config,
    state: LearnerState,
    weights: Params,
    obs: Float[Array, "*batch obs"],
    action: Float[Array, "*batch action"],
    reduction: Reduction = "mean",
    *,
    train: bool | None = None,
) -> Float[Array, "*batch"]:
    """Returns Q(obs, action): the "mean" or "min" of the critics with `weights`, or the "first"."""
    if reduction == "first" and config.critics > 1:  # A fused kernel would compute them all.
        weights = weights[:1]
    values = Critics.of(config).values(weights, support(config, state), obs, action, train)
    return reduce_critics(values, reduction)


def outputs(
    config: Config, weights: Params, obs: Obs, action: Action, *, train: bool | None = None
) -> list[PyTree]:
    """Returns a list with each critic's values `[batch]`, or its logits `[batch, atoms]`.

    If both losses are custom, a custom critic's outputs may have any shape. `train` is the module's
    flag. By default it is true only for the weights that a loss trains.
    """
    return Critics.of(config).outputs(weights, obs, action, train)


def reduce_critics(arrays: Sequence[Array], reduction: Reduction) -> Array:
    """Combines one array from each critic, elementwise."""
    if reduction not in get_args(Reduction):
        raise unknown_name("reduction", reduction, get_args(Reduction))
    if reduction == "first" or len(arrays) == 1:
        return arrays[0]
    if reduction == "min":
        return functools.reduce(jnp.minimum, arrays)
    return functools.reduce(jnp.add, arrays) / len(arrays)


def _check_output(name: str, output: PyTree, obs: Obs, expected: tuple[int, ...]) -> None:
    if getattr(output, "shape", None) != expected:
        hint = " Other shapes need a custom critic_loss and actor_loss." if name == "critic" else ""
        raise InputError(
            f"For observations of shape {obs.shape}, this configuration's {name} must give one "
            f"array of shape {expected}; got {jax.tree.map(jnp.shape, output)}.{hint}"
        )
