"""Progress on standard error: a bar where someone is watching, a few plain lines in a log."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ignite.engine import Engine, Events, State
from ignite.handlers import ProgressBar
from tqdm import TqdmWarning

from ignite_bench.common import units
from ignite_bench.common.text import show
from ignite_bench.handlers.windows import WINDOW_SECONDS, LogWindows
from ignite_bench.results.records import Epoch, Notice

LONG_RUN_SECONDS = 120
PLAIN_LINE_SECONDS = 60


class Progress:
    """Draws only when it is told to, which the caller does off the clock. `caveats` stand beside every figure."""

    def __init__(self, quiet: bool, caveats: Sequence[str] = (), unit: str = "images") -> None:
        self._quiet, self._unit = quiet, unit
        self._caveats = units.bracketed(caveats)
        self._bar = _new_bar() if not quiet and _is_watched() else None
        # Ignite's bar draws on ITERATION_COMPLETED, which for the trainer is on the clock. So it gets its own Engine.
        self._display = Engine(lambda engine, batch: None)
        self._has_forecast = False

    def say(self, message: str) -> None:
        if self._bar is not None:
            with suppress(OSError):  # the terminal is gone
                self._bar.log_message(message)
        elif not self._quiet:
            show(message, sys.stderr)

    def warn(self, notices: Iterable[Notice]) -> None:
        for each in notices:
            self.say(f"Warning: {each['text']}")

    def follow(self, state: State, windows: LogWindows, max_time: float | None, log_every: int | None) -> None:
        self._state = self._display.state = state
        self._windows, self._max_time, self._log_every = windows, max_time, log_every
        self._logged_steps, self._last_line_seconds = windows.latest.last_iteration, windows.measured_seconds
        if self._bar is not None:
            # The bar gets finished text: given a tensor, it would call .item() on it.
            self._bar.attach(self._display, output_transform=lambda _: self._figures())

    def show_window(self) -> None:
        self._forecast()
        if self._log_every:
            self._log_steps(self._log_every)
        elif self._bar is None:
            self._say_step()
        self._display.fire_event(Events.ITERATION_COMPLETED)

    def show_epoch(self, epoch: Epoch) -> None:
        self.close()
        self._last_line_seconds = self._windows.measured_seconds
        figures = [units.duration(epoch["seconds"]), units.rate(epoch["samples"] / epoch["seconds"], self._unit)]
        figures += _loss_words(epoch["loss"])
        accuracies = {"accuracy": epoch["accuracy"], "test accuracy": (epoch.get("test") or {}).get("accuracy")}
        figures += [f"{name} {value:.2%}" for name, value in accuracies.items() if value is not None]
        self.say(f"Epoch {self._state.epoch}/{self._state.max_epochs}: {', '.join(figures)}{self._caveats}")

    def show_end(self) -> None:
        self.close()
        if self._log_every and (remaining := self._windows.latest.last_iteration - self._logged_steps):
            self._log_steps(remaining)

    def close(self) -> None:
        """Ends the bar of this epoch."""
        self._display.fire_event(Events.EPOCH_COMPLETED)

    def _seconds_left(self) -> float:
        steps_left = (self._state.max_epochs or 0) * (self._state.epoch_length or 0) - self._state.iteration
        seconds = steps_left * self._windows.measured_seconds / len(self._windows.steps)
        if self._max_time is not None:
            seconds = min(seconds, self._max_time - self._windows.measured_seconds)
        return max(seconds, 0.0)

    def _figures(self) -> dict[str, str]:
        window = self._windows.latest
        return {
            **({} if window.loss is None else {"loss": f"{window.loss:.3f}"}),
            "speed": units.rate(window.samples / window.seconds, self._unit),
            "ETA": units.rough_duration(self._seconds_left()) + self._caveats,
        }

    def _forecast(self) -> None:
        if self._has_forecast or self._windows.measured_seconds < WINDOW_SECONDS:
            return
        self._has_forecast = True
        if (seconds := self._seconds_left()) >= LONG_RUN_SECONDS:
            self.say(
                f"Training will take about {units.rough_duration(seconds)}. "
                "To shorten it, use --max_epochs N, --epoch_length STEPS or --max_time SECONDS."
            )

    def _say_step(self) -> None:
        state = self._state
        step = state.iteration % (state.epoch_length or 1)
        if step and self._windows.measured_seconds - self._last_line_seconds >= PLAIN_LINE_SECONDS:
            self._last_line_seconds = self._windows.measured_seconds
            speed = "{speed}, ETA {ETA}".format_map(self._figures())
            figures = ", ".join([*_loss_words(self._windows.latest.loss), speed])
            self.say(f"Epoch {state.epoch}/{state.max_epochs}, step {step}/{state.epoch_length}: {figures}")

    def _log_steps(self, length: int) -> None:
        """From the steps that are already read, so that a short `length` adds no wait for the device."""
        while self._logged_steps + length <= self._windows.latest.last_iteration:
            start, self._logged_steps = self._logged_steps, self._logged_steps + length
            steps = self._windows.between(start, self._logged_steps)
            figures = [
                f"{units.duration(steps.seconds / length)} a step",
                units.rate(steps.samples / steps.seconds, self._unit),
            ]
            self.say(
                f"Steps {start + 1}-{self._logged_steps}: {', '.join(figures + _loss_words(steps.loss))}{self._caveats}"
            )


def _loss_words(loss: float | None) -> list[str]:
    return [] if loss is None else [f"loss {loss:.3f}"]


def _is_watched() -> bool:
    return bool(sys.stderr) and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))


def _new_bar() -> ProgressBar:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TqdmWarning)  # about Ignite's use of tqdm.autonotebook
        return ProgressBar(bar_format="{desc}{n_fmt}/{total_fmt} |{bar}|{postfix}", file=sys.stderr)
