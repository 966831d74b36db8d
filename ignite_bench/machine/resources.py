"""The cores and the memory that this process may use, within its affinity and its cgroup's limits."""

import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ignite_bench.handlers.ranks import from_all_ranks

OWN_GROUPS, HIERARCHIES = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


NOTABLE_CORES = 0.2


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


class RankShare(NamedTuple):
    device: torch.device
    cores: int  # logical ones
    ranks: int = 1
    ranks_on_this_host: int = 1


def usable_cores() -> int:
    """Threads beyond a quota would use it up early in each period, and then all stand still."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, int(cpu_quota() or cores)))


def share_of_this_rank(device: torch.device) -> RankShare:
    """Cores are divided among the ranks that may run on the same ones. Every rank must call it."""
    host = socket.gethostname()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    everyone = from_all_ranks((host, cores))
    here = [theirs for other_host, theirs in everyone if other_host == host]
    sharers = sum(bool(cores & theirs) for theirs in here)
    return RankShare(device, max(1, usable_cores() // sharers), len(everyone), len(here))


def physical(cores: int) -> int:
    """Hyperthreads help a loader, but not matrix products."""
    threads_per_core = max(1, (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1))
    return max(1, cores // threads_per_core)


class OtherWork:
    """The load that other processes put on the cores that this one may use. Children count once they have ended."""

    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self._began, self._before = time.monotonic(), self._seconds()

    def mean_cores(self) -> float:
        return max(0.0, self._seconds() - self._before) / (time.monotonic() - self._began)

    def competes_with(self, threads: int) -> bool:
        return self.mean_cores() > max(0, len(self._cores) - threads) + NOTABLE_CORES

    def _seconds(self) -> float:
        times = [each for number, each in enumerate(psutil.cpu_times(percpu=True)) if number in self._cores]
        busy = sum(each.user + each.system + getattr(each, "steal", 0) for each in times)  # niced work gives way
        return float(busy - sum(os.times()[:4]))
