"""The one train step, for every workload, every precision and any number of ranks; and the step of --inference."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from ignite.engine import Engine
from torch import nn

from ignite_bench.handlers.phases import Phases
from ignite_bench.training.precision.policy import Precision
from ignite_bench.training.sync.base import Sync
from ignite_bench.workloads.batching import MicroBatches, units_in
from ignite_bench.workloads.workload import Batch, Forward, Objective, Outputs

TrainStep = Callable[[Engine | None, Batch], Outputs]


def make_train_step(
    model: nn.Module,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    sync: Sync,
    phases: Phases,
) -> TrainStep:
    forward = _forward(model, precision, phases)

    def backward(batch: Batch, share: float | None = None) -> Outputs:
        loss, outputs = objective.loss(forward, batch)
        loss = loss if share is None else loss * share
        phases.end("loss")
        with phases.backward_of(loss):
            precision.backward(loss)
        # Tensors, not numbers: reading one would make the host wait for the device.
        return outputs | {"loss": loss.detach()}

    def accumulate(batches: MicroBatches) -> Outputs:
        """Each loss counts by its units, so that the sum is the mean over the whole step."""
        total, parts = units_in(objective, batches) or 1, []
        for number, batch in enumerate(batches, 1):
            with sync.held_back() if number < len(batches) else nullcontext():
                parts.append(backward(batch, objective.count(batch) / total))
        losses = torch.stack([part.pop("loss") for part in parts])
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} | {"loss": losses.sum()}

    def train_step(engine: Engine | None, batch: Batch) -> Outputs:
        optimizer.zero_grad()
        phases.end("optimizer")
        outputs = accumulate(batch) if isinstance(batch, MicroBatches) else backward(batch)
        precision.step(optimizer)
        phases.end("optimizer")
        sync.after_update()
        phases.end("communication")
        precision.publish_weights()
        phases.end("optimizer")
        return outputs

    return train_step


def make_inference_step(model: nn.Module, objective: Objective, precision: Precision, phases: Phases) -> TrainStep:
    forward = _forward(model, precision, phases)

    def inference_step(engine: Engine | None, batch: Batch) -> Outputs:
        with torch.no_grad():
            objective.infer(forward, batch)
        return {}

    return inference_step


def _forward(model: nn.Module, precision: Precision, phases: Phases) -> Forward:
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = precision.forward(model, *args, **kwargs)
        phases.end("forward")
        return output

    return forward


def quiet_engine(step: Callable[[Engine, Any], object]) -> Engine:
    """An Engine that leaves the reporting of errors to its caller."""
    engine = Engine(step)
    engine.logger = logging.Logger(__name__, level=logging.CRITICAL)
    return engine
