"""Log windows: the only moments within an epoch at which the host waits for the device and the other ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from ignite.engine import Engine, EventEnum, Events

from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import EpochTimer

WINDOW_SECONDS = 1.0


class WindowEvents(EventEnum):
    WINDOW_COMPLETED = "window_completed"


@dataclass(frozen=True)
class Steps:
    """Consecutive steps, of all ranks together."""

    last_iteration: int
    steps: int
    seconds: float
    samples: int
    loss: float


class LogWindows:
    """Leaves each step's loss on the device, and reads them about once a second and at the end of an epoch.

    It then fires WINDOW_COMPLETED, off the clock. Attach it after `timer`, to an Engine whose output is a
    mapping with the tensors "loss" and "y". Every rank ends up with the same figures: the mean loss, the sum of the
    samples, and the times of the rank that was slowest in that window.
    """

    def __init__(self, timer: EpochTimer) -> None:
        self._timer = timer
        self._unread_losses: list[torch.Tensor] = []
        self._unread_samples: list[int] = []
        self._window_steps = 1
        self._step_samples: list[int] = []
        self.step_losses: list[float] = []
        self.step_seconds: list[float] = []
        self.measured_seconds = 0.0
        self.backlog_seconds: float | None = None  # when the latest window closed, on the rank with the least
        self.latest = Steps(last_iteration=0, steps=0, seconds=0.0, samples=0, loss=0.0)

    def attach(self, engine: Engine) -> "LogWindows":
        engine.register_events(*WindowEvents)
        # Ranks start each stretch together, or one's work off the clock would be on the clock of those who wait.
        engine.add_event_handler(Events.EPOCH_STARTED, barrier)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        return self

    def continue_after(self, steps: Sequence[tuple[float, int, float]]) -> None:
        """Take over an earlier process's steps, each as seconds, samples and loss."""
        self.step_seconds, self._step_samples, self.step_losses = map(list, zip(*steps, strict=True))
        self.latest = self.between(0, len(steps))
        self.measured_seconds = self.latest.seconds

    def latest_steps(self) -> list[tuple[float, int, float]]:
        latest = slice(-self.latest.steps, None)
        return list(zip(self.step_seconds[latest], self._step_samples[latest], self.step_losses[latest], strict=True))

    @property
    def mean_step_seconds(self) -> float:
        return self.measured_seconds / len(self.step_losses)

    @property
    def has_diverged(self) -> bool:
        return not math.isfinite(self.latest.loss)

    def between(self, start: int, end: int) -> Steps:
        """The steps after iteration `start`, up to and including `end`."""
        seconds, samples = sum(self.step_seconds[start:end]), sum(self._step_samples[start:end])
        return Steps(end, end - start, seconds, samples, sum(self.step_losses[start:end]) / (end - start))

    def _collect(self, engine: Engine) -> None:
        output, epoch_length = engine.state.output, engine.state.epoch_length
        assert isinstance(output, dict)
        self._unread_losses.append(output["loss"])
        self._unread_samples.append(output["y"].shape[0])
        ends_epoch = epoch_length is not None and engine.state.iteration % epoch_length == 0
        if ends_epoch or len(self._unread_losses) >= self._window_steps:
            with self._timer.paused():
                self._close_window()
                engine.fire_event(WindowEvents.WINDOW_COMPLETED)
                barrier()

    def _close_window(self) -> None:
        start = len(self.step_losses)
        own_seconds = self._timer.step_seconds[-len(self._unread_losses) :]
        own = (
            torch.stack(self._unread_losses).tolist(),
            self._unread_samples,
            own_seconds,
            self._timer.backlog_seconds,
        )
        losses, samples, seconds, backlogs = zip(*from_all_ranks(own), strict=True)
        # The others' GPUs wait for a rank whose host is too slow, which looks like a backlog to them.
        self.backlog_seconds = None if None in backlogs else min(backlogs)
        self._unread_losses, self._unread_samples = [], []
        self.step_losses += [sum(step) / len(step) for step in zip(*losses, strict=True)]
        self._step_samples += map(sum, zip(*samples, strict=True))
        self.step_seconds += max(seconds, key=sum)
        self.latest = self.between(start, len(self.step_losses))
        self.measured_seconds += self.latest.seconds
        # Counted in steps: the host runs ahead of the device, so its own clock cannot tell when a second is up.
        self._window_steps = max(1, round(WINDOW_SECONDS * self.latest.steps / self.latest.seconds))
