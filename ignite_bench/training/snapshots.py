"""Saving all that train steps change, and putting it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import torch

from ignite_bench.common.files import scratch_file
from ignite_bench.machine.torch_state import RandomState
from ignite_bench.training.learner import Learner
from ignite_bench.workloads.workload import Batches

State = dict[str, Any]  # each part's state_dict


class Snapshot:
    """Kept in a file: not on the device, which the model may only just fit, nor on the heap, whose peak would rise."""

    def __init__(self, learner: Learner, file: IO[bytes]) -> None:
        self._parts, self._file = _parts(learner), file
        torch.save(current_state(learner), file)

    def read(self) -> State:
        self._file.seek(0)
        state: State = torch.load(self._file, "cpu", weights_only=True)
        return state

    def restore(self) -> None:
        for name, state in self.read().items():
            self._parts[name].load_state_dict(state)


def current_state(learner: Learner) -> State:
    return {name: part.state_dict() for name, part in _parts(learner).items()}


@contextmanager
def undone(learner: Learner, batches: Batches) -> Iterator[None]:
    """Steps taken within it leave no trace in what is learned."""
    batches.epoch = 0  # not the samples that will be timed, which would then come from the page cache
    with scratch_file() as file:
        snapshot = Snapshot(learner, file)
        yield
        snapshot.restore()
    learner.sync.restart()
    batches.settle()


def _parts(learner: Learner) -> dict[str, Any]:
    return {
        "model": learner.model,
        "optimizer": learner.optimizer,
        "precision": learner.precision,
        "random": RandomState(learner.device),
    }
