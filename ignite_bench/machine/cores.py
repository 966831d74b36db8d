"""How much of the machine a rank has."""

import os
import socket
from typing import NamedTuple

import psutil
import torch

from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.machine.cgroups import cpu_quota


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
