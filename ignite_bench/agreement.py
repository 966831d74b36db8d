"""What the ranks settle among themselves before they train."""

import os
import socket

import psutil

from ignite_bench.data.dataset import Dataset
from ignite_bench.environment import usable_cores
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.records.config import RunConfig, only_reports
from ignite_bench.records.errors import ConfigError, DataError

MAY_DIFFER = {
    "dataset_path",
    "threads",
    "retain_heap",
    "num_workers",
    "device",
    "node_rank",
    "master_addr",
    "master_port",
    "timeout",
}
DONE_TOGETHER = ("diagnose", "trace", "checkpoint_dir", "resume")


def share_of_cores() -> int:
    """This rank's logical cores, after dividing them with the ranks that may run on the same ones."""
    host = socket.gethostname()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    sharers = sum(other_host == host and bool(cores & theirs) for other_host, theirs in from_all_ranks((host, cores)))
    return max(1, usable_cores() // sharers)


def ranks_on_this_host() -> int:
    return from_all_ranks(socket.gethostname()).count(socket.gethostname())


def physical(cores: int) -> int:
    """Hyperthreads help a loader, but not matrix products."""
    threads_per_core = max(1, (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1))
    return max(1, cores // threads_per_core)


def check_ranks_agree(config: RunConfig, data: Dataset) -> None:
    """Nodes are started one by one, and a difference between them would give a hang or a wrong figure."""
    options = {
        name: value for name, value in config.to_dict().items() if name not in MAY_DIFFER and not only_reports(name)
    }
    options |= {name: bool(getattr(config, name)) for name in DONE_TOGETHER}
    everyone = from_all_ranks((options, data.fingerprint))
    first_options, first_fingerprint = everyone[0]
    for rank, (options, fingerprint) in enumerate(everyone):
        if fingerprint != first_fingerprint:
            raise DataError(f"Ranks 0 and {rank} have different data. Give every node the same copy.")
        for name, value in options.items():
            if value != first_options[name]:
                raise ConfigError(
                    f"--{name} is {first_options[name]} on rank 0 and {value} on rank {rank}. "
                    "Give every node the same value."
                )
