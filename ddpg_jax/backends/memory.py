"""How much memory is free for training, on the devices and on the host."""

import ctypes
import math
import platform
from collections.abc import Iterator, Sequence

import psutil

from ddpg_jax.backends import cgroups
from ddpg_jax.backends.types import JaxDevice

# What the process has yet to take for compiling, saving and the report.
_RESERVE = 2**29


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
    free = min([psutil.virtual_memory().available, *cgroups.memory_headroom(), *_ulimit_headroom()])
    return max(free - _RESERVE, free / 2, 0)


def release() -> None:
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
