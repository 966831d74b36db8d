"""The one train step, for every workload, every precision and any number of ranks."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Engine
from torch import nn

from ignite_bench.handlers.phases import Phases
from ignite_bench.training.precision.policy import Precision
from ignite_bench.training.sync.base import Sync
from ignite_bench.workloads.workload import Batch, Objective, Outputs

TrainStep = Callable[[Engine | None, Batch], Outputs]


def make_train_step(
    model: nn.Module,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    sync: Sync,
    phases: Phases,
) -> TrainStep:
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = precision.forward(model, *args, **kwargs)
        phases.end("forward")
        return output

    def train_step(engine: Engine | None, batch: Batch) -> Outputs:
        optimizer.zero_grad()
        phases.end("optimizer")
        loss, outputs = objective.loss(forward, batch)
        phases.end("loss")
        with phases.backward_of(loss):
            precision.backward(loss)
        precision.step(optimizer)
        phases.end("optimizer")
        sync.after_update()
        phases.end("communication")
        precision.publish_weights()
        phases.end("optimizer")
        # Tensors, not numbers: reading one would make the host wait for the device.
        return outputs | {"loss": loss.detach()}

    return train_step


def quiet_engine(step: Callable[[Engine, Any], object]) -> Engine:
    """An Engine that leaves the reporting of errors to its caller."""
    engine = Engine(step)
    engine.logger = logging.Logger(__name__, level=logging.CRITICAL)
    return engine
