"""Everything that defines a run, apart from its environment and seed."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Iterator
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ddpg_jax.config import fields, parts
from ddpg_jax.config.fields import (
    choice,
    count,
    key_names,
    named_numbers,
    number,
    part,
    ratio,
    widths,
)
from ddpg_jax.config.parts import NoiseProcess, Part
from ddpg_jax.config.presets import preset_settings
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.spaces.specs import as_array

Architecture = Literal["layer_norm", "plain", "paper", "residual"]
Reduction = Literal["min", "mean", "first"]
Noise = Literal["gaussian", "pink"]
Precision = Literal["default", "float32", "bfloat16"]
Kernels = Literal["auto", "fused", "xla"]
Decay = Literal["linear", "cosine"]


class Config(struct.PyTreeNode):
    """How to train. Counts and choices are static; every other number is a traced leaf."""

    steps: int = count(30_000, most=2**60)
    """Environment steps in all, rounded up to a whole vector step."""
    num_envs: int = count(8)
    """Environments that one agent steps side by side."""
    updates_per_step: float = ratio(1)
    """Updates after each vector step. 0.25 is one after every fourth."""
    warmup_steps: int | None = count(None, least=0, most=2**60)
    """Steps of random actions before the first update. None: 1,000, or half of a shorter run."""
    batch_size: int = count(128)
    """Transitions in each update."""
    buffer_size: int = count(1_000_000)
    """Transitions that replay keeps, rounded up to a whole vector step."""
    n_step: int = count(3, most=1000)
    """Rewards summed before the target bootstraps."""
    hidden: tuple[int, ...] = widths((64, 64))
    """Widths of the hidden layers, or of the residual blocks."""
    architecture: Architecture = choice("layer_norm", get_args(Architecture))
    """ReLU networks with LayerNorm in the critic, without it, the DDPG paper's, or SimBa's."""
    normalize_observations: bool = choice(True, (False, True))
    """Standardise each observed number by its running mean and deviation."""
    evals: int = count(10, most=100_000)
    """Evaluations, evenly spaced, the last at the end."""
    eval_episodes: int = count(16)
    """Fresh episodes, without noise, in each evaluation."""

    actor_lr: float = number(2e-3)
    """The actor's learning rate."""
    critic_lr: float = number(2e-3)
    """The critics' learning rate."""
    tau: float = number(0.05, most=1)
    """Share of the way that the targets move towards the networks in each of the actor's steps."""
    gamma: float = number(0.99, most=1)
    """Discount per step."""
    noise_scale: float = number(0.5)
    """Deviation of the exploration noise, in half-widths of the action range."""
    noise_correlation: float | None = number(0.9, most=1, optional=True)
    """Correlation of successive Gaussian noises (Ornstein-Uhlenbeck). None: white."""
    reward_scale: float | None = number(0.3, optional=True)
    """Root mean square to which the critic's rewards are scaled. None: raw rewards."""
    saturation_penalty: float | None = number(5e-3, optional=True)
    """Weight on the actor's squared output before tanh. None: no penalty."""
    env_params: dict[str, Any] = named_numbers()
    """Overrides of the environment's parameters, by name."""
    extra: dict[str, Any] = named_numbers()
    """Numbers for your own parts to read, by name."""

    # Run folders made before a field existed lack it, so its default must leave the part off.
    env_ranges: dict[str, Any] = named_numbers()
    """Parameters of the environment to draw anew for each episode, each with its (low, high)."""
    actor_hidden: tuple[int, ...] | None = widths(None)
    """The actor's widths. None: those in hidden."""
    actor_observation: tuple[str, ...] | None = key_names()
    """Keys of a dict observation that the actor sees, or "*". None: all but privileged_state."""
    critics: int = count(1, most=64)
    """How many critics learn side by side."""
    target_reduction: Reduction = choice("min", get_args(Reduction))
    """How the critics' values are combined in their target."""
    actor_reduction: Reduction = choice("first", get_args(Reduction))
    """How they are combined for the actor."""
    policy_delay: int = count(1, most=100)
    """Critic steps for each step of the actor and the targets."""
    target_noise: float | None = number(None)
    """Deviation of the noise that smooths the target's action, in half-widths. None: no noise."""
    target_noise_clip: float = number(0.5)
    """The most that this noise can be."""

    atoms: int | None = count(None, least=2, most=4096)
    """Atoms of a categorical critic. None: a scalar critic."""
    value_min: float | None = number(None, least=-math.inf)
    """The lowest atom, in reward units. None: follow the returns seen so far."""
    value_max: float | None = number(None, least=-math.inf)
    """The highest atom, likewise."""

    temperature: float | None = number(None)
    """The first weight on the entropy of a stochastic actor. None: a deterministic actor."""
    temperature_lr: float = number(3e-4)
    """The temperature's learning rate."""
    target_entropy: float = number(-1.0, least=-math.inf, most=math.log(2))
    """The entropy that the temperature steers to, for each action dimension on [-1, 1]."""

    priority_exponent: float | None = number(None, most=1)
    """Replay a transition in proportion to its last error to this power. None: uniformly."""
    importance_exponent: float = number(0.4, most=1)
    """How far the critic's loss corrects for priorities at first."""
    importance_steps: float = number(100_000)
    """Environment steps over which that rises to 1."""

    noise: Noise | NoiseProcess = choice("gaussian", get_args(Noise), part=parts.NOISE)
    """The exploration noise. Only Gaussian noise has a noise_correlation."""
    noise_scale_min: float | None = number(None)
    """Spread the environments' noise scales evenly from this to noise_scale. None: all alike."""
    noise_decay_steps: float | None = number(None)
    """Environment steps over which the noise decays. None: it does not."""
    noise_decay_to: float = number(0.1)
    """The share of the noise that is left after that."""

    lr_decay_steps: float | None = number(None)
    """Environment steps over which actor_lr and critic_lr decay. None: they do not."""
    lr_decay_to: float = number(0.1)
    """The share of the rates that is left after that."""
    decay: Decay = choice("linear", get_args(Decay))
    """The shape of both decays."""
    gradient_clip: float | None = number(None)
    """The largest norm of the actor's gradient, and of the critics'. None: no limit."""
    weight_decay: float | None = number(None)
    """Decay of every weight per unit of learning rate, as in AdamW. None: no decay."""
    precision: Precision = choice("default", get_args(Precision))
    """Of the matmuls in an update. By default the device's: float32, TF32 or bfloat16."""
    kernels: Kernels = choice("auto", get_args(Kernels))
    """Run the networks on fused GPU kernels or on XLA's. auto: those that the card runs faster."""

    actor: Part | None = part(parts.MODULE)
    critic: Part | None = part(parts.MODULE)
    optimizer: Part | None = part(parts.OPTIMIZER)
    actor_loss: Part | None = part(parts.FUNCTION)
    critic_loss: Part | None = part(parts.FUNCTION)
    metrics: Part | None = part(parts.FUNCTION)

    def __new__(cls, *_: Any, **given: Any) -> Self:
        for name in given.keys() - cls.__dataclass_fields__.keys():
            checked(name, given[name])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in self.settings().items():
            object.__setattr__(self, name, checked(name, value))
        for conflict in self._conflicts():
            raise InputError(conflict)

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """A named algorithm, with `changes` applied."""
        return cls(**{**preset_settings(name), **changes})

    def settings(self) -> dict[str, Any]:
        """Every field, by name."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def custom_parts(self) -> dict[str, Any]:
        """The fields that hold the user's code."""
        return {name: x for name in _PARTS if parts.is_part(x := getattr(self, name))}

    def ignored(self) -> dict[str, str]:
        """The settings that no built-in part reads here, and what each needs to have an effect."""
        actor, critic = self.actor is None, self.critic is None
        needs = {
            "critics above 1": (self.critics > 1, ["target_reduction", "actor_reduction"]),
            "Gaussian noise": (self.noise == "gaussian", ["noise_correlation"]),
            "a decay": ((self.lr_decay_steps, self.noise_decay_steps) != (None, None), ["decay"]),
            **{
                switch: (getattr(self, switch) is not None, own)
                for switch, own in _SWITCHES.items()
            },
            "a custom part that reads it": (False, ["extra", *(f"extra.{x}" for x in self.extra)]),
            "a built-in network": (critic or (actor and not self.actor_hidden), ["hidden"]),
            "the built-in actor": (actor, ["actor_hidden"]),
            "the built-in critic": (
                critic or (actor and self.architecture == "residual"),
                ["architecture"],
            ),
            **{
                f"the built-in {part}, or a custom one that reads it": (
                    getattr(self, part) is None,
                    own,
                )
                for part, own in _REPLACED.items()
            },
        }
        return {name: need for need, (met, names) in needs.items() if not met for name in names}

    @contextlib.contextmanager
    def naming_missing_extras(self) -> Iterator[None]:
        """For tracing the user's parts."""
        try:
            yield
        except KeyError as error:
            if "extra" not in (traceback.extract_tb(error.__traceback__)[-1].line or "extra"):
                raise
            raise unknown_name("entry of config.extra", error.args[0], self.extra) from error

    def at(self, steps: Any) -> Self:
        """With the rates, the noise and the importance exponent as they are after `steps`."""

        def progress(horizon: Any) -> jax.Array:
            return jnp.minimum(jnp.float32(steps) / jnp.maximum(horizon, 1), 1)

        def decayed(names: list[str], horizon: Any, final: Any) -> dict[str, Any]:
            done = progress(horizon)
            share = 1 + (final - 1) * (
                done if self.decay == "linear" else jnp.sin(done * math.pi / 2) ** 2
            )
            return {name: x * share for name in names if (x := getattr(self, name)) is not None}

        changes: dict[str, Any] = {}
        if self.lr_decay_steps is not None:
            changes |= decayed(["actor_lr", "critic_lr"], self.lr_decay_steps, self.lr_decay_to)
        if self.noise_decay_steps is not None:
            scales = ["noise_scale", "noise_scale_min"]
            changes |= decayed(scales, self.noise_decay_steps, self.noise_decay_to)
        if self.priority_exponent is not None:
            left = (1 - self.importance_exponent) * (1 - progress(self.importance_steps))
            changes["importance_exponent"] = 1 - left
        return self.replace(**changes) if changes else self

    def as_arrays(self) -> Self:
        """With float32 numbers, so that `1`, `1.0` and `np.float64(1)` share a program."""
        for name, own in self.custom_parts().items():
            if isinstance(own, parts.Missing):
                raise own.error(name)
        changes: dict[str, Any] = {
            "extra": {name: _extra(name, value) for name, value in self.extra.items()}
        }
        for name, limits in _NUMBERS.items():
            value = getattr(self, name)
            if value is None and limits["optional"]:
                continue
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

    def in_range(self) -> Any:
        """Whether every number is in its range: the check for values that were traced."""
        verdicts = [*self._strict_limits().values()]
        for name, limits in _NUMBERS.items():
            if getattr(self, name) is not None:
                verdicts.append(fields.within(getattr(self, name), limits))
        verdicts += [~jnp.isnan(x).any() for x in jax.tree.leaves((self.env_params, self.extra))]
        verdicts += [jnp.all(low <= high) for low, high in self.env_ranges.values()]
        return jnp.stack(verdicts).all()

    def _strict_limits(self) -> dict[str, Any]:
        limits = {
            f"{name} must be above 0, or None to switch it off; got 0.": getattr(self, name) > 0
            for name in ("reward_scale", "gradient_clip", "temperature")
            if getattr(self, name) is not None
        }
        if self.value_min is not None and self.value_max is not None:
            limits["value_min must be below value_max."] = self.value_min < self.value_max
        return limits

    def _conflicts(self) -> Iterator[str]:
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


def _having(key: str) -> dict[str, Any]:
    return {f.name: f.metadata for f in dataclasses.fields(Config) if f.metadata.get(key)}


_SWITCHES = {
    "target_noise": ["target_noise_clip"],
    "temperature": ["temperature_lr", "target_entropy"],
    "priority_exponent": ["importance_exponent", "importance_steps"],
    "noise_decay_steps": ["noise_decay_to"],
    "lr_decay_steps": ["lr_decay_to"],
}
_REPLACED = {
    "actor_loss": ["saturation_penalty", "actor_reduction"],
    "critic_loss": ["target_noise", "target_noise_clip", "target_reduction"],
    "optimizer": ["actor_lr", "critic_lr"],
}
_NUMBERS, _PARTS = _having("number"), _having("part")
TRACED_FIELDS = [*_NUMBERS, *_having("named")]


def checked(name: str, value: Any) -> Any:
    """Returns a field's value in its one canonical type, or raises."""
    if name not in Config.__dataclass_fields__:
        raise unknown_name("configuration field", name, Config.__dataclass_fields__)
    return fields.checked(name, value, Config.__dataclass_fields__[name].metadata)


def or_default(config: Any) -> Config:
    """The `config` argument of `train` or `sweep`."""
    if config is not None and not isinstance(config, Config):
        raise InputError(f"config must be a `ddpg_jax.Config`, got {config!r}.")
    return Config() if config is None else config


def _extra(name: str, value: Any) -> Any:
    array = as_array(value)
    if array.dtype.kind not in "biuf" or (isinstance(array, np.ndarray) and np.isnan(array).any()):
        raise InputError(f"extra.{name} must be a number, got {value!r}.")
    return array.astype(np.float32)
