"""The batches that the pipelines give: normalised images and their labels, on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ignite_bench.workloads.vision.pipelines.plan import Preprocessing

Batch = tuple[Tensor, Tensor]  # images and labels


@dataclass(frozen=True, kw_only=True)
class BatchFormat:
    batch_size: int
    image_size: int
    preprocessing: Preprocessing
    memory_format: torch.memory_format
    device: torch.device

    def finish(self, images: Tensor) -> Tensor:
        """The last touch to normalised RGB images of the right size."""
        if extra_channels := self.preprocessing.channels - 3:
            images = functional.pad(images, (0, 0, 0, 0, 0, extra_channels))
        return images.contiguous(memory_format=self.memory_format)


class Normaliser:
    """From uint8 to float, both (batch, side, side, 3)."""

    def __init__(self, side: int, format: BatchFormat) -> None:
        # Repeated along a whole row of pixels: a last dimension of 3 would not vectorise.
        self._mean = torch.tensor(format.preprocessing.mean, device=format.device).repeat(side)
        self._std = torch.tensor(format.preprocessing.std, device=format.device).repeat(side)

    def __call__(self, pixels: Tensor) -> Tensor:
        # torchvision's operations in torchvision's order, for the same bits.
        return pixels.flatten(2).float().div_(255).sub_(self._mean).div_(self._std).view(pixels.shape)
