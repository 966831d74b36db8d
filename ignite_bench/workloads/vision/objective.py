"""Classification with cross-entropy."""

import torch
from ignite.metrics import Accuracy, Loss, Metric, TopKCategoricalAccuracy
from torch import Tensor
from torch.nn.functional import cross_entropy

from ignite_bench.workloads.workload import Forward, Inputs, Outputs


class Classification:
    def __init__(self, num_classes: int) -> None:
        self._num_classes = num_classes

    def count(self, batch: Inputs) -> int:
        return batch[0].shape[0]

    def loss(self, forward: Forward, batch: Inputs) -> tuple[Tensor, Outputs]:
        images, labels = batch
        logits = forward(images)
        return cross_entropy(logits.float(), labels), {"labels": labels, "logits": logits.detach()}

    def hits(self, outputs: Outputs) -> Tensor:
        """Two kernels a step, where Ignite's Accuracy takes twice that and a few checks."""
        return outputs["logits"].argmax(1) == outputs["labels"]

    def predict(self, forward: Forward, batch: Inputs) -> tuple[Tensor, Tensor]:
        images, labels = batch
        return forward(images).float(), labels

    def metrics(self, device: torch.device) -> dict[str, Metric]:
        return {
            "accuracy": Accuracy(device=device),
            "top5": TopKCategoricalAccuracy(k=min(5, self._num_classes), device=device),
            "loss": Loss(cross_entropy, device=device),
        }
