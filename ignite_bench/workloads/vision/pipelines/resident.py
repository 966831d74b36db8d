"""The tuned pipeline: images stay on the device as uint8 and are augmented a batch at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ignite_bench.workloads.vision.datasets.dataset import PixelSplit
from ignite_bench.workloads.vision.pipelines.batch_format import Batch, BatchFormat, Normaliser
from ignite_bench.workloads.vision.pipelines.plan import Choices, Plan


class ResidentPipeline:
    def __init__(self, split: PixelSplit, format: BatchFormat) -> None:
        self._format = format
        device = format.device
        self._images = torch.from_numpy(split.images).to(device)
        self._labels = torch.from_numpy(split.labels).to(device)
        self._side = split.images.shape[1]
        self._positions = torch.arange(self._side, device=device)
        self._normalise = Normaliser(self._side, format)

    def batches(self, plan: Plan) -> Iterator[tuple[Tensor]]:
        """Rows of the plan, which `augment` turns into images. A CUDA graph can hold that part."""
        if len(plan):  # split would give one empty batch
            yield from zip(
                torch.from_numpy(plan).to(self._format.device, non_blocking=True).split(self._format.batch_size)
            )

    def augment(self, inputs: tuple[Tensor]) -> Batch:
        [rows] = inputs
        choices = Choices(*rows.T[:, :, None])
        samples = choices.sample[:, 0]
        pixels = self._crop_and_flip(self._images.index_select(0, samples), choices)
        images = self._erase(self._normalise(pixels), choices).permute(0, 3, 1, 2)
        return self._format.finish(self._resize(images)), self._labels.index_select(0, samples)

    def _crop_and_flip(self, images: Tensor, choices: Choices) -> Tensor:
        rows = self._positions + choices.shift_down
        columns = torch.where(choices.flip == 1, self._positions.flip(0), self._positions) + choices.shift_right
        if self._format.preprocessing.padding_mode != "constant":
            padded, rows, columns = images, self._mirror(rows), self._mirror(columns)
        else:
            padding = self._format.preprocessing.padding
            padded = functional.pad(images, (0, 0, padding, padding, padding, padding))
            rows, columns = rows + padding, columns + padding
        cropped_rows = padded.gather(1, rows[:, :, None, None].expand(-1, -1, *padded.shape[2:]))
        return cropped_rows.gather(2, columns[:, None, :, None].expand(images.shape))

    def _mirror(self, positions: Tensor) -> Tensor:
        """-1 becomes 0 in symmetric padding, and 1 in reflected padding. Likewise at the far edge."""
        edge = int(self._format.preprocessing.padding_mode == "symmetric")
        return torch.minimum(torch.maximum(positions, -edge - positions), 2 * (self._side - 1) + edge - positions)

    def _erase(self, images: Tensor, choices: Choices) -> Tensor:
        rows = self._within(choices.erase_top, choices.erase_height)
        columns = self._within(choices.erase_left, choices.erase_width).repeat_interleave(3, dim=1)
        images.flatten(2).masked_fill_(rows[:, :, None] & columns[:, None, :], 0)
        return images

    def _within(self, start: Tensor, length: Tensor) -> Tensor:
        return (self._positions >= start) & (self._positions < start + length)

    def _resize(self, images: Tensor) -> Tensor:
        size = self._format.image_size
        if size == self._side:
            return images
        return functional.interpolate(images, (size, size), mode="bilinear", antialias=size < self._side)
