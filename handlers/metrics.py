"""Accuracy and loss, accumulated on the device and summed over the ranks."""

import math
from collections.abc import Callable

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, Loss, TopKCategoricalAccuracy
from torch.nn.functional import cross_entropy

from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.handlers.windows import LogWindows, WindowEvents
from ignite_bench.records.result import Record


class Scores:
    """For an Engine whose output is (logits, labels)."""

    def __init__(self, num_classes: int, device: torch.device) -> None:
        self._samples = 0
        self._metrics = {
            "accuracy": Accuracy(device=device),
            "top5": TopKCategoricalAccuracy(k=min(5, num_classes), device=device),
            "loss": Loss(cross_entropy, device=device),
        }

    def attach(self, engine: Engine) -> "Scores":
        for metric in self._metrics.values():
            engine.add_event_handler(Events.ITERATION_COMPLETED, metric.iteration_completed)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._count)
        return self

    def compute(self) -> Record:
        """Every rank must call it, also one whose Engine had nothing to run."""
        samples = sum(from_all_ranks(self._samples))
        scores = {name: metric.compute() if samples else math.nan for name, metric in self._metrics.items()}
        return scores | {"samples": samples}

    def _count(self, engine: Engine) -> None:
        assert isinstance(engine.state.output, tuple)
        self._samples += len(engine.state.output[1])


class EpochHistory:
    """One record per training epoch, finished or not. Attach it after `windows`."""

    def __init__(self, windows: LogWindows, loader_wait_seconds: Callable[[], float] = lambda: 0.0) -> None:
        """`loader_wait_seconds` gives a running total of the host's wait for batches."""
        self._windows, self._loader_wait_seconds = windows, loader_wait_seconds
        self._backlogs: list[float] = []
        self._unread: list[torch.Tensor] = []
        self._hits = 0
        self._recorded_steps = 0
        self.epochs: list[Record] = []

    def attach(self, engine: Engine) -> "EpochHistory":
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._note_hits)
        engine.add_event_handler(WindowEvents.WINDOW_COMPLETED, self._note_backlog)
        engine.add_event_handler(WindowEvents.WINDOW_COMPLETED, self._count_hits)
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, self._record)
        return self

    def continue_after(self, epochs: list[Record]) -> None:
        self.epochs = [dict(epoch) for epoch in epochs]
        self._recorded_steps = sum(epoch["steps"] for epoch in epochs)

    def _start(self) -> None:
        self._backlogs, self._loader_wait_before = [], self._loader_wait_seconds()

    def _note_backlog(self) -> None:
        if self._windows.backlog_seconds is not None:
            self._backlogs.append(self._windows.backlog_seconds)

    def _note_hits(self, engine: Engine) -> None:
        """Two kernels a step, where Ignite's Accuracy takes twice that and a few checks."""
        output = engine.state.output
        assert isinstance(output, dict)
        self._unread.append(output["y_pred"].argmax(1) == output["y"])

    def _count_hits(self) -> None:
        if self._unread:
            self._hits += int(torch.cat(self._unread).sum())
            self._unread = []

    def _record(self, engine: Engine) -> None:
        start, self._recorded_steps = self._recorded_steps, self._windows.latest.last_iteration
        if start == self._recorded_steps:
            return  # stopped between two epochs
        self._count_hits()
        epoch = self._windows.between(start, self._recorded_steps)
        self.epochs.append(
            {
                "seconds": epoch.seconds,
                "steps": epoch.steps,
                "samples": epoch.samples,
                "complete": epoch.steps == engine.state.epoch_length,
                "loss": epoch.loss,
                "accuracy": sum(from_all_ranks(self._hits)) / epoch.samples,
            }
        )
        self._hits = 0
        if self._backlogs:
            waits = from_all_ranks(self._loader_wait_seconds() - self._loader_wait_before)
            self.epochs[-1] |= {"backlog_seconds": self._backlogs, "loader_wait_seconds": max(waits)}
