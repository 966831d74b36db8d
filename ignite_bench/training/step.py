"""The one train step, for every workload, every precision and any number of ranks; and the step of --inference."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from ignite.engine import Engine

from ignite_bench.handlers.phases import Phases
from ignite_bench.training.own_step import OwnStep
from ignite_bench.training.precision.policy import Precision
from ignite_bench.training.update import Update
from ignite_bench.training.weighting import WeightedLoss
from ignite_bench.workloads.feed import MicroBatches
from ignite_bench.workloads.objective import Call, Forward, Outputs, compute_loss, infer, outputs_of
from ignite_bench.workloads.workload import Workload

TrainStep = Callable[[Engine | None, MicroBatches], Outputs]


def make_train_step(model: Forward, workload: Workload, update: Update) -> TrainStep:
    if workload.step:
        return OwnStep(model, workload, update)
    optimizers, sync, phases = update.optimizers, update.sync, update.phases
    forward, names = _forward(model, update.precision, phases), list(optimizers)
    parameters = list(dict.fromkeys(optimizers.parameters_of(names)))

    def compute_gradients(batches: MicroBatches) -> Outputs:
        optimizers.zero_grad()
        phases.end("optimizer")
        weighted, hits = WeightedLoss(batches, sync, parameters), []
        for number, batch in enumerate(batches, 1):
            with sync.no_sync() if number < len(batches) else nullcontext():
                loss = compute_loss(workload, forward, batch)
                hits.append(loss.correct)
                with weighted.part(loss) as part:
                    update.backward(part, names)
        return outputs_of(weighted.total(), hits)

    def train_step(engine: Engine | None, batches: MicroBatches) -> Outputs:
        outputs = compute_gradients(batches)
        update.step(names, closure=(outputs["loss"], lambda: compute_gradients(batches)["loss"]))
        update.end_step()
        return outputs

    return train_step


def make_inference_step(model: Forward, workload: Workload, precision: Precision, phases: Phases) -> TrainStep:
    forward = _forward(model, precision, phases)

    def inference_step(engine: Engine | None, batch: MicroBatches) -> Outputs:
        with torch.no_grad():
            infer(workload, forward, batch[0])
        phases.end("forward")
        return {}

    return inference_step


def _forward(model: Forward, precision: Precision, phases: Phases) -> Forward:
    def forward(call: Call) -> Any:
        phases.begin_forward()
        output = precision.forward(model, call)
        phases.end_forward()
        return output

    return forward


def quiet_engine(step: Callable[[Engine, Any], object]) -> Engine:
    """An Engine that leaves the reporting of errors to its caller."""
    engine = Engine(step)
    engine.logger = logging.Logger(__name__, level=logging.CRITICAL)
    return engine
