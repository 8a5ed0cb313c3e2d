"""How a population is spread over the cores and devices at hand."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from ddpg_jax import kernels
from ddpg_jax.config import Config

# The rest is left for evaluation, and for the allocator's fragments.
_SHARE_OF_MEMORY = 0.6
# The second-level cache of a recent core.
_CACHE_BYTES = 2**20
# Measured: smaller tiles gain little over single members, and larger ones nothing more.
_CPU_TILES = range(8, 17)
# Multiply-adds in one pass from which a member gains by spreading over idle cores.
_LARGE_PASS = 2**23
_AXIS = "members"


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each call trains `tile` members on each of `devices`, and `workers` calls run at once.

    An accelerator wants one large batch. A CPU wants each core to have only the members whose
    networks fit in its cache. Host threads give it that with JAX's one CPU device, so no setting
    has to be made before JAX starts.
    """

    devices: tuple[Any, ...]
    tile: int
    workers: int = dataclasses.field(compare=False)  # No program depends on it.

    @classmethod
    def choose(
        cls, config: Config, members: int, member_bytes: int, devices: Sequence[Any]
    ) -> Self:
        devices = tuple(devices[:members])
        per_device = _divide_up(members, len(devices))
        # Five copies of two networks' weights, and about eight arrays of a layer's activations.
        working = 4 * (10 * _inner_weights(config) + 8 * config.batch_size * max(config.hidden))
        if devices[0].platform != "cpu":
            memory, waves = devices[0].memory_stats() or {}, 1
            if memory.get("bytes_limit"):  # Not every back end or allocator reports one.
                room = _SHARE_OF_MEMORY * (memory["bytes_limit"] - memory["bytes_in_use"])
                waves = _divide_up(per_device, max(int(room // (member_bytes + working)), 1))
            return cls(devices, _divide_up(per_device, waves), 1)

        lanes = _divide_up(cores(), len(devices))
        # A tile rounds differently from a lone member, so only populations that gain much get one.
        tile = min(_CACHE_BYTES // working, _CPU_TILES[-1])
        tile = tile if tile in _CPU_TILES and per_device >= 2 * lanes * tile else 1
        # A few more workers than cores take turns, where the last waves would leave cores idle.
        waves = _divide_up(per_device, tile)
        counts = range(min(lanes, waves), waves + 1)
        return cls(devices, tile, next(n for n in counts if not 0 < waves % n < lanes))

    @property
    def wave_size(self) -> int:
        return self.tile * len(self.devices)

    @property
    def sharding(self) -> jax.NamedSharding:
        """For arrays whose first axis is a wave's members."""
        return jax.NamedSharding(jax.sharding.Mesh(np.array(self.devices), _AXIS), jax.P(_AXIS))

    def spread(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Maps `function(own, shared)` over the first axis of `own`, with no communication."""

        def alone(own: Any, shared: Any) -> Any:
            # XLA's CPU kernels are faster for a matmul than for a batch of one.
            result = function(jax.tree.map(lambda x: x[0], own), shared)
            return jax.tree.map(lambda x: x[None], result)

        return jax.shard_map(
            alone if self.tile == 1 else jax.vmap(function, (0, None)),
            mesh=self.sharding.mesh,
            in_specs=(jax.P(_AXIS), jax.P()),
            out_specs=jax.P(_AXIS),
            check_vma=False,
        )

    def __str__(self) -> str:
        if self.devices[0].platform == "cpu":
            used = min(self.workers * len(self.devices), cores())
            return f"{used} CPU core{'s' * (used > 1)}"
        return f"{len(self.devices)} x {self.devices[0].device_kind}"


def should_tune(config: Config, members: int, platform: str) -> bool:
    """Tuned programs keep to one core, which suits all but a large member with cores to spare."""
    is_large = config.batch_size * _inner_weights(config) >= _LARGE_PASS
    return kernels.can_tune(platform) and not (is_large and 2 * members <= cores())


def available_devices() -> list[Any]:
    """Every local device, unless the user has chosen one, or a platform, with `default_device`."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _inner_weights(config: Config) -> int:
    return sum(a * b for a, b in itertools.pairwise(config.hidden))


def _divide_up(total: int, part: int) -> int:
    return -(-total // part)
