"""`Config.kernels`: whether a run takes the fused kernels, and with which tiles."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import platformdirs

from ddpg_jax.backends import digests, kernels
from ddpg_jax.backends.devices import cores
from ddpg_jax.backends.kernels import availability, shapes
from ddpg_jax.backends.kernels.shapes import TileSize, Tiling
from ddpg_jax.backends.types import JaxDevice, Json
from ddpg_jax.config.config import Config
from ddpg_jax.config.settings import shown
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.task import Task
from ddpg_jax.population.kernel_trial import DisagreementError, Trial

# A lead that the noise in a timing could not give.
_LEAD = 1.03
# Populations are timed at the largest of these sizes that they reach.
_TIMED_SIZES = (1, 8, 64, 512)
_LIBRARIES = ("jax", "jaxlib", "triton")
_UNCOVERED = (
    f"they take the built-in ReLU networks with two hidden layers, at most {shapes.WIDEST} wide, "
    f"and this run has none"
)


class KernelChoice(NamedTuple):
    """The fused kernels' tiles, or None for XLA's kernels, and why."""

    tiling: Tiling | None
    reason: str = ""

    def __str__(self) -> str:
        return f"Using {'fused' if self.tiling else 'XLA'} kernels, as {self.reason}."

    @classmethod
    def from_json(cls, content: Json) -> Self:
        tiling, reason = content
        return cls(tiling and Tiling(*tiling), reason)


def without_trial(env: StaticEnv, config: Config, device: JaxDevice) -> KernelChoice | None:
    """The choice, if no card has to make it. Refuses "fused" where that cannot be had.

    Its reason is empty where nobody would ask for one.
    """
    if config.kernels == "xla" or (config.kernels == "auto" and not _could_pay(device)):
        return KernelChoice(None)
    obstacle = availability.obstacle(device)
    task = Task.of(env, config)
    if not obstacle and config.encodes(task.observations):
        obstacle = "they do not cover networks with an image encoder"
    if (
        not obstacle
        and task.observations.for_critic(config.critic_observation) != task.observations
    ):
        obstacle = "they do not cover critics that see only part of an observation"
    if not obstacle and not _is_covered(Trial.of(task, config, 1, device)):
        obstacle = _UNCOVERED
    if obstacle:
        return _or_refusal(config, KernelChoice(None, obstacle))
    if availability.is_interpreted():
        return KernelChoice(
            Tiling(), "TRITON_INTERPRET is set; they are interpreted, which is slow"
        )
    return None


def choose(
    env: StaticEnv,
    config: Config,
    members: int,
    device: JaxDevice,
    say: Callable[[str], None] = lambda _: None,
) -> KernelChoice:
    """For so many members on each device. A shape that is new to this kind of card is tried."""
    if choice := without_trial(env, config, device):
        return choice
    size = max(size for size in _TIMED_SIZES if size <= max(members, 1))
    trial, insists = Trial.of(Task.of(env, config), config, size, device), config.kernels == "fused"
    path = _cache_path(trial, insists)
    if path not in _chosen:
        _chosen[path] = _read(path) or _tried_and_kept(trial, insists, path, say)
    return _or_refusal(config, _chosen[path])


# So that a process keeps to one choice, even where it cannot write to the cache.
_chosen: dict[Path, KernelChoice] = {}
_is_covered = functools.lru_cache(Trial.is_covered)


def _could_pay(device: JaxDevice) -> bool:
    return device.platform == "gpu" and not availability.is_interpreted()


def _or_refusal(config: Config, choice: KernelChoice) -> KernelChoice:
    if config.kernels == "fused" and choice.tiling is None:
        raise availability.refusal(choice.reason)
    return choice


def _tried_and_kept(
    trial: Trial, insists: bool, path: Path, say: Callable[[str], None]
) -> KernelChoice:
    card = trial.device.device_kind
    say(f"Checking and timing fused kernels on the {card}, once for these shapes.")
    try:
        choice = fastest(trial, insists)
    except DisagreementError as error:
        choice = KernelChoice(None, f"fused ones failed their check on the {card}: {error}")
    except Exception as error:  # Not kept: the cause may pass, as another job's memory does.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return KernelChoice(None, f"fused ones could not be tried on the {card} ({cause})")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(choice))
    return choice


def fastest(trial: Trial, insists: bool) -> KernelChoice:
    """Varies one kernel's tiles at a time, and joins the gains. Only checked programs can win."""
    default = Tiling()
    variants = [
        default._replace(**{kernel: size})
        for kernel in Tiling._fields
        for size in _other_sizes(trial.device)
    ]
    pool = ThreadPoolExecutor(cores())
    try:
        compiling = {each: trial.compiling(pool, each) for each in (None, default)}
        programs = {each: future.result() for each, future in compiling.items()}
        # Only now, so that each finds the kernels that it shares with the default compiled.
        compiling = {each: trial.compiling(pool, each) for each in variants}
        trial.check(programs[default], programs[None])

        def admit(tiling: Tiling) -> None:
            with contextlib.suppress(Exception):  # Such a tile may not fit this card.
                program = (compiling.get(tiling) or trial.compiling(pool, tiling)).result()
                trial.check(program, programs[None])
                programs[tiling] = program

        def timed() -> dict[Tiling | None, float]:
            return dict(zip(programs, trial.seconds([*programs.values()]), strict=True))

        for variant in variants:
            admit(variant)
        if (joined := _joined(seconds := timed())) not in programs:
            admit(joined)
            seconds = timed()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    best = min(filter(None, seconds), key=seconds.__getitem__)
    speed = seconds[None] / seconds[best]
    reason = f"fused ones ran at {speed:.2f} times XLA's speed on the {trial.device.device_kind}"
    return KernelChoice(best if insists or speed >= _LEAD else None, reason)


def _other_sizes(device: JaxDevice) -> tuple[TileSize, ...]:
    return ("small", "large") if availability.has_large_shared_memory(device) else ("small",)


def _joined(seconds: dict[Tiling | None, float]) -> Tiling:
    """Each kernel's size from the fastest of the tilings that changed it, if that gained."""
    default, joined = Tiling(), Tiling()
    for tiling in sorted(filter(None, seconds), key=seconds.__getitem__, reverse=True):
        if seconds[tiling] < seconds[default]:
            changes = {k: x for k, x in tiling._asdict().items() if x != getattr(default, k)}
            joined = joined._replace(**changes)
    return joined


def _cache_path(trial: Trial, insists: bool) -> Path:
    """Named for all that the choice rests on, the kernels' source and this format among it."""
    key = [
        [(name, shown(value)) for name, value in trial.settings],
        (
            trial.observations,
            trial.actor_inputs,
            str(trial.action_spec),
            trial.matmul_precision,
            trial.members,
            insists,
        ),
        (trial.device.device_kind, _versions()),
    ]
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    return platformdirs.user_cache_path("ddpg-jax") / "kernels" / f"{name}.v1.json"


@functools.cache
def _versions() -> list[str]:
    source = digests.of_source(Path(kernels.__file__).parent)
    return [source, *map(importlib.metadata.version, _LIBRARIES)]


def _read(path: Path) -> KernelChoice | None:
    """A file that is absent or cut short only means another trial."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return KernelChoice.from_json(json.loads(path.read_text()))
    return None
