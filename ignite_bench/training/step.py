"""The one train step, for every workload, every precision and any number of ranks; and the step of --inference."""

import logging
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_bench.common.errors import ConfigError
from ignite_bench.handlers.phases import Phases
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.training.precision.policy import Precision
from ignite_bench.training.sync.base import Sync, average_over_ranks
from ignite_bench.workloads.feed import MicroBatches, units_in
from ignite_bench.workloads.nested import Counted
from ignite_bench.workloads.objective import Call, Forward, Outputs, compute_loss, infer
from ignite_bench.workloads.workload import Workload

TrainStep = Callable[[Engine | None, MicroBatches], Outputs]


def make_train_step(
    model: nn.Module,
    workload: Workload,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    sync: Sync,
    phases: Phases,
) -> TrainStep:
    forward, update = _forward(model, precision, phases), Update(optimizer, precision, sync)

    def backward(batch: Counted, share: float | None = None) -> Outputs:
        outputs = compute_loss(workload, forward, batch)
        loss = outputs["loss"] if share is None else outputs["loss"] * share
        phases.end("loss")
        with phases.backward_of(loss):
            precision.backward(loss)
        # Tensors, not numbers: reading one would make the host wait for the device.
        return outputs | {"loss": loss.detach()}

    def accumulate(batches: MicroBatches) -> Outputs:
        """Each loss counts by its units, so that the sum is the mean over the whole step."""
        total, parts = units_in(batches) or 1, []
        for number, batch in enumerate(batches, 1):
            with sync.no_sync() if number < len(batches) else nullcontext():
                parts.append(backward(batch, batch.units / total))
        losses = torch.stack([part.pop("loss") for part in parts])
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} | {"loss": losses.sum()}

    def compute_gradients(batch: MicroBatches) -> Outputs:
        optimizer.zero_grad()
        phases.end("optimizer")
        return accumulate(batch) if len(batch) > 1 else backward(batch[0])

    def train_step(engine: Engine | None, batch: MicroBatches) -> Outputs:
        outputs = compute_gradients(batch)
        update(outputs["loss"], lambda: compute_gradients(batch)["loss"])
        phases.end("optimizer")
        sync.after_update()
        phases.end("communication")
        precision.publish_weights()
        phases.end("optimizer")
        return outputs

    return train_step


class Update:
    """The optimizer's step, after the backward pass. Only its error tells that an optimizer needs a closure."""

    def __init__(self, optimizer: torch.optim.Optimizer, precision: Precision, sync: Sync) -> None:
        self._optimizer, self._precision, self._sync = optimizer, precision, sync
        self.takes_closure = False
        self._starts_with_closure: bool | None = None  # as LBFGS does; SAM first moves the weights

    def __call__(self, loss: Tensor, compute_gradients: Callable[[], Tensor]) -> None:
        if not self.takes_closure:
            try:
                return self._precision.step(self._optimizer)
            except (TypeError, AssertionError, ValueError, RuntimeError) as error:
                if "closure" not in f"{error} {traceback.extract_tb(error.__traceback__)[-1].line}".lower():
                    raise
            if PRECISIONS[name := self._precision.settings.precision].loss_scale:
                raise ConfigError(
                    f"The optimizer needs a closure, and {name}'s loss scaling allows none. Use amp-bf16."
                )
            self.takes_closure = True
        return self._step_with_closure(loss, compute_gradients)

    def _step_with_closure(self, loss: Tensor, compute_gradients: Callable[[], Tensor]) -> None:
        weights = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        before = [(each.detach().clone(), each.grad) for each in weights] if self._starts_with_closure is None else []
        calls = 0

        def closure() -> Any:
            nonlocal calls
            calls += 1
            if self._starts_with_closure is None:
                pairs = zip(weights, before, strict=True)
                self._starts_with_closure = all(torch.equal(w, value) and w.grad is grad for w, (value, grad) in pairs)
            with torch.enable_grad():
                value = (loss if calls == 1 and self._starts_with_closure else compute_gradients()).clone()
            if self._sync.has_ranks and self._sync.is_on:  # or a line search would take each rank another way
                average_over_ranks([value])
            return value

        self._optimizer.step(closure)


def make_inference_step(model: nn.Module, workload: Workload, precision: Precision, phases: Phases) -> TrainStep:
    forward = _forward(model, precision, phases)

    def inference_step(engine: Engine | None, batch: MicroBatches) -> Outputs:
        with torch.no_grad():
            infer(workload, forward, batch[0])
        phases.end("forward")
        return {}

    return inference_step


def _forward(model: nn.Module, precision: Precision, phases: Phases) -> Forward:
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
