"""Loader workers that know nothing of the dataset.

Each request brings its own images and choices. So a large index is not copied into every worker, no result depends
on which worker made it, and training and evaluation share one pool.
"""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ignite_bench.common import units
from ignite_bench.common.errors import DeviceError
from ignite_bench.options.config import Settings
from ignite_bench.workloads.vision.datasets.dataset import FileSplit, PixelSplit, Source
from ignite_bench.workloads.vision.datasets.files import UnreadableFile
from ignite_bench.workloads.vision.pipelines.batch_format import Batch, BatchFormat, Normaliser
from ignite_bench.workloads.vision.pipelines.plan import Plan
from ignite_bench.workloads.worker_pool import WorkerPool

Transform = Callable[[Source, list[int]], Tensor]
BATCHES_PER_WORKER = 2  # the DataLoader's prefetch_factor
BATCHES_IN_USE = 2


class OnFault(Enum):
    FAIL = auto()
    REPLACE = auto()  # with another image of the batch, decoded anew, so that a step's work stays the same
    DROP = auto()


class Request(NamedTuple):
    transform: Transform
    on_fault: OnFault
    sources: Sequence[Source]
    plan_rows: list[list[int]]
    labels: list[int]


class Answer(NamedTuple):
    batch: Batch | None
    faults: list[str]  # not raised, or the DataLoader would bury the message in a traceback
    failed: bool = False


class _Server(torch.utils.data.Dataset[Answer]):
    def __getitem__(self, request: Request) -> Answer:
        images: dict[int, Tensor] = {}
        faults: dict[int, str] = {}
        for position, (source, row) in enumerate(zip(request.sources, request.plan_rows, strict=True)):
            try:
                images[position] = request.transform(source, row)
            except UnreadableFile as error:
                faults[position] = str(error)
                if request.on_fault is OnFault.FAIL:
                    return Answer(None, [str(error)], failed=True)
        if not images:
            if request.on_fault is OnFault.REPLACE:
                return Answer(None, [f"No image of a batch can be read, so none can be skipped. {faults[0]}"], True)
            return Answer(None, list(faults.values()))
        samples = [(image, request.labels[position]) for position, image in images.items()]
        for position, spare in zip(faults if request.on_fault is OnFault.REPLACE else (), cycle(images)):
            try:
                image = request.transform(request.sources[spare], request.plan_rows[position])
            except UnreadableFile:  # it was read a moment ago, but perhaps only down to another crop
                image = images[spare]
            samples.append((image, request.labels[spare]))
        return Answer(default_collate(samples), list(faults.values()))


class Workers(WorkerPool):
    def __init__(self, count: int, device: torch.device) -> None:
        super().__init__(_Server(), count, device)
        self.faults: set[str] = set()

    def serve(self, requests: Iterable[Request]) -> Iterator[Batch]:
        for answer in self.answers(requests):
            if answer.failed:
                raise UnreadableFile(answer.faults[0])
            self.faults.update(answer.faults)
            if answer.batch:
                yield answer.batch


class PerImagePipeline:
    """For photographs and for --stock: workers transform each image, and batches are copied over."""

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


def free_shared_memory() -> int | None:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:  # other systems have no such limit
        return None


def check_shared_memory(settings: Settings, ranks_here: int) -> None:
    """Workers hand over batches through it, and a container has only 64 MiB by default."""
    if not settings.num_workers or (free := free_shared_memory()) is None:
        return
    batch = settings.batch_size * 3 * settings.image_size**2 * (1 if settings.prefetch else 4)
    needed = ranks_here * batch * (BATCHES_PER_WORKER * settings.num_workers + BATCHES_IN_USE)
    if needed > free:
        raise DeviceError(
            f"The loader workers need {units.memory(needed)} of shared memory, and /dev/shm has {units.memory(free)} "
            f"free. Start the container with --shm-size={math.ceil(2 * needed / 2**30)}g, or lower --num_workers "
            f"from {settings.num_workers}."
        )
