"""What the Engines iterate over: a plan for each epoch, and a pipeline that turns it into batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ignite_bench.options.recipes import Preprocessing
from ignite_bench.workloads.vision.pipelines.plan import Plan
from ignite_bench.workloads.workload import Inputs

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


class Pipeline(Protocol):
    def batches(self, plan: Plan) -> Iterator[Inputs]:
        """On the device. Unless the pipeline says otherwise, normalised images and their labels."""

    def settle(self) -> None: ...


class Loader:
    def __init__(
        self, pipeline: Pipeline, plan_for_epoch: Callable[[int], Plan], samples: int, batch_size: int
    ) -> None:
        self.pipeline = pipeline
        self.epoch = 1
        self._plan_for_epoch = plan_for_epoch
        self._length = math.ceil(samples / batch_size)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Inputs]:
        # A generator does nothing until the first batch is asked for, so all loading happens on the clock.
        yield from self.pipeline.batches(self._plan_for_epoch(self.epoch))

    def settle(self) -> None:
        self.pipeline.settle()
