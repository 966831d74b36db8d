"""A DataLoader whose workers know nothing of the dataset.

Each request brings its own images and choices. So a large index is not copied into every worker, no result depends
on which worker made it, and training and evaluation share one pool.
"""

import multiprocessing.connection
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from itertools import cycle
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils import signal_handling

from ignite_bench.common.errors import OutOfMemory, RunError
from ignite_bench.common.spawning import main_module_hidden
from ignite_bench.handlers.memory import memory_kills
from ignite_bench.workloads.vision.datasets.dataset import Source
from ignite_bench.workloads.vision.datasets.faults import UnreadableFile
from ignite_bench.workloads.vision.pipelines.loader import Batch

Transform = Callable[[Source, list[int]], Tensor]

CLOSING_SECONDS = 1


class OnFault(Enum):
    FAIL = auto()
    REPLACE = auto()  # with another image of the batch, decoded anew, so that a step's work stays the same
    DROP = auto()


class Request(NamedTuple):
    transform: Transform
    on_fault: OnFault
    sources: list[Source]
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


class _Requests:
    pending: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        yield from self.pending


class Workers:
    """With a count of 0, the work is done in this process."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.faults: set[str] = set()
        self.waited_seconds = 0.0
        self._requests = _Requests()
        self._memory_kills_before = memory_kills()
        self._loader = DataLoader(
            _Server(),
            batch_size=None,
            sampler=self._requests,
            num_workers=count,
            persistent_workers=count > 0,
            multiprocessing_context="spawn" if count else None,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the generator that dropout uses
        )

    def serve(self, requests: Iterable[Request]) -> Iterator[Batch]:
        self._requests.pending = requests
        asked_at = perf_counter()
        for answer in self._answers():
            self.waited_seconds += perf_counter() - asked_at
            if answer.failed:
                raise UnreadableFile(answer.faults[0])
            self.faults.update(answer.faults)
            if answer.batch:
                yield answer.batch
            asked_at = perf_counter()

    def settle(self) -> None:
        """Starting a pass makes the DataLoader wait for each worker to finish what it has been given."""
        list(self.serve(()))

    def close(self) -> None:
        # Persistent workers otherwise live until the garbage collector finds their loader.
        if shut_down := getattr(self._loader._iterator, "_shutdown_workers", None):
            # It would wait 5 s for each one that is busy with a batch.
            impatience = threading.Timer(CLOSING_SECONDS, lambda: [worker.kill() for worker in self._processes()])
            impatience.start()
            shut_down()
            impatience.cancel()
            impatience.join()
            self._loader._iterator = None  # frees its semaphores now, as a rank exits without collecting garbage

    def _answers(self) -> Iterator[Answer]:
        try:
            with main_module_hidden(), _without_child_signal_handler():
                answers = iter(self._loader)
            yield from answers
        except (RuntimeError, OSError, EOFError) as error:
            # A dying worker breaks its connection a moment before it has an exit code.
            ended = multiprocessing.connection.wait([worker.sentinel for worker in self._processes()], CLOSING_SECONDS)
            for worker in self._processes():
                if worker.sentinel in ended:
                    worker.join()
                    if worker.exitcode < 0:
                        raise self._killed(-worker.exitcode) from error
            raise

    def _killed(self, number: int) -> RunError:
        remedy = "lower --num_workers or --batch_size."
        if number == signal.SIGKILL and memory_kills() > self._memory_kills_before:
            return OutOfMemory(f"The system ran out of memory and killed a loader worker. {remedy.capitalize()}")
        cause = f"A loader worker was killed by signal {number} ({signal.strsignal(number)})."
        return RunError(
            cause + f" The system does that when memory runs out; if so, {remedy}" * (number == signal.SIGKILL)
        )

    def _processes(self) -> list[Any]:
        return getattr(self._loader._iterator, "_workers", [])


@contextmanager
def _without_child_signal_handler() -> Iterator[None]:
    """torch would install one for good, which raises at any line. The loader notices a dead worker without it."""
    was_set, signal_handling._SIGCHLD_handler_set = signal_handling._SIGCHLD_handler_set, True
    try:
        yield
    finally:
        signal_handling._SIGCHLD_handler_set = was_set
