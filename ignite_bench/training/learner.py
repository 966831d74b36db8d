"""Everything that a train step uses and changes."""

from collections.abc import Callable
from dataclasses import dataclass

import ignite.distributed as idist
import torch
from torch import nn

from ignite_bench.handlers.phases import Phases, PhaseTimer
from ignite_bench.machine.torch_state import seed_generators
from ignite_bench.options.config import Settings
from ignite_bench.training.graphed_step import GraphedStep
from ignite_bench.training.optimizers import OPTIMIZERS, weight_groups
from ignite_bench.training.precision.apex import ApexPrecision
from ignite_bench.training.precision.policy import Precision
from ignite_bench.training.speed_ups import compiled
from ignite_bench.training.step import TrainStep, make_train_step
from ignite_bench.training.sync.base import Buckets, Sync
from ignite_bench.training.sync.strategies import STRATEGIES
from ignite_bench.workloads.workload import Batch, Inputs, Objective


@dataclass(frozen=True)
class Learner:
    device: torch.device
    model: nn.Module
    objective: Objective
    optimizer: torch.optim.Optimizer
    precision: Precision
    sync: Sync
    phases: Phases
    step: TrainStep
    is_compiled: bool

    def close(self) -> None:
        if isinstance(self.step, GraphedStep):
            self.step.close()
        if self.is_compiled:
            torch.compiler.reset()  # its cache holds the model, and the pools of CUDA graphs


def build_learner(
    model: nn.Module,
    objective: Objective,
    settings: Settings,
    device: torch.device,
    prepare: Callable[[Inputs], Batch] = lambda inputs: inputs,
) -> Learner:
    """Moves `model` to the device. `prepare` is the part of the input pipeline that runs within a CUDA graph."""
    model = (nn.SyncBatchNorm.convert_sync_batchnorm(model) if settings.sync_bn else model).to(device)
    if rank := idist.get_rank():  # the same seed has given the same weights; dropout should differ
        seed_generators(hash((settings.seed, rank)) % 2**63, device)
    precision = (ApexPrecision if settings.uses_apex_amp else Precision)(model, settings, device, settings.cuda_graph)
    groups = weight_groups(precision.weights, settings.chosen_recipe.decays_only_weights)
    optimizer = OPTIMIZERS[settings.optimizer](groups, settings, settings.fused_optimizer)
    precision.adopt(optimizer)
    as_views = not (settings.stock or settings.uses_apex)  # Apex detaches gradients in place, which a view forbids
    sync = STRATEGIES[settings.sync](model, precision, Buckets(settings.bucket_mb, as_views, settings.cuda_graph))
    phases = PhaseTimer(device, communicates=sync.has_ranks) if settings.phases else Phases()
    step = make_train_step(compiled(sync.module, settings.compile), objective, optimizer, precision, sync, phases)
    if settings.cuda_graph:
        step = GraphedStep(step, prepare, optimizer, sync)
    return Learner(device, model, objective, optimizer, precision, sync, phases, step, bool(settings.compile))
