"""Log windows: the only moments within an epoch at which the host waits for the device and the other ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor

from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.results.builder import ResultBuilder, Step, epoch_of
from ignite_bench.results.recorder import RankSteps, StepRecorder
from ignite_bench.results.records import Record

WINDOW_SECONDS = 1.0


@dataclass(frozen=True)
class Steps:
    """Consecutive steps, of all ranks together."""

    last_iteration: int
    steps: int
    seconds: float
    samples: int
    loss: float | None


class LogWindows:
    """Times an Engine, leaves each step's loss on the device, and reads them about once a second and at an epoch's end.

    The Engine's output is a mapping, with the tensor "loss" if it trains, and "correct" if it has an accuracy. Each
    rank hands the window's steps of all ranks to its recorder.
    """

    def __init__(
        self,
        device: torch.device,
        count: Callable[[Any], int],
        loader_wait: Callable[[], float] = lambda: 0.0,
        recorder: StepRecorder | None = None,
    ) -> None:
        """`count` takes a batch. `loader_wait` gives the seconds for which the host has waited for batches so far."""
        self._timer = EpochTimer(device, self._note_samples)
        self._count, self._loader_wait, self._has_accuracy = count, loader_wait, False
        self._unread_losses: list[Tensor] = []
        self._unread_hits: list[Tensor] = []
        self._unread_samples: list[int] = []
        self._window_steps = 1
        self._recorder = recorder or StepRecorder(ResultBuilder())
        # A resumed run has the steps of an earlier process.
        self.latest = self.between(0, len(self.steps)) if self.steps else Steps(0, 0, 0.0, 0, 0.0)
        self.measured_seconds = self.latest.seconds

    def attach(
        self, engine: Engine, after_window: Callable[[], None] = lambda: None, seconds: float | None = None
    ) -> "LogWindows":
        """`after_window` runs off the clock. `seconds` is a window's length."""
        self._seconds = seconds or WINDOW_SECONDS
        self._timer.attach(engine)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect, after_window)
        return self

    @property
    def steps(self) -> list[Step]:
        return self._recorder.result.steps

    @property
    def has_diverged(self) -> bool:
        return not math.isfinite(self.latest.loss or 0)

    def between(self, start: int, end: int) -> Steps:
        """The steps after iteration `start`, up to and including `end`."""
        part = epoch_of(self.steps[start:end], complete=False)
        return Steps(end, end - start, part["seconds"], int(part["samples"]), part["loss"])

    def epoch_figures(self) -> Record:
        """What the epoch's record holds besides its steps."""
        figures: Record = {}
        if self._has_accuracy:
            figures["accuracy"] = self._hits / sum(samples for _, samples, _ in self._recorder.open_steps)
        if self._backlogs:
            figures["backlog_seconds"] = self._backlogs
        if self._backlogs or self._waited:
            figures["loader_wait_seconds"] = self._waited
        return figures

    def _start_epoch(self) -> None:
        self._hits, self._waited, self._waited_before = 0, 0.0, self._loader_wait()
        self._backlogs: list[float] = []

    def _note_samples(self, batch: Any) -> int:
        self._unread_samples.append(self._count(batch))
        return self._unread_samples[-1]

    def _collect(self, engine: Engine, after_window: Callable[[], None]) -> None:
        output, epoch_length = engine.state.output, engine.state.epoch_length
        assert isinstance(output, dict)
        if "loss" in output:
            self._unread_losses.append(output["loss"])
        if "correct" in output:
            self._has_accuracy = True
            self._unread_hits.append(output["correct"])
        ends_epoch = epoch_length is not None and engine.state.iteration % epoch_length == 0
        if ends_epoch or len(self._unread_samples) >= self._window_steps:
            with self._timer.paused():
                self._close_window()
                after_window()
                barrier()  # or one rank's work off the clock would be on the clock of those who wait

    def _close_window(self) -> None:
        own = (
            self._timer.step_seconds[-len(self._unread_samples) :],
            self._unread_samples,
            torch.stack(self._unread_losses).tolist() if self._unread_losses else [],
            int(torch.cat(self._unread_hits).sum()) if self._unread_hits else 0,
            self._timer.backlog_seconds,
            self._loader_wait() - self._waited_before,
        )
        self._unread_losses, self._unread_hits, self._unread_samples = [], [], []
        seconds, samples, losses, hits, backlogs, waits = zip(*from_all_ranks(own), strict=True)
        self._hits, self._waited = self._hits + sum(hits), max(waits)
        if None not in backlogs:
            # The least: the others' GPUs wait for a rank whose host is too slow, which looks like a backlog to them.
            self._backlogs.append(min(backlogs))
        start = len(self.steps)
        self._recorder.add_steps(list(map(RankSteps, seconds, samples, losses)))
        self.latest = self.between(start, len(self.steps))
        self.measured_seconds += self.latest.seconds
        # Counted in steps: the host runs ahead of the device, so its own clock cannot tell when the time is up.
        self._window_steps = max(1, round(self._seconds * self.latest.steps / self.latest.seconds))
