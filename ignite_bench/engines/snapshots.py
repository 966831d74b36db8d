"""Saving all that train steps change, and putting it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import torch

from ignite_bench.data.loader import Loader
from ignite_bench.engines.learner import Learner
from ignite_bench.records.files import scratch_file
from ignite_bench.torch_state import RandomState

State = dict[str, Any]  # each part's state_dict


class Snapshot:
    """Kept in a file: not on the device, which the model may only just fit, nor on the heap, whose peak would rise."""

    def __init__(self, learner: Learner, device: torch.device, file: IO[bytes]) -> None:
        self._parts, self._file = _parts(learner, device), file
        torch.save(current_state(learner, device), file)

    def read(self) -> State:
        self._file.seek(0)
        state: State = torch.load(self._file, "cpu", weights_only=True)
        return state

    def restore(self) -> None:
        for name, state in self.read().items():
            self._parts[name].load_state_dict(state)


def current_state(learner: Learner, device: torch.device) -> State:
    return {name: part.state_dict() for name, part in _parts(learner, device).items()}


@contextmanager
def undone(learner: Learner, loader: Loader, device: torch.device) -> Iterator[None]:
    """Steps taken within it leave no trace in what is learned."""
    loader.epoch = 0  # not the images that will be timed, which would then come from the page cache
    with scratch_file() as file:
        snapshot = Snapshot(learner, device, file)
        yield
        snapshot.restore()
    learner.sync.restart()
    loader.pipeline.settle()


def _parts(learner: Learner, device: torch.device) -> dict[str, Any]:
    return {
        "model": learner.model,
        "optimizer": learner.optimizer,
        "precision": learner.precision,
        "random": RandomState(device),
    }
