"""The hardware that a sweep plans for: the least that any of its processes has."""

import collections
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

from ddpg_jax.backends import memory
from ddpg_jax.backends.devices import available_devices
from ddpg_jax.errors import InputError


class Resources(NamedTuple):
    """One process's devices, and the bytes that are free on each."""

    host: str
    kind: str
    devices: int
    free: float

    @classmethod
    def now(cls) -> "Resources":
        own = available_devices()
        return cls(platform.node(), own[0].device_kind, len(own), float(memory.free_bytes(own)))


class Machines(NamedTuple):
    """`devices` are this process's, and each of the others has as many."""

    devices: Sequence[Any]
    free: float
    processes: int = 1

    @classmethod
    def of(cls, offers: Sequence[Resources], most_bytes: float) -> "Machines":
        for rank, offer in enumerate(offers):
            if offer.kind != offers[0].kind:
                raise InputError(
                    f"Every process needs the same kind of device, but process 0 has "
                    f"{offers[0].kind} and process {rank} has {offer.kind}."
                )
        devices = available_devices()[: min(offer.devices for offer in offers)]
        on_host = collections.Counter(offer.host for offer in offers)
        shares_memory = devices[0].platform == "cpu"
        free = min(each.free / (on_host[each.host] if shares_memory else 1) for each in offers)
        return cls(devices, min(free, most_bytes), len(offers))

    @property
    def name(self) -> str:
        """As a run folder records it."""
        own = f"{len(self.devices)} x {self.devices[0].device_kind} ({platform.machine()})"
        return own + f" in each of {self.processes} processes" * (self.processes > 1)
