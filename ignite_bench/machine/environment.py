"""The facts about the ranks' machines that can explain a figure."""

import socket

import ignite.distributed as idist
import torch
import torchvision  # noqa: F401 (for its version)

from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.machine.devices import device_name
from ignite_bench.machine.process import describe_process
from ignite_bench.results.builder import host_name
from ignite_bench.results.records import Environment, Rank


def describe_environment(device: torch.device) -> Environment:
    """Call it while the run's settings are in force: they are read back from torch. Every rank must call it."""
    environment = describe_process(device, idist.backend())
    environment["devices"] = from_all_ranks(environment["devices"][0])
    return environment


def describe_rank(rank: int, device: torch.device) -> Rank:
    """Every rank must call it. A host whose name is left out gets a number, so that hosts can still be counted."""
    hosts = list(dict.fromkeys(from_all_ranks(socket.gethostname())))
    host = host_name() or f"node {hosts.index(socket.gethostname())}"
    return {"rank": rank, "host": host, "device": str(device), "name": device_name(device)}
