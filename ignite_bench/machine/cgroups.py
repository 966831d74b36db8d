"""The cores and the memory that this process may use, within its affinity and its cgroup's limits."""

import os
from collections.abc import Iterator
from pathlib import Path

OWN_GROUPS, HIERARCHIES = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Threads beyond a quota would use it up early in each period, and then all stand still."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, int(cpu_quota() or cores)))


def cpu_quota() -> float | None:
    """In cores, as `docker --cpus` takes it. None if there is none."""
    quotas = []
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # else "max" or -1
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def available_memory() -> int:
    """The bytes that can still be taken without swapping or being killed."""
    import psutil  # late, as a watched script's environment may lack it

    amounts = [psutil.virtual_memory().available]
    for folder in _folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        usage = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if usage and limit and limit[0].isdecimal():
            words = _words(folder / "memory.stat")
            counts = dict(zip(words[::2], words[1::2], strict=False))
            cached = int(counts.get("total_inactive_file") or counts.get("inactive_file") or 0)
            amounts.append(int(limit[0]) - int(usage[0]) + cached)
    return min(amounts)


def _folders(controller: str) -> Iterator[Path]:
    """This process's group and those above it, in either version of cgroups. A container sees only the last."""
    for line in _words(OWN_GROUPS):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (HIERARCHIES / controllers / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
