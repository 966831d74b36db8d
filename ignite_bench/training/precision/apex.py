"""NVIDIA's apex.amp, as of tag 25.04. It patches torch for good, so such a run has a process of its own."""

from typing import Any

import torch
from torch import Tensor, nn

from ignite_bench.machine.apex_install import import_from_apex
from ignite_bench.options.declarations import PrecisionSettings
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.training.precision.half_model import cast_at_its_boundary
from ignite_bench.training.precision.policy import Precision
from ignite_bench.workloads.objective import Call


class ApexPrecision(Precision):
    def __init__(self, model: nn.Module, settings: PrecisionSettings, device: torch.device, is_captured: bool) -> None:
        self.settings, self._amp = settings, import_from_apex("amp")
        self.device, self._skipped_steps = device, 0
        self.weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if PRECISIONS[settings.precision].casts_model:  # Apex's own casts go around the whole loss, and see no tensor
            cast_at_its_boundary(model, torch.float16)

    def adopt(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._amp.initialize(  # changes both in place
            module,
            optimizer,
            opt_level=self.settings.precision.removeprefix("apex-").upper(),
            keep_batchnorm_fp32=self.settings.keep_batchnorm_fp32,
            loss_scale=self.settings.loss_scale,
            verbosity=0,
        )
        optimizer.zero_grad()  # O2 makes its master weights on first use, and warm-up must find them to save them
        self._optimizer = optimizer
        self.weights = list(self._amp.master_params(optimizer))

    def forward(self, module: nn.Module, call: Call) -> Any:
        output = module(call)
        if self.settings.precision == "apex-o1":
            # Apex clears its cast weights only after scale_loss, and raises IndexError if a later pass finds them.
            self._amp._amp_state.handle._clear_cache()
        return output

    def backward(self, loss: Tensor) -> None:
        before = self._scale()
        with self._amp.scale_loss(loss, self._optimizer) as scaled:
            scaled.backward()
        self._skipped_steps += self._scale() < before

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()

    def publish_weights(self) -> None:
        """Apex does that within the optimizer's step."""

    @property
    def skipped_steps(self) -> int:
        return self._skipped_steps

    def state_dict(self) -> dict[str, Any]:
        weights = [weight.detach() for weight in self.weights]
        return {"amp": self._amp.state_dict(), "skipped_steps": self._skipped_steps, "weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._amp.load_state_dict(state["amp"])
        self._skipped_steps = state["skipped_steps"]
        for weight, value in zip(self.weights, state["weights"], strict=True):
            weight.detach().copy_(value)

    def _scale(self) -> float:
        return float(self._amp.state_dict()["loss_scaler0"]["loss_scale"])
