"""Loader workers that know nothing of the dataset.

Each request brings its own images and choices. So a large index is not copied into every worker, no result depends
on which worker made it, and training and evaluation share one pool.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ignite_bench.workloads.vision.datasets.dataset import Source
from ignite_bench.workloads.vision.datasets.faults import UnreadableFile
from ignite_bench.workloads.vision.pipelines.loader import Batch
from ignite_bench.workloads.worker_pool import WorkerPool

Transform = Callable[[Source, list[int]], Tensor]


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
