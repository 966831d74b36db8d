"""Everything that a train step uses and changes."""

from collections.abc import Callable
from dataclasses import dataclass

import ignite.distributed as idist
import torch
from torch import nn

from ignite_bench.common.text import few
from ignite_bench.handlers.phases import Phases, PhaseTimer
from ignite_bench.handlers.windows import LogWindows
from ignite_bench.machine.torch_state import seed_generators
from ignite_bench.options.config import Settings
from ignite_bench.results.notices import notice
from ignite_bench.results.records import Notice
from ignite_bench.training.averaging import Averaging
from ignite_bench.training.graphed_step import GraphedStep
from ignite_bench.training.optimizers import build_optimizer
from ignite_bench.training.precision.apex import ApexPrecision
from ignite_bench.training.precision.policy import Precision
from ignite_bench.training.speed_ups import compiled
from ignite_bench.training.step import TrainStep, make_inference_step, make_train_step
from ignite_bench.training.sync.base import Buckets, Sync
from ignite_bench.training.sync.strategies import STRATEGIES
from ignite_bench.training.unused_parameters import unused_parameters
from ignite_bench.workloads.batching import units_in
from ignite_bench.workloads.routine import Pace
from ignite_bench.workloads.workload import Batch, Feed, Objective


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
    notices: tuple[Notice, ...]
    averaging: Averaging | None = None

    def count(self, step: Batch) -> int:
        return units_in(self.objective, step)

    def windows(self, loader_wait: Callable[[], float] = lambda: 0.0) -> LogWindows:
        return LogWindows(self.device, self.count, self.objective.hits if self.model.training else None, loader_wait)

    def close(self) -> None:
        if isinstance(self.step, GraphedStep):
            self.step.close()
        if self.is_compiled:
            torch.compiler.reset()  # its cache holds the model, and the pools of CUDA graphs


def build_learner(
    model: nn.Module, objective: Objective, settings: Settings, device: torch.device, feed: Feed | None = None
) -> Learner:
    """Moves `model` to the device. `feed` gives a trial batch, and the part of itself that a CUDA graph holds."""
    model = (nn.SyncBatchNorm.convert_sync_batchnorm(model) if settings.sync_bn else model).to(device)
    if rank := idist.get_rank():  # the same seed has given the same weights; dropout should differ
        seed_generators(hash((settings.seed, rank)) % 2**63, device)
    if settings.inference:
        model.requires_grad_(False)  # so that no master weights take memory
    precision = (ApexPrecision if settings.uses_apex_amp else Precision)(model, settings, device, settings.cuda_graph)
    routine = objective.routine
    paces = routine.paces(model)
    in_order = [paces.get(parameter, Pace()) for parameter in model.parameters() if parameter.requires_grad]
    optimizer = build_optimizer(precision.weights, settings, objective.optimizer, in_order if paces else ())
    precision.adopt(optimizer)
    unused = []
    if feed and settings.sync not in (None, "partial") and not objective.uses_every_parameter:
        unused = unused_parameters(model, objective, precision, feed, device)
    as_views = not (settings.stock or settings.uses_apex)  # Apex detaches gradients in place, which a view forbids
    buckets = Buckets(
        settings.bucket_mb, as_views, settings.cuda_graph, bool(unused) or settings.find_unused_parameters
    )
    sync = STRATEGIES[settings.sync](model, precision, buckets)
    phases = PhaseTimer(device, sync.has_ranks, settings.inference) if settings.phases else Phases()
    module = compiled(sync.module, settings.compile)
    if settings.inference:
        step = make_inference_step(module, objective, precision, phases)
    else:
        step = make_train_step(module, objective, optimizer, precision, sync, phases)
    if settings.cuda_graph:
        step = GraphedStep(step, feed.prepare if feed else lambda inputs: inputs, optimizer, sync)
    notices = (*precision.notices, *[notice("unused_parameters", count=len(unused), names=few(unused))] * bool(unused))
    every, is_compiled = None if settings.inference else routine.averages_every, bool(settings.compile)
    averaging = Averaging(model, precision, every, routine.averaging_decay) if every else None
    return Learner(device, model, objective, optimizer, precision, sync, phases, step, is_compiled, notices, averaging)
