"""The calls that only CUDA has. All else about --cuda_graph runs on any device, and is tested on a CPU."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. A whole run uses this one, as DDP must be built on it too."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield


class Graph(Generic[T]):
    """Records the kernels of `function` without running them. Each replay runs them and overwrites `outputs`."""

    def __init__(self, function: Callable[[], T], shares_memory_with: "Graph[T] | None" = None) -> None:
        gc.collect()  # freeing an earlier graph in the middle of a capture would break it
        self._graph = torch.cuda.CUDAGraph()
        pool = shares_memory_with._graph.pool() if shares_memory_with else None
        # thread_local, as other threads go on calling CUDA: the loader's to pin memory, and NCCL's watchdog.
        capture = torch.cuda.graph(self._graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local")
        with capture, _host_reads_refused():
            self.outputs = function()

    def replay(self) -> None:
        self._graph.replay()

    def release(self) -> None:
        torch.cuda.synchronize()
        self._graph.reset()


@contextmanager
def _host_reads_refused() -> Iterator[None]:
    """Raise before the read reaches CUDA, which would abort the capture with an error that names no cause."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it calls itself a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
