"""Everything that defines a run, apart from its environment and seed."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, Self, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from ddpg_jax.backends.types import Predicate, Scalar
from ddpg_jax.config import fields, parts
from ddpg_jax.config.extra import Extra
from ddpg_jax.config.parts import NoiseProcess, Part
from ddpg_jax.config.presets import preset_settings
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.spaces.framing import Framing
from ddpg_jax.spaces.packing import Packing

Architecture = Literal["layer_norm", "plain", "paper", "residual", "batch_norm"]
Reduction = Literal["min", "mean", "first"]
Noise = Literal["gaussian", "pink"]
Precision = Literal["default", "float32", "bfloat16"]
Kernels = Literal["auto", "fused", "xla"]
Decay = Literal["linear", "cosine"]
type LearningRate = float | optax.Schedule


class Config(struct.PyTreeNode):
    """The hyperparameters of a run. `Config.preset` gives those of a named algorithm.

    It is a frozen pytree. Counts and choices are static, so changing one can compile a new program.
    Every other number is a traced leaf, which `vmap` can batch and which never recompiles.
    """

    steps: int = fields.count(30_000, most=2**60)
    """Environment steps in all, rounded up to a whole vector step."""
    num_envs: int = fields.count(8, least=0)
    """Environments that one agent steps side by side. 0: learn offline, from logged data alone."""
    updates_per_step: float = fields.ratio(1)
    """Updates after each vector step. 0.25 is one after every fourth."""
    warmup_steps: int | None = fields.count(None, least=0, most=2**60)
    """Steps of random actions before the first update. None: 1,000, or half of a shorter run."""
    batch_size: int = fields.count(128)
    """Transitions in each update."""
    buffer_size: int = fields.count(1_000_000)
    """Transitions that the replay buffer keeps, rounded up to a whole vector step."""
    n_step: int = fields.count(3, most=1000)
    """The n of n-step returns: rewards summed before the TD target bootstraps."""
    hidden: tuple[int, ...] = fields.widths((64, 64))
    """Widths of the hidden layers, or of the residual blocks."""
    architecture: Architecture = fields.choice("layer_norm", get_args(Architecture))
    """layer_norm: LayerNorm in the critic. plain: none. paper: DDPG's. residual: SimBa's.
    batch_norm: CrossQ's."""
    normalize_observations: bool = fields.choice(True, (False, True))
    """Standardise observations by their running mean and standard deviation."""
    evals: int = fields.count(10, most=100_000)
    """Evaluations after the one at step 0, evenly spaced, the last at the end."""
    eval_episodes: int = fields.count(16)
    """Fresh episodes, without noise, in each evaluation."""

    actor_lr: LearningRate = fields.learning_rate(2e-3)
    """The actor's learning rate."""
    critic_lr: LearningRate = fields.learning_rate(2e-3)
    """The critics' learning rate."""
    tau: float | None = fields.number(0.05, most=1, optional=True)
    """The Polyak coefficient: target = tau * weights + (1 - tau) * target, at each actor update.
    None: no target networks, as in CrossQ."""
    gamma: float = fields.number(0.99, most=1)
    """The discount factor."""
    noise_scale: float = fields.number(0.5)
    """Standard deviation of the exploration noise, on actions scaled to [-1, 1]."""
    noise_correlation: float | None = fields.number(0.9, most=1, optional=True)
    """Correlation of successive Gaussian noises (Ornstein-Uhlenbeck). None: white."""
    reward_scale: float | None = fields.number(0.3, optional=True)
    """Root mean square to which the critic's rewards are scaled. None: raw rewards."""
    saturation_penalty: float | None = fields.number(5e-3, optional=True)
    """Weight on the actor's squared output before tanh. None: no penalty."""
    env_params: dict[str, Any] = fields.named_numbers()
    """Overrides of the environment's parameters, by name."""
    extra: dict[str, Any] = fields.extra()
    """Named hyperparameters for custom losses and other custom parts to read."""

    # Run folders made before a field existed lack it, so its default must leave the part off.
    env_ranges: dict[str, Any] = fields.named_numbers()
    """Parameters of the environment to draw anew for each episode, each with its (low, high)."""
    actor_hidden: tuple[int, ...] | None = fields.widths(None)
    """The actor's widths. None: those in hidden."""
    actor_observation: tuple[str, ...] | None = fields.key_names()
    """Keys of a dict observation that the actor sees, or "*". None: all but privileged_state."""
    critic_observation: tuple[str, ...] | None = fields.key_names()
    """Keys of a dict observation that the critics see. None: all."""
    frame_stack: int = fields.count(1, most=64)
    """How many of the environment's latest observations the agent sees, on a new first axis."""
    action_repeat: int = fields.count(1, most=1000)
    """How many of the environment's steps each action is held for. They count as one step."""
    image_features: int | None = fields.count(50, most=2**16, optional=True)
    """The numbers that each network makes of the encoded images. None: no encoder, so that an image
    is a vector like any other."""
    image_channels: int = fields.count(32, most=4096)
    """The channels of each of the encoder's four convolutions."""
    random_shift: int = fields.count(4, least=0, most=1024)
    """The most pixels by which each sampled image is shifted, as in DrQ. 0: no augmentation."""
    hindsight: float | None = fields.number(None, most=1)
    """The fraction of samples whose goal is replaced by one that was reached later. None: off."""
    mean_episode_length: int | None = fields.count(None)
    """Replay has room for the final observations of episodes that are this long on average.
    None: 16, or less where that is known to be needed."""
    critics: int = fields.count(1, most=64)
    """How many critics learn side by side."""
    target_reduction: Reduction = fields.choice("min", get_args(Reduction))
    """How the critics' values are combined in the TD target."""
    actor_reduction: Reduction = fields.choice("first", get_args(Reduction))
    """How the critics' values are combined in the actor's loss."""
    policy_delay: int = fields.count(1, most=100)
    """Critic updates for each update of the actor and the target networks, as in TD3."""
    target_noise: float | None = fields.number(None)
    """Standard deviation of TD3's target smoothing, on actions scaled to [-1, 1]. None: off."""
    target_noise_clip: float = fields.number(0.5)
    """The bound to which the target noise is clipped."""
    update_noise_clip: float | None = fields.number(None)
    """As in DrQ-v2, both losses add exploration noise, clipped to this bound, to the online actor's
    actions, and there is no target actor. None: off."""

    atoms: int | None = fields.count(None, least=2, most=4096)
    """Atoms of a categorical critic. None: a scalar critic."""
    value_min: float | None = fields.number(None, least=-math.inf)
    """The lowest atom, in reward units. None: follow the returns seen so far."""
    value_max: float | None = fields.number(None, least=-math.inf)
    """The highest atom, in reward units. None: follow the returns seen so far."""

    temperature: float | None = fields.number(None)
    """The initial entropy weight (alpha) of a stochastic actor. None: a deterministic actor."""
    temperature_lr: LearningRate = fields.learning_rate(3e-4)
    """The temperature's learning rate."""
    target_entropy: float = fields.number(-1.0, least=-math.inf, most=math.log(2))
    """The temperature's target entropy, for each action dimension on [-1, 1]."""

    priority_exponent: float | None = fields.number(None, most=1)
    """Prioritised replay samples in proportion to the TD error to this power. None: uniformly."""
    importance_exponent: float = fields.number(0.4, most=1)
    """The initial exponent (beta) of the importance weights in prioritised replay."""
    importance_steps: float = fields.number(100_000)
    """Environment steps over which importance_exponent rises to 1."""

    noise: Noise | NoiseProcess = fields.choice("gaussian", get_args(Noise), part=parts.NOISE)
    """The exploration noise. Only Gaussian noise has a noise_correlation."""
    noise_scale_min: float | None = fields.number(None)
    """Spread the environments' noise scales evenly from this to noise_scale. None: all alike."""
    noise_decay_steps: float | None = fields.number(None)
    """Environment steps over which the noise decays. None: it does not."""
    noise_decay_to: float = fields.number(0.1)
    """The fraction of the noise that is left after its decay."""
    parameter_noise: float | None = fields.number(None)
    """Explore by perturbing the actor's weights, so far that its actions on [-1, 1] move by this
    much. It replaces the noise on the actions. None: off."""

    data_share: float | None = fields.number(None, most=1)
    """The fraction of each batch that comes from logged data. None: none, or all if offline."""

    lr_decay_steps: float | None = fields.number(None)
    """Environment steps over which actor_lr and critic_lr decay. None: they do not."""
    lr_decay_to: float = fields.number(0.1)
    """The fraction of the learning rates that is left after their decay."""
    decay: Decay = fields.choice("linear", get_args(Decay))
    """The shape of the decay of the noise and of the learning rates."""
    gradient_clip: float | None = fields.number(None)
    """The largest norm of the actor's gradient, and of the critics'. None: no limit."""
    adam_beta1: float | None = fields.number(None, most=0.9999)
    """The decay of Adam's first moment, for the actor and the critics. None: 0.9."""
    weight_decay: float | None = fields.number(None)
    """Decay of every weight per unit of learning rate, as in AdamW. None: no decay."""
    precision: Precision = fields.choice("default", get_args(Precision))
    """The precision of an update's matmuls. By default the device's: float32, TF32 or bfloat16."""
    kernels: Kernels = fields.choice("auto", get_args(Kernels))
    """Run the networks on fused GPU kernels or on XLA's. auto: those that the GPU runs faster."""
    workers: int | None = fields.count(None, least=0, most=4096)
    """Worker processes for a host environment's simulators. 0: none. None: as many as pay."""

    # Custom parts, which replace or extend the built-in ones. docs/own-parts.md describes each.
    actor: Part | None = fields.part(parts.MODULE)
    critic: Part | None = fields.part(parts.MODULE)
    optimizer: Part | None = fields.part(parts.OPTIMIZER)
    actor_loss: Part | None = fields.part(parts.FUNCTION)
    critic_loss: Part | None = fields.part(parts.FUNCTION)
    metrics: Part | None = fields.part(parts.FUNCTION)
    init_state: Part | None = fields.part(parts.FUNCTION)
    after_update: Part | None = fields.part(parts.FUNCTION)
    update: Part | None = fields.part(parts.FUNCTION)
    goal_reward: Part | None = fields.part(parts.FUNCTION)

    def __new__(cls, *_: object, **settings: object) -> Self:
        # An unknown name gets a suggestion here, before `__init__` would raise a TypeError.
        for name in settings.keys() - cls.__dataclass_fields__.keys():
            checked(name, settings[name])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in self.settings().items():
            object.__setattr__(self, name, checked(name, value))
        for conflict in self._conflicts():
            raise InputError(conflict)

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Returns the configuration of a named algorithm, such as "td3", with `changes` applied."""
        return cls(**preset_settings(name) | changes)

    def settings(self) -> dict[str, Any]:
        """Returns every field's value, by name."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def own_parts(self) -> dict[str, Any]:
        """Returns the fields that hold custom code, by name."""
        return {name: x for name in _PARTS if parts.is_part(x := getattr(self, name))}

    @property
    def static_extras(self) -> frozenset[str]:
        """The names of the entries of `extra` that are not traced."""
        return cast(Extra, self.extra).static

    @property
    def framing(self) -> Framing:
        """How the agent's steps are made from the environment's."""
        return Framing(self.frame_stack, self.action_repeat)

    @property
    def is_offline(self) -> bool:
        """Whether it learns from logged data alone."""
        return self.num_envs == 0

    @property
    def vector_size(self) -> int:
        """The steps that one vector step counts for: `num_envs`, or 1 if it is offline."""
        return max(self.num_envs, 1)

    @property
    def uses_data(self) -> bool:
        """Whether its batches hold logged transitions."""
        return self.is_offline or self.data_share is not None

    def encodes(self, observations: Packing) -> bool:
        """Whether its networks have an image encoder for these observations."""
        return self.image_features is not None and bool(observations.images)

    def ignored(self) -> dict[str, str]:
        """Maps each field that no built-in part reads here to what it needs to have an effect."""
        builtin_actor, builtin_critic = self.actor is None, self.critic is None
        reads_hidden = builtin_critic or (builtin_actor and not self.actor_hidden)
        shapes_actor = self.architecture in ("residual", "batch_norm")
        reads_architecture = builtin_critic or (builtin_actor and shapes_actor)
        in_update = self.update_noise_clip is not None
        # For each requirement: whether it is met, and the fields that have it. The last one wins.
        needs = {
            "critics above 1": (self.critics > 1, ["target_reduction", "actor_reduction"]),
            "Gaussian noise": (self.noise == "gaussian", ["noise_correlation"]),
            "a decay": ((self.lr_decay_steps, self.noise_decay_steps) != (None, None), ["decay"]),
            **{name: (getattr(self, name) is not None, names) for name, names in _SWITCHES.items()},
            "parameter_noise=None": (
                self.parameter_noise is None,
                [] if in_update else _ACTION_NOISE,
            ),
            "num_envs above 0": (not self.is_offline, _ONLINE),
            "a custom part that reads it": (False, ["extra", *(f"extra.{x}" for x in self.extra)]),
            "a built-in network": (reads_hidden, ["hidden"]),
            "the built-in actor": (builtin_actor, ["actor_hidden"]),
            "the built-in critic": (reads_architecture, ["architecture"]),
        }
        for part, names in _REPLACED.items():
            is_builtin = getattr(self, part) is None
            needs[f"the built-in {part}, or a custom one that reads it"] = is_builtin, names
        return {name: need for need, (met, names) in needs.items() if not met for name in names}

    def at(self, steps: Scalar) -> Self:
        """Returns the configuration with its schedules applied after `steps` environment steps.

        The schedules decay the learning rates and the noise, and raise `importance_exponent` to 1.
        """

        def progress(horizon: float) -> jax.Array:
            return jnp.minimum(jnp.float32(steps) / jnp.maximum(horizon, 1), 1)

        def decayed(names: list[str], horizon: float, final: float) -> dict[str, jax.Array]:
            done, drop = progress(horizon), final - 1
            if self.decay == "cosine":
                done = jnp.sin(done * math.pi / 2) ** 2
            factor = 1 + drop * done
            return {name: x * factor for name in names if (x := getattr(self, name)) is not None}

        changes: dict[str, Any] = {}
        if self.lr_decay_steps is not None:
            changes |= decayed(["actor_lr", "critic_lr"], self.lr_decay_steps, self.lr_decay_to)
        if self.noise_decay_steps is not None:
            scales = ["noise_scale", "noise_scale_min", "parameter_noise"]
            changes |= decayed(scales, self.noise_decay_steps, self.noise_decay_to)
        if self.priority_exponent is not None:
            left = (1 - self.importance_exponent) * (1 - progress(self.importance_steps))
            changes["importance_exponent"] = 1 - left
        return self.replace(**changes) if changes else self

    def as_arrays(self) -> Self:
        """Checks that this can be trained, and returns it with float32 arrays for numbers.

        `1`, `1.0` and `np.float64(1)` then share a compiled program.
        """
        for name, part in self.own_parts().items():
            if isinstance(part, parts.Missing):
                raise part.error(name)
        changes: dict[str, Any] = {"extra": Extra(self.extra, self.static_extras).as_arrays()}
        for name, value in self._numbers().items():
            if not fields.is_numeric(value) or np.ndim(value):
                raise InputError(
                    f"{name} must be one number, got {value!r}. For several, use `sweep` or `vmap`."
                )
            array = value if isinstance(value, jax.Array) else np.asarray(value)
            changes[name] = array.astype(np.float32)
        config = self.replace(**changes)
        # Not refused on construction, because `jax.tree.map` is often used to make zeros.
        for message, holds in config._strict_limits().items():
            if not isinstance(holds, jax.core.Tracer) and not holds:
                raise InputError(message)
        return config

    def in_range(self) -> jax.Array:
        """Whether every number is in its range. It checks the traced values, which cannot raise."""
        checks = [*self._strict_limits().values()]
        checks += [fields.within(x, _NUMBERS[name]) for name, x in self._numbers().items()]
        checks += [~jnp.isnan(x).any() for x in jax.tree.leaves((self.env_params, self.extra))]
        checks += [jnp.all(low <= high) for low, high in self.env_ranges.values()]
        return jnp.stack(checks).all()

    def _numbers(self) -> dict[str, Any]:
        """Returns the traced numbers by name, but for those that are off or are schedules."""
        numbers = {name: x for name in _NUMBERS if not parts.is_part(x := getattr(self, name))}
        return {k: x for k, x in numbers.items() if x is not None or not _NUMBERS[k]["optional"]}

    def _strict_limits(self) -> dict[str, Predicate]:
        """Maps an error message to whether the limit that it states holds."""
        limits = {
            f"{name} must be above 0, or None to switch it off; got 0.": getattr(self, name) > 0
            for name in ("reward_scale", "gradient_clip", "temperature", "parameter_noise")
            if getattr(self, name) is not None
        }
        if self.value_min is not None and self.value_max is not None:
            limits["value_min must be below value_max."] = self.value_min < self.value_max
        if self.is_offline and self.data_share is not None:
            limits["With num_envs=0, data_share must be 1: there is no other data."] = (
                self.data_share == 1
            )
        return limits

    def _conflicts(self) -> Iterator[str]:
        """Yields a message for each combination of fields that makes no sense."""
        if self.warmup_steps is not None and self.warmup_steps >= self.steps:
            yield (
                f"warmup_steps must be in [0, steps), or nothing is learned; "
                f"got warmup_steps={self.warmup_steps} and steps={self.steps}."
            )
        if self.architecture == "paper" and len(self.hidden) != 2 and self.critic is None:
            yield f"architecture 'paper' needs two hidden widths, got {self.hidden}."
        for name in ("hidden", "actor_hidden"):
            if self.architecture == "residual" and len(set(getattr(self, name) or ())) > 1:
                yield f"architecture 'residual' needs equal widths in {name}, one for each block."
        if self.temperature is not None and self.target_noise is not None:
            yield "target_noise needs a deterministic actor; with a temperature, targets are noisy."
        has_other_noise = self.temperature is not None or self.target_noise is not None
        if self.update_noise_clip is not None and has_other_noise:
            yield "update_noise_clip needs temperature=None and target_noise=None."
        if self.hindsight is not None and self.action_repeat > 1:
            yield (
                "hindsight needs action_repeat=1, as the goals between two stored observations are "
                "not known. Repeat the action inside the environment."
            )
        if (self.value_min is None) != (self.value_max is None):
            yield "value_min and value_max go together: give both or neither."
        if self.value_min is not None and self.atoms is None:
            yield "value_min and value_max need atoms: a scalar critic has no range."
        if self.atoms and self.temperature is not None and self.value_min is None:
            yield (
                "atoms with a temperature needs value_min and value_max, since values then "
                "include entropy, which the returns seen do not bound."
            )
        if self.noise_scale_min is not None and self.num_envs == 1:
            yield "noise_scale_min spreads scales over environments, so it needs num_envs above 1."
        if self.is_offline and self.priority_exponent is not None:
            yield "Logged data is sampled uniformly, so num_envs=0 needs priority_exponent=None."
        for name in ("actor_lr", "critic_lr"):
            if parts.is_part(getattr(self, name)) and self.lr_decay_steps is not None:
                yield f"{name} is a schedule, and lr_decay_steps is another. Keep one of them."


def _having(key: str) -> dict[str, Any]:
    """Returns the metadata of the fields of one kind, by name."""
    return {f.name: f.metadata for f in dataclasses.fields(Config) if f.metadata.get(key)}


# Each key switches a feature on, unless it is None. Its fields have no effect without that.
_SWITCHES = {
    "target_noise": ["target_noise_clip"],
    "temperature": ["temperature_lr", "target_entropy"],
    "priority_exponent": ["importance_exponent", "importance_steps"],
    "noise_decay_steps": ["noise_decay_to"],
    "lr_decay_steps": ["lr_decay_to"],
    "image_features": ["image_channels", "random_shift"],
    "hindsight": ["goal_reward"],
}
# The fields that are read by the built-in part that each custom part replaces.
_REPLACED = {
    "actor_loss": ["saturation_penalty", "actor_reduction"],
    "critic_loss": ["target_noise", "target_noise_clip", "target_reduction"],
    "optimizer": ["actor_lr", "critic_lr", "adam_beta1"],
}
_REPLACED["update"] = [
    *("tau", "policy_delay", "temperature_lr", "target_entropy", "gradient_clip", "weight_decay"),
    *itertools.chain(*_REPLACED.values()),
]
# The fields that only matter to exploration by noise on the actions, and to collecting at all.
_ACTION_NOISE = ["noise_scale", "noise_scale_min"]
_ONLINE = [
    *_ACTION_NOISE,
    *("noise", "noise_correlation", "noise_decay_steps", "noise_decay_to", "parameter_noise"),
    *("warmup_steps", "buffer_size"),
]
_NUMBERS, _PARTS = _having("number"), _having("part")
# These say how a machine runs the agent, so a sweep may be resumed with others.
MACHINE_FIELDS = ("kernels", "workers")
TRACED_FIELDS = [*_NUMBERS, *_having("named")]


def checked(name: str, value: object) -> Any:
    """Returns a field's value in its canonical type, or raises `InputError`."""
    if name not in Config.__dataclass_fields__:
        raise unknown_name("configuration field", name, Config.__dataclass_fields__)
    return fields.checked(name, value, Config.__dataclass_fields__[name].metadata)


def or_default(config: object) -> Config:
    """Checks the `config` argument of `train` or `sweep`, and returns `Config()` for None."""
    if config is not None and not isinstance(config, Config):
        raise InputError(f"config must be a `ddpg_jax.Config`, got {config!r}.")
    return Config() if config is None else config
