"""The devices and CPU cores that this process may use."""

import contextlib
import os
from collections.abc import Iterator
from typing import Literal, get_args

import jax

from ddpg_jax.backends import cgroups
from ddpg_jax.backends.types import JaxDevice
from ddpg_jax.errors import InputError, unknown_name

Device = Literal["cpu", "gpu", "tpu"]


def default_device() -> JaxDevice:
    """Returns the device on which a program runs, unless its arguments are on another."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def available_devices() -> list[JaxDevice]:
    """Returns the local devices, narrowed to the device or platform of `jax.default_device`."""
    chosen = jax.default_device.value
    if chosen is not None and not isinstance(chosen, str):
        return [chosen]
    try:
        return jax.local_devices(backend=chosen)
    except (RuntimeError, AssertionError) as error:  # The second, if JAX_PLATFORMS finds nothing.
        asked = chosen or jax.config.values["jax_platforms"] or "device"
        extra = "tpu" if "tpu" in asked else "cuda"
        raise InputError(
            f"JAX found no {asked}, and nothing was run on the CPU in its place. It needs the "
            f"hardware, its driver and the extra '{extra}'. {error}".strip()
        ) from None


@contextlib.contextmanager
def using_device(device: str | None) -> Iterator[None]:
    """Runs the block on this kind of device, or raises an `InputError` at once if there is none."""
    if device is not None and device not in get_args(Device):
        raise unknown_name("device", device, get_args(Device))
    with jax.default_device(device) if device else contextlib.nullcontext():
        available_devices()
        yield


def cores() -> int:
    """Returns the number of CPU cores that this process may use, by its affinity and quotas."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *cgroups.cpu_quotas()])
