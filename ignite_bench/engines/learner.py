"""Everything that a train step changes, built from a config."""

from collections.abc import Callable
from dataclasses import dataclass

import ignite.distributed as idist
import torch
from torch import nn

from ignite_bench.data.loader import Batch, Inputs, as_batch
from ignite_bench.engines.graphed_step import GraphedStep
from ignite_bench.engines.training import TrainStep, make_train_step
from ignite_bench.handlers.phases import Phases, PhaseTimer
from ignite_bench.models.build import compiled
from ignite_bench.optimizers import build_optimizer
from ignite_bench.precision.apex import ApexPrecision
from ignite_bench.precision.policy import Precision
from ignite_bench.records.config import RunConfig
from ignite_bench.sync.base import Sync
from ignite_bench.sync.strategies import STRATEGIES
from ignite_bench.torch_state import seed_generators


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    precision: Precision
    sync: Sync
    phases: Phases
    step: TrainStep

    def close(self) -> None:
        if isinstance(self.step, GraphedStep):
            self.step.close()


def build_learner(
    model: nn.Module, config: RunConfig, device: torch.device, prepare: Callable[[Inputs], Batch] = as_batch
) -> Learner:
    """`prepare` is the part of the input pipeline that runs within a CUDA graph."""
    if rank := idist.get_rank():  # the same seed has given the same weights; dropout should differ
        seed_generators(hash((config.seed, rank)) % 2**63, device)
    precision = (ApexPrecision if config.uses_apex_amp else Precision)(model, config, device)
    optimizer = build_optimizer(precision.weights, config)
    precision.adopt(optimizer)
    sync = STRATEGIES[config.sync](model, precision, config)
    phases = PhaseTimer(device, communicates=config.sync is not None) if config.phases else Phases()
    step = make_train_step(compiled(sync.module, config), optimizer, precision, sync, phases)
    if config.cuda_graph:
        step = GraphedStep(step, prepare, optimizer, sync)
    return Learner(model, optimizer, precision, sync, phases, step)
