"""NVIDIA's apex.amp, as of tag 25.04. It patches torch for good, so such a run has a process of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_bench.machine.apex_install import import_from_apex
from ignite_bench.options.declarations import PrecisionSettings
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.training.precision.half_model import cast_at_its_boundary, half_type_of, widen
from ignite_bench.training.precision.policy import Precision, clip


class ApexPrecision(Precision):
    def __init__(self, model: nn.Module, settings: PrecisionSettings, device: torch.device, is_captured: bool) -> None:
        self.settings, self._amp = settings, import_from_apex("amp")
        self.device, self._skipped_steps, self._has_overflowed = device, 0, False
        if half_type_of(model):
            widen(model, only_trained=False)  # Apex takes only an fp32 model
        self.weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if PRECISIONS[settings.precision].casts_model:  # Apex's own casts go around the whole loss, and see no tensor
            cast_at_its_boundary(model, torch.float16)

    def adopt(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._amp.initialize(  # changes both in place
            module,
            list(optimizers),
            num_losses=len(optimizers),  # Apex moves a scale after every backward pass, so each needs its own
            opt_level=self.settings.precision.removeprefix("apex-").upper(),
            keep_batchnorm_fp32=self.settings.keep_batchnorm_fp32,
            loss_scale=self.settings.loss_scale,
            verbosity=0,
        )
        for optimizer in optimizers:
            optimizer.zero_grad()  # O2 makes its master weights on first use, and warm-up must find them to save them
        self._optimizers = list(optimizers)
        self.weights = [weight for optimizer in optimizers for weight in self._amp.master_params(optimizer)]

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Apex has patched torch, and casts everywhere."""
        yield
        if self.settings.precision == "apex-o1":
            # It clears its cast weights only after scale_loss, and raises IndexError if a later pass finds them.
            self._amp._amp_state.handle._clear_cache()

    @contextmanager
    def scaled(self, loss: Tensor, optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
        number = self._optimizers.index(optimizers[0])
        before = self._scale(number)
        with self._amp.scale_loss(loss, list(optimizers), loss_id=number) as scaled:
            yield scaled
        self._has_overflowed |= self._scale(number) < before

    def step(self, optimizers: Sequence[Optimizer], max_norm: float | None) -> None:
        clip(optimizers, max_norm)  # scale_loss has unscaled the gradients
        for optimizer in optimizers:
            optimizer.step()

    def end_step(self) -> None:
        self._skipped_steps += self._has_overflowed
        self._has_overflowed = False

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

    def _scale(self, number: int) -> float:
        return float(self._amp.state_dict()[f"loss_scaler{number}"]["loss_scale"])
