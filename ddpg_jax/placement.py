"""How a population is spread over the cores and devices at hand."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

# The rest is left for activations, and for the allocator's fragments.
_SHARE_OF_MEMORY = 0.6
_AXIS = "members"


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each call trains `tile` members on each of `devices`, and `workers` calls run at once.

    An accelerator wants one large batch. A CPU wants each core to have one member, whose networks
    then stay in that core's cache. Host threads give it that with JAX's one CPU device, so no
    setting has to be made before JAX starts.
    """

    devices: tuple[Any, ...]
    tile: int
    workers: int

    @classmethod
    def choose(cls, members: int, member_bytes: int, devices: Sequence[Any]) -> Self:
        devices = tuple(devices[:members])
        per_device = -(-members // len(devices))
        if devices[0].platform == "cpu":
            return cls(devices, 1, min(-(-cores() // len(devices)), per_device))
        memory = devices[0].memory_stats()
        room = _SHARE_OF_MEMORY * (memory["bytes_limit"] - memory["bytes_in_use"])
        waves = -(-per_device // max(int(room // member_bytes), 1))
        return cls(devices, -(-per_device // waves), 1)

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


def available_devices() -> list[Any]:
    """Every local device, unless the user has chosen one, or a platform, with `default_device`."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
