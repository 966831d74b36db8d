"""The nodes that torchrun or srun has given a command, for one that starts many runs on some of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ignite_bench.common.errors import ConfigError
from ignite_bench.launch.placement import Placement, from_torchrun, slurm_master
from ignite_bench.launch.slurm import current_step, launcher_number
from ignite_bench.options.config import RunConfig

TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


@dataclass(frozen=True)
class Allocation:
    nodes: Placement  # in which a node counts as one rank
    ranks_per_node: int | None  # None leaves it to the devices
    acts_for_its_node: bool = True


def current_allocation(config: RunConfig) -> Allocation | None:
    if launched := from_torchrun(config):
        per_node = launcher_number("LOCAL_WORLD_SIZE", 1)
        node, local_rank = divmod(launched.ranks[0], per_node)
        nodes = replace(launched, world_size=launched.world_size // per_node, ranks=range(node, node + 1))
        return Allocation(nodes, per_node if per_node > 1 else None, acts_for_its_node=local_rank == 0)
    if not ((step := current_step()) and step.tasks > 1 and (config.backend or config.nnodes)):
        return None  # without either, each task makes a sweep of its own
    if step.tasks != step.nodes:
        raise ConfigError("A sweep starts each node's ranks itself, and needs all its cores. Use --ntasks-per-node 1.")
    address, port = slurm_master(config, step)
    ranks = range(step.task, step.task + 1)
    return Allocation(Placement(world_size=step.nodes, ranks=ranks, master_addr=address, master_port=port), None)


@contextmanager
def launcher_hidden() -> Iterator[None]:
    """So that a run goes by its options. Slurm's variables already yield to --node_rank."""
    hidden = {name: os.environ.pop(name) for name in TORCHRUN_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
