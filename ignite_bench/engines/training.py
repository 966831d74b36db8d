"""The one train step, for every precision and any number of ranks."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ignite_bench.data.loader import Inputs
from ignite_bench.handlers.phases import Phases
from ignite_bench.precision.policy import Precision
from ignite_bench.sync.base import Sync

TrainStep = Callable[[Engine | None, Inputs], dict[str, Tensor]]


def make_train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, precision: Precision, sync: Sync, phases: Phases
) -> TrainStep:
    def train_step(engine: Engine | None, batch: Inputs) -> dict[str, Tensor]:
        images, labels = batch
        optimizer.zero_grad()
        phases.end("optimizer")
        logits = precision.forward(model, images)
        phases.end("forward")
        loss = cross_entropy(logits.float(), labels)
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
        return {"loss": loss.detach(), "y_pred": logits.detach(), "y": labels}

    return train_step


def quiet_engine(step: Callable[[Engine, Any], object]) -> Engine:
    """An Engine that leaves the reporting of errors to its caller."""
    engine = Engine(step)
    engine.logger = logging.Logger(__name__, level=logging.CRITICAL)
    return engine
