"""The hardware that a sweep plans for: the least that any of its processes has."""

import collections
import platform
from collections.abc import Sequence
from typing import NamedTuple

from ddpg_jax.backends import memory
from ddpg_jax.backends.devices import available_devices
from ddpg_jax.backends.types import JaxDevice
from ddpg_jax.errors import InputError


class Resources(NamedTuple):
    """One process's host name, kind and number of devices, and free bytes on each device."""

    host: str
    kind: str
    devices: int
    free: float

    @classmethod
    def measure(cls) -> "Resources":
        """Returns this process's resources at this moment."""
        devices = available_devices()
        free = float(memory.free_bytes(devices))
        return cls(platform.node(), devices[0].device_kind, len(devices), free)


class Machines(NamedTuple):
    """The hardware that every process of a sweep can count on.

    Attributes:
        devices: This process's devices. Each of the other processes has as many.
        free: The free bytes of each accelerator, or of each process's share of its host.
        processes: The number of processes.
    """

    devices: Sequence[JaxDevice]
    free: float
    processes: int = 1

    @classmethod
    def of(cls, resources: Sequence[Resources], max_bytes: float) -> "Machines":
        """Takes the minimum over every process's resources, which are listed by rank."""
        for rank, process in enumerate(resources):
            if process.kind != resources[0].kind:
                raise InputError(
                    f"Every process needs the same kind of device, but process 0 has "
                    f"{resources[0].kind} and process {rank} has {process.kind}."
                )
        devices = available_devices()[: min(process.devices for process in resources)]
        on_host = collections.Counter(process.host for process in resources)
        shares_memory = devices[0].platform == "cpu"
        free = min(x.free / (on_host[x.host] if shares_memory else 1) for x in resources)
        return cls(devices, min(free, max_bytes), len(resources))

    @property
    def name(self) -> str:
        """The description that a run folder records."""
        name = f"{len(self.devices)} x {self.devices[0].device_kind} ({platform.machine()})"
        return f"{name} in each of {self.processes} processes" if self.processes > 1 else name
