"""From the options to their workload."""

import torch

from ignite_bench.options.config import RunConfig
from ignite_bench.workloads.importing import imported
from ignite_bench.workloads.own.building import build_workload
from ignite_bench.workloads.own.workload import OwnWorkload
from ignite_bench.workloads.vision.datasets.opening import download_if_missing, open_dataset
from ignite_bench.workloads.vision.factories import find_factory
from ignite_bench.workloads.vision.workload import ImageClassification
from ignite_bench.workloads.workload import OpenWorkload


def check_workload_is_known(config: RunConfig) -> None:
    """Quick, so that a wrong name is refused before any process starts."""
    if isinstance(config.workload, str):
        imported(config.workload, "workload")
    if config.model is not None:
        find_factory(config.model)


def fetch_workload(config: RunConfig) -> None:
    """One process on each node does it, before any opens the workload."""
    if not config.workload:
        download_if_missing(config)


def open_workload(config: RunConfig, device: torch.device, only_to_check: bool = False) -> OpenWorkload:
    if config.workload:
        return OwnWorkload(build_workload(config, only_to_check))
    return ImageClassification(open_dataset(config, device))
