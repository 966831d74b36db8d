"""The passes in the order in which they are applied."""

import torch
from torch import nn

from ignite_bench.options.config import Settings
from ignite_bench.training.learner import Learner
from ignite_bench.training.passes.base import Pass
from ignite_bench.training.passes.blocks import ActivationCheckpointing, Sharding
from ignite_bench.training.passes.compilation import Compilation
from ignite_bench.training.passes.convolutions import ChannelsLast, Lowering
from ignite_bench.training.passes.graph_capture import GraphCapture
from ignite_bench.training.passes.ranks import GradientSync, SyncBatchNorm
from ignite_bench.training.passes.weights import FusedOptimizer, MixedPrecision
from ignite_bench.workloads.feed import Feed
from ignite_bench.workloads.workload import Workload

PASSES: list[Pass] = [
    SyncBatchNorm(),
    ChannelsLast(),
    Lowering(),
    MixedPrecision(),
    ActivationCheckpointing(),
    Sharding(),
    FusedOptimizer(),
    GradientSync(),
    Compilation(),
    GraphCapture(),
]


def passes_of(settings: Settings) -> list[Pass]:
    return [each for each in PASSES if each.applies(settings)]


def build_learner(
    model: nn.Module, workload: Workload, settings: Settings, device: torch.device, feed: Feed | None = None
) -> Learner:
    """Changes `model`, which is on the device. Without `feed`, it leaves out the passes that need the run."""
    learner = Learner(model, workload, settings, device, feed)
    for each in PASSES:
        if (each.applies(settings) or each.builds_a_part) and (feed is not None or not each.needs_the_run):
            each.apply(learner)
    return learner
