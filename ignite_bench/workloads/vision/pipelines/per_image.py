"""The pipeline for photographs and for --stock: workers transform each image, and batches are copied over."""

from collections.abc import Iterator

import torch

from ignite_bench.workloads.vision.datasets.dataset import FileSplit, PixelSplit
from ignite_bench.workloads.vision.pipelines.loader import Batch, BatchFormat, Normaliser
from ignite_bench.workloads.vision.pipelines.plan import Plan
from ignite_bench.workloads.vision.pipelines.workers import OnFault, Request, Transform, Workers


class PerImagePipeline:
    def __init__(
        self,
        split: PixelSplit | FileSplit,
        transform: Transform,
        on_fault: OnFault,
        workers: Workers,
        format: BatchFormat,
    ) -> None:
        self._split, self._transform, self._workers, self._format = split, transform, workers, format
        self._on_fault = on_fault
        self._normalise = Normaliser(format.image_size, format)
        self._copy_stream = torch.cuda.Stream(format.device) if format.device.type == "cuda" else None

    def batches(self, plan: Plan) -> Iterator[Batch]:
        for images, labels in self._workers.serve(self._requests(plan)):
            if images.dtype == torch.uint8:
                images = self._normalise(self._copy_beside_compute(images)).permute(0, 3, 1, 2)
            device = self._format.device
            yield self._format.finish(images.to(device, non_blocking=True)), labels.to(device, non_blocking=True)

    def settle(self) -> None:
        self._workers.settle()

    def _requests(self, plan: Plan) -> Iterator[Request]:
        for start in range(0, len(plan), self._format.batch_size):
            rows = plan[start : start + self._format.batch_size]
            sources, labels = self._split.sources(rows[:, 0]), self._split.labels[rows[:, 0]]
            yield Request(self._transform, self._on_fault, sources, rows.tolist(), labels.tolist())

    def _copy_beside_compute(self, images: torch.Tensor) -> torch.Tensor:
        """The host runs ahead of the device, so on its own stream the copy overlaps the previous step."""
        if self._copy_stream is None:
            return images
        compute_stream = torch.cuda.current_stream(self._format.device)
        with torch.cuda.stream(self._copy_stream):
            images = images.to(self._format.device, non_blocking=True)
        compute_stream.wait_stream(self._copy_stream)
        images.record_stream(compute_stream)  # or the next copy could reuse its memory too early
        return images
