"""The limits that a container or a batch job sets on this process, in Linux's cgroup v1 or v2."""

import math
from collections.abc import Iterator
from pathlib import Path


def memory_headroom(root: Path = Path("/")) -> Iterator[int]:
    """Yields the bytes that are left under each memory limit. `root` is the file system's."""
    for folder in _folders("memory", root):
        for limit_file, usage in [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")]:
            limit, stat = _words(folder / limit_file), _words(folder / "memory.stat")
            if limit and limit != ["max"]:
                # Without the page cache, which the kernel gives back.
                used = int(stat[stat.index(usage) + 1]) if usage in stat else 0
                yield int(limit[0]) - used


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yields the number of cores that each CPU quota can keep busy, rounded up."""
    for folder in _folders("cpu", root):
        in_v1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or in_v1:
            case [quota, period] if quota not in ("max", "-1"):
                yield math.ceil(int(quota) / int(period))


def _folders(controller: str, root: Path) -> Iterator[Path]:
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
