"""Finding the parameters that get no gradient, for which DDP would otherwise wait in vain."""

from functools import partial

import torch
from torch import nn

from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.machine.torch_state import leaving_no_trace
from ignite_bench.training.precision.policy import Precision
from ignite_bench.workloads.batching import micro_batches
from ignite_bench.workloads.workload import Feed, Objective


def unused_parameters(
    model: nn.Module, objective: Objective, precision: Precision, feed: Feed, device: torch.device
) -> list[str]:
    """On any rank, in a trial pass that changes nothing. Every rank must call it."""
    feed.train.epoch = 0  # as in warm-up
    with leaving_no_trace(model, device):
        batch = feed.prepare(micro_batches(next(iter(feed.train)))[0])
        objective.loss(partial(precision.forward, model), batch)[0].backward()
    feed.train.settle()
    own = [name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter.grad is None]
    model.zero_grad()
    return list(dict.fromkeys(name for names in from_all_ranks(own) for name in names))
