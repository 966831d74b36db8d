"""How airbench trains and evaluates, beyond what options can say. Another model gets all but the whitening."""

import ignite.distributed as idist
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from ignite_bench.workloads.routine import Pace, Routine
from ignite_bench.workloads.vision.airbench.network import Airbench, whitening_filters
from ignite_bench.workloads.vision.objective import Classification
from ignite_bench.workloads.vision.pipelines.loaders import Loaders
from ignite_bench.workloads.workload import Forward, Inputs

WHITENING_IMAGES = 5000
WHITENING_BIAS_EPOCHS = 3
NORM_BIAS_RATE = 64
LAST_DECAY = 0.95**5


class AirbenchRoutine(Routine):
    is_timed_whole = True
    averages_every = 5

    def paces(self, model: nn.Module) -> dict[Tensor, Pace]:
        norms = (module for module in model.modules() if isinstance(module, _BatchNorm) and module.affine)
        paces: dict[Tensor, Pace] = {norm.bias: Pace(rate_factor=NORM_BIAS_RATE) for norm in norms}
        if isinstance(model, Airbench) and model.whitening.bias is not None:
            paces[model.whitening.bias] = Pace(epochs=WHITENING_BIAS_EPOCHS)
        return paces

    def set_up(self, model: nn.Module, feed: Loaders) -> None:
        if isinstance(model, Airbench):
            filters = whitening_filters(images for images, _ in feed.training_sample(WHITENING_IMAGES))
            # An eigenvector's sign is arbitrary, and two machines need not choose the same.
            model.whitening.weight.copy_(torch.as_tensor(idist.broadcast(filters)))

    def skip_frozen_work(self, model: nn.Module, epoch: int) -> None:
        if isinstance(model, Airbench):
            model.whitening_bias_is_frozen = epoch > WHITENING_BIAS_EPOCHS

    def averaging_decay(self, done: float) -> float:
        return LAST_DECAY * done**3


class AirbenchClassification(Classification):
    routine = AirbenchRoutine()
    label_smoothing = 0.2

    def predict(self, forward: Forward, batch: Inputs) -> tuple[Tensor, Tensor]:
        """The mean logits of six views: the image and two shifts of it, each with its mirror."""
        images, labels = batch
        padded = functional.pad(images, (1, 1, 1, 1), "reflect")
        logits = []
        for view, weight in ((images, 1 / 4), (padded[..., :-2, :-2], 1 / 8), (padded[..., 2:, 2:], 1 / 8)):
            for side in (view, view.flip(3)):
                laid_out = torch.empty_like(images).copy_(side)
                logits.append(weight * super().predict(forward, (laid_out, labels))[0])
        return torch.stack(logits).sum(0), labels
