"""The devices, CPU cores and memory that this process may use.

A container or a batch job limits those through Linux's cgroup v1 or v2.
"""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, get_args

import jax
import psutil

from ddpg_jax.backends.types import JaxDevice
from ddpg_jax.errors import InputError, unknown_name

Device = Literal["cpu", "gpu", "tpu"]

# What the process has yet to take for compiling, saving and the report.
_RESERVE = 2**29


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
    return min([allowed or 1, *cpu_quotas()])


def free_bytes(devices: Sequence[JaxDevice]) -> float:
    """Returns the free memory of the fullest device. CPU devices share the host's memory."""
    if devices[0].platform == "cpu":
        return free_host_bytes()
    reports = [device.memory_stats() or {} for device in devices]
    # Not every back end or allocator reports a limit.
    free = [m["bytes_limit"] - m["bytes_in_use"] for m in reports if m.get("bytes_limit")]
    return min(free, default=math.inf)


def free_host_bytes() -> float:
    """Returns the host memory that is free under every limit, less a reserve."""
    free = min([psutil.virtual_memory().available, *memory_headroom(), *_ulimit_headroom()])
    return max(free - _RESERVE, free / 2, 0)


def release_memory() -> None:
    """Returns freed memory to the system. glibc would keep hundreds of MB after compiling."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _ulimit_headroom() -> Iterator[int]:
    """Yields what is left under `ulimit -v` and `-d`, which some batch systems set."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]:
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def memory_headroom(root: Path = Path("/")) -> Iterator[int]:
    """Yields the bytes that are left under each cgroup's limit. `root` is the file system's."""
    for folder in _cgroup_folders("memory", root):
        for limit_file, usage in [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")]:
            limit, stat = _words(folder / limit_file), _words(folder / "memory.stat")
            if limit and limit != ["max"]:
                # Without the page cache, which the kernel gives back.
                used = int(stat[stat.index(usage) + 1]) if usage in stat else 0
                yield int(limit[0]) - used


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yields the number of cores that each CPU quota can keep busy, rounded up."""
    for folder in _cgroup_folders("cpu", root):
        in_v1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or in_v1:
            case [quota, period] if quota not in ("max", "-1"):
                yield math.ceil(int(quota) / int(period))


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, whose limits apply too."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        # A container sees its own group at the top of the mount, whatever `path` says.
        group = Path(path.lstrip("/"))
        yield from (mount / level for level in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
