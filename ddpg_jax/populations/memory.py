"""How much memory is free for members."""

import ctypes
import math
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

# What the process has yet to take for compiling, saving and the report.
_RESERVE = 2**29


def free_bytes(devices: Sequence[Any]) -> float:
    """On the fullest of `devices`. CPU devices share the host's."""
    if devices[0].platform == "cpu":
        return free_host_bytes()
    reports = [device.memory_stats() or {} for device in devices]
    # Not every back end or allocator reports a limit.
    free = [m["bytes_limit"] - m["bytes_in_use"] for m in reports if m.get("bytes_limit")]
    return min(free, default=math.inf)


def free_host_bytes() -> float:
    free = min([psutil.virtual_memory().available, *cgroup_headroom(), *_ulimit_headroom()])
    return max(free - _RESERVE, free / 2, 0)


def release() -> None:
    """glibc would keep the hundreds of megabytes that compiling has freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """Under each limit that a container or batch job sets on this process or its ancestors."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, limit_name, used_name = "", "memory.max", "anon"
        elif "memory" in controllers.split(","):
            mount, limit_name, used_name = "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        # A container sees its own group at the top of the mount, whatever `path` says.
        for level in (own := Path(path.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            if (folder / limit_name).exists():
                limit = (folder / limit_name).read_text().strip()
                if limit != "max":
                    yield int(limit) - _used(folder, used_name)


def _ulimit_headroom() -> Iterator[int]:
    """Under `ulimit -v` and `ulimit -d`, which some batch systems set in place of a cgroup."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]:
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _used(folder: Path, name: str) -> int:
    """Without the page cache, which the kernel gives back."""
    stat = folder / "memory.stat"
    words = stat.read_text().split() if stat.exists() else []
    return int(words[words.index(name) + 1]) if name in words else 0
