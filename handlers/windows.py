"""Log windows: the only moments within an epoch at which the host waits for the device and the other ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor

from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.results.builder import Step, epoch_of
from ignite_bench.results.records import Epoch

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

    The Engine's output is a mapping, with the tensor "loss" if it trains, and "correct" if it has an accuracy. Every
    rank ends up with the mean loss, the sum of the samples, and the times of the rank that was slowest in that window.
    """

    def __init__(
        self,
        device: torch.device,
        count: Callable[[Any], int],
        loader_wait: Callable[[], float] = lambda: 0.0,
    ) -> None:
        """`count` takes a batch. `loader_wait` gives the seconds for which the host has waited for batches so far."""
        self._timer = EpochTimer(device, self._note_samples)
        self._count, self._loader_wait, self._has_accuracy = count, loader_wait, False
        self._unread_losses: list[Tensor] = []
        self._unread_hits: list[Tensor] = []
        self._unread_samples: list[int] = []
        self._window_steps = 1
        self._steps_in_closed_epochs = 0
        self.steps: list[Step] = []
        self.measured_seconds = 0.0
        self.latest = Steps(last_iteration=0, steps=0, seconds=0.0, samples=0, loss=0.0)

    def attach(
        self, engine: Engine, after_window: Callable[[], None] = lambda: None, seconds: float | None = None
    ) -> "LogWindows":
        """`after_window` runs off the clock. `seconds` is a window's length."""
        self._seconds = seconds or WINDOW_SECONDS
        self._timer.attach(engine)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect, after_window)
        return self

    def continue_after(self, steps: Sequence[Step]) -> None:
        """Take over the whole epochs of an earlier process."""
        self.steps, self._steps_in_closed_epochs = list(steps), len(steps)
        self.latest = self.between(0, len(steps))
        self.measured_seconds = self.latest.seconds

    @property
    def has_diverged(self) -> bool:
        return not math.isfinite(self.latest.loss or 0)

    def between(self, start: int, end: int) -> Steps:
        """The steps after iteration `start`, up to and including `end`."""
        part = epoch_of(self.steps[start:end], complete=False)
        return Steps(end, end - start, part["seconds"], int(part["samples"]), part["loss"])

    def close_epoch(self, epoch_length: int) -> Epoch | None:
        """The steps since the last call, whether or not they finish an epoch. None if there are none."""
        steps, self._steps_in_closed_epochs = self.steps[self._steps_in_closed_epochs :], len(self.steps)
        if not steps:
            return None
        accuracy = self._hits / sum(samples for _, samples, _ in steps) if self._has_accuracy else None
        epoch = epoch_of(steps, len(steps) == epoch_length, accuracy)
        if self._backlogs:
            epoch |= {"backlog_seconds": self._backlogs}
        if self._backlogs or self._waited:
            epoch |= {"loader_wait_seconds": self._waited}
        return epoch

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
        start, mean_losses = len(self.steps), [sum(step) / len(step) for step in zip(*losses, strict=True)]
        self.steps += zip(
            max(seconds, key=sum),
            map(sum, zip(*samples, strict=True)),
            mean_losses or [None] * len(samples[0]),
            strict=True,
        )
        self.latest = self.between(start, len(self.steps))
        self.measured_seconds += self.latest.seconds
        # Counted in steps: the host runs ahead of the device, so its own clock cannot tell when the time is up.
        self._window_steps = max(1, round(self._seconds * self.latest.steps / self.latest.seconds))
