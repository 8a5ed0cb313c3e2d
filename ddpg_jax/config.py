"""Everything that defines a run, apart from its environment and seed."""

import dataclasses
import math
import numbers
from collections.abc import Hashable, Mapping
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ddpg_jax.errors import InputError, unknown_name

Architecture = Literal["layer_norm", "plain", "paper"]


def _static(default: Any, **limits: Any) -> Any:
    return struct.field(pytree_node=False, default=default, metadata=limits)


def _count(default: int | None, least: int = 1, most: int = 2**30, **limits: Any) -> Any:
    return _static(default, count=(least, most), **limits)


def _number(default: float | None, most: float = math.inf, **limits: Any) -> Any:
    return struct.field(default=default, metadata={"number": (0, most), **limits})


class Config(struct.PyTreeNode):
    """How to train. Counts and choices are static; every other number is a traced leaf."""

    steps: int = _count(30_000, most=2**60)
    """Environment steps in all, rounded up to a whole vector step."""
    num_envs: int = _count(8)
    """Environments that one agent steps side by side."""
    updates_per_step: int = _count(1)
    """Updates after each vector step."""
    warmup_steps: int | None = _count(None, least=0, most=2**60, optional=True)
    """Steps of random actions before the first update. None: 1,000, or half of a shorter run."""
    batch_size: int = _count(128)
    """Transitions in each update."""
    buffer_size: int = _count(1_000_000)
    """Transitions that replay keeps, rounded up to a whole vector step."""
    n_step: int = _count(3, most=1000)
    """Rewards summed before the target bootstraps."""
    hidden: tuple[int, ...] = _static((64, 64))
    """Widths of the hidden layers of both networks."""
    architecture: Architecture = _static("layer_norm", choices=get_args(Architecture))
    """ReLU networks with LayerNorm in the critic, without it, or as in the DDPG paper."""
    normalize_observations: bool = _static(True, choices=(False, True))
    """Standardise each observed number by its running mean and deviation."""
    evals: int = _count(10, most=100_000)
    """Evaluations, evenly spaced, the last at the end."""
    eval_episodes: int = _count(16)
    """Fresh episodes, without noise, in each evaluation."""

    actor_lr: float = _number(2e-3)
    """Adam's learning rate for the actor."""
    critic_lr: float = _number(2e-3)
    """Adam's learning rate for the critic."""
    tau: float = _number(0.05, most=1)
    """Share of the way that the targets move towards the networks in each update."""
    gamma: float = _number(0.99, most=1)
    """Discount per step."""
    noise_scale: float = _number(0.5)
    """Standard deviation of the exploration noise, in half-widths of the action range."""
    noise_correlation: float | None = _number(0.9, most=1, optional=True)
    """Correlation of the noise from one step to the next (Ornstein-Uhlenbeck). None: white."""
    reward_scale: float | None = _number(0.3, optional=True)
    """Root mean square to which the critic's rewards are scaled. None: raw rewards."""
    saturation_penalty: float | None = _number(5e-3, optional=True)
    """Weight on the actor's squared output before tanh. None: no penalty."""
    env_params: dict[str, Any] = struct.field(default_factory=dict, hash=False)
    """Overrides of the environment's parameters, by name."""

    def __new__(cls, *_: Any, **fields: Any) -> Self:
        for name in fields.keys() - cls.__dataclass_fields__.keys():
            checked(name, fields[name])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in self.settings().items():
            object.__setattr__(self, name, checked(name, value))
        if self.warmup_steps is not None and self.warmup_steps >= self.steps:
            raise InputError(
                f"warmup_steps must be in [0, steps), or nothing is learned; "
                f"got warmup_steps={self.warmup_steps} and steps={self.steps}."
            )
        if self.architecture == "paper" and len(self.hidden) != 2:
            raise InputError(f"architecture 'paper' needs two hidden widths, got {self.hidden}.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """A named algorithm, with `changes` applied."""
        return cls(**{**preset_settings(name), **changes})

    def settings(self) -> dict[str, Any]:
        """Every field, by name."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def as_arrays(self) -> Self:
        """With float32 numbers, so that `1`, `1.0` and `np.float64(1)` share a program."""
        changes = {}
        for name, limits in _NUMBERS.items():
            value = getattr(self, name)
            if value is None and limits.get("optional"):
                continue
            if not _is_numeric(value) or np.ndim(value):
                raise InputError(
                    f"{name} must be one number, got {value!r}. For several, use `sweep` or `vmap`."
                )
            array = value if isinstance(value, jax.Array) else np.asarray(value)
            changes[name] = array.astype(np.float32)
        # Not refused on construction, because `jax.tree.map` is often used to make zeros.
        if isinstance(changes.get("reward_scale"), np.ndarray) and changes["reward_scale"] == 0:
            raise InputError("reward_scale must be above 0, or None for raw rewards; got 0.")
        return self.replace(**changes)

    def in_range(self) -> Any:
        """Whether every number is in its range: the check for values that were traced."""
        verdict = jnp.asarray(self.reward_scale != 0)
        for name, limits in _NUMBERS.items():
            if getattr(self, name) is not None:
                verdict &= _within(getattr(self, name), limits)
        for value in self.env_params.values():
            verdict &= ~jnp.isnan(value).any()
        return verdict


_NUMBERS = {f.name: f.metadata for f in dataclasses.fields(Config) if "number" in f.metadata}

STATIC_FIELDS = [f.name for f in dataclasses.fields(Config) if not f.metadata["pytree_node"]]

_TEXTBOOK = {
    "num_envs": 1,
    "n_step": 1,
    "normalize_observations": False,
    "reward_scale": None,
    "saturation_penalty": None,
    "gamma": 0.99,
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "plain": _TEXTBOOK
    | {
        "architecture": "plain",
        "actor_lr": 1e-3,
        "critic_lr": 1e-3,
        "tau": 0.005,
        "noise_scale": 0.1,
        "noise_correlation": None,
    },
    # Lillicrap et al. 2016. Its noise, x += -0.15 x + 0.2 N(0, 1), has this stationary deviation.
    "paper": _TEXTBOOK
    | {
        "architecture": "paper",
        "hidden": (400, 300),
        "batch_size": 64,
        "actor_lr": 1e-4,
        "critic_lr": 1e-3,
        "tau": 1e-3,
        "noise_scale": 0.2 / math.sqrt(1 - 0.85**2),
        "noise_correlation": 0.85,
    },
}


def preset_settings(name: Any) -> dict[str, Any]:
    if not isinstance(name, str) or name not in PRESETS:
        raise unknown_name("preset", name, PRESETS)
    return PRESETS[name]


def nearest_preset(config: Config) -> tuple[str, dict[str, Any]]:
    """The preset from which the fewest changes lead to `config`, and those changes."""

    def changes(preset: str) -> dict[str, Any]:
        own, other = config.settings(), Config.preset(preset).settings()
        return {name: own[name] for name in own if identity(own[name]) != identity(other[name])}

    preset = min(PRESETS, key=lambda name: len(changes(name)))
    return preset, changes(preset)


def as_plain(value: Any) -> Any:
    """A setting in Python's own types, fit for JSON. A float32 gets its shortest decimal."""
    if isinstance(value, Mapping):
        return {name: as_plain(item) for name, item in value.items()}
    if isinstance(value, jax.Array | np.ndarray):
        value = np.asarray(value)[()]
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(as_plain, value))
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def identity(value: Any) -> Hashable:
    """Equal for two settings that give the same run."""
    match value := as_plain(value):
        case dict():
            return frozenset((name, identity(item)) for name, item in value.items())
        case tuple():
            return tuple(map(identity, value))
        case float() if not value.is_integer():
            return float(np.float32(value))
    return value if isinstance(value, Hashable) else repr(value)


def or_default(config: Any) -> Config:
    """The `config` argument of `train` or `sweep`."""
    if config is not None and not isinstance(config, Config):
        raise InputError(f"config must be a `ddpg_jax.Config`, got {config!r}.")
    return Config() if config is None else config


def checked(name: str, value: Any) -> Any:
    """Returns a field's value in its one canonical type, or raises."""
    if name not in Config.__dataclass_fields__:
        raise unknown_name("configuration field", name, Config.__dataclass_fields__)
    limits = Config.__dataclass_fields__[name].metadata
    if value is None and limits.get("optional"):
        return None
    if "count" in limits:
        return whole_number(name, value, *limits["count"])
    if "choices" in limits:
        if value not in limits["choices"]:
            raise unknown_name(f"value for {name}", value, map(str, limits["choices"]))
        return limits["choices"][limits["choices"].index(value)]
    if "number" in limits:
        # JAX also rebuilds a Config around tracers and placeholders, which have nothing to check.
        known = _is_numeric(value) and not isinstance(value, jax.core.Tracer)
        if isinstance(value, str) or (known and not _within(np.float64(value), limits).all()):
            least, most = limits["number"]
            closing = "]" if most < math.inf else ")"
            raise InputError(
                f"{name} must be a number in [{least}, {most}{closing}, got {value!r}."
            )
    elif name == "hidden":
        if not isinstance(value, tuple | list | np.ndarray) or len(value) == 0:
            raise InputError(f"hidden must list at least one width, as in [64, 64]; got {value!r}.")
        return tuple(whole_number("A width in hidden", width, 1, 2**20) for width in value)
    elif name == "env_params":
        if not isinstance(value, Mapping):
            raise InputError(f"env_params must be a dict such as {{'g': 9.8}}, got {value!r}.")
        return dict(value)
    return value


def _is_numeric(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.ndarray | jax.Array)


def _within(value: Any, limits: Mapping[str, Any]) -> Any:
    least, most = limits["number"]
    return (value >= least) & (value <= min(most, float(np.finfo(np.float32).max)))


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """`value` as an int. A float that is whole, such as `1e6`, counts."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} fixes the program's shape, so it cannot be traced.")
    number = value.item() if getattr(value, "shape", None) == () else value
    if type(number) not in (int, float) or not least <= number <= most or number % 1:
        raise InputError(f"{name} must be a whole number in [{least}, {most:,}], got {value!r}.")
    return int(number)
