"""Progress on standard error: a bar where someone is watching, a few plain lines in a log."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType

from ignite.engine import Engine, Events
from ignite.handlers import ProgressBar
from tqdm import TqdmWarning

from ignite_bench.analysis import units
from ignite_bench.handlers.metrics import EpochHistory
from ignite_bench.handlers.windows import WINDOW_SECONDS, LogWindows, WindowEvents
from ignite_bench.records.console import show

LONG_RUN_SECONDS = 120
PLAIN_LINE_SECONDS = 60


class Progress:
    """Use it as a context, so that an error does not leave a bar open. `caveats` stand beside every figure."""

    def __init__(self, quiet: bool, caveats: Sequence[str] = ()) -> None:
        self._quiet = quiet
        self._caveats = units.bracketed(caveats)
        self._bar = _new_bar() if not quiet and _is_watched() else None
        self._has_forecast = False

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close_bar()

    def say(self, message: str) -> None:
        if self._bar is not None:
            with suppress(OSError):  # the terminal is gone
                self._bar.log_message(message)
        elif not self._quiet:
            show(message, sys.stderr)

    def warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            self.say(f"Warning: {warning}")

    def attach(
        self, engine: Engine, windows: LogWindows, history: EpochHistory, max_time: float | None, log_every: int | None
    ) -> None:
        self._windows, self._history, self._max_time = windows, history, max_time
        self._logged_steps, self._last_line_seconds = windows.latest.last_iteration, windows.measured_seconds
        engine.add_event_handler(WindowEvents.WINDOW_COMPLETED, self._forecast)
        if log_every:
            engine.add_event_handler(WindowEvents.WINDOW_COMPLETED, lambda: self._log_steps(log_every))
            engine.add_event_handler(Events.COMPLETED, self._log_last_steps)
        elif self._bar is None:
            engine.add_event_handler(WindowEvents.WINDOW_COMPLETED, self._say_step)
        if self._bar is not None:
            # The bar gets finished text: given a tensor, it would call .item() on it.
            self._bar.attach(
                engine,
                output_transform=lambda _: self._figures(engine),
                event_name=Events.ITERATION_COMPLETED(event_filter=lambda _, n: n == windows.latest.last_iteration),
            )
            engine.add_event_handler(Events.TERMINATE, self._close_bar)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._say_epoch)

    def _close_bar(self) -> None:
        if self._bar is not None and self._bar.pbar is not None:
            self._bar.pbar.close()

    def _seconds_left(self, engine: Engine) -> float:
        steps_left = (engine.state.max_epochs or 0) * (engine.state.epoch_length or 0) - engine.state.iteration
        seconds = steps_left * self._windows.mean_step_seconds
        if self._max_time is not None:
            seconds = min(seconds, self._max_time - self._windows.measured_seconds)
        return max(seconds, 0.0)

    def _figures(self, engine: Engine) -> dict[str, str]:
        window = self._windows.latest
        return {
            "loss": f"{window.loss:.3f}",
            "speed": units.rate(window.samples / window.seconds),
            "ETA": units.rough_duration(self._seconds_left(engine)) + self._caveats,
        }

    def _forecast(self, engine: Engine) -> None:
        if self._has_forecast or self._windows.measured_seconds < WINDOW_SECONDS:
            return
        self._has_forecast = True
        if (seconds := self._seconds_left(engine)) >= LONG_RUN_SECONDS:
            self.say(
                f"Training will take about {units.rough_duration(seconds)}. "
                "To shorten it, use --max_epochs N, --epoch_length STEPS or --max_time SECONDS."
            )

    def _say_step(self, engine: Engine) -> None:
        state = engine.state
        step = state.iteration % (state.epoch_length or 1)
        if step and self._windows.measured_seconds - self._last_line_seconds >= PLAIN_LINE_SECONDS:
            self._last_line_seconds = self._windows.measured_seconds
            figures = "loss {loss}, {speed}, ETA {ETA}".format_map(self._figures(engine))
            self.say(f"Epoch {state.epoch}/{state.max_epochs}, step {step}/{state.epoch_length}: {figures}")

    def _log_steps(self, length: int) -> None:
        """From the steps that are already read, so that a short `length` adds no wait for the device."""
        while self._logged_steps + length <= self._windows.latest.last_iteration:
            start, self._logged_steps = self._logged_steps, self._logged_steps + length
            steps = self._windows.between(start, self._logged_steps)
            self.say(
                f"Steps {start + 1}-{self._logged_steps}: {units.duration(steps.seconds / length)} a step, "
                f"{units.rate(steps.samples / steps.seconds)}, loss {steps.loss:.3f}{self._caveats}"
            )

    def _log_last_steps(self) -> None:
        if remaining := self._windows.latest.last_iteration - self._logged_steps:
            self._log_steps(remaining)

    def _say_epoch(self, engine: Engine) -> None:
        self._last_line_seconds = self._windows.measured_seconds
        epoch = self._history.epochs[-1]
        figures = [
            units.duration(epoch["seconds"]),
            units.rate(epoch["samples"] / epoch["seconds"]),
            f"loss {epoch['loss']:.3f}",
            f"accuracy {epoch['accuracy']:.2%}",
        ]
        if "test" in epoch:
            figures.append(f"test accuracy {epoch['test']['accuracy']:.2%}")
        self.say(f"Epoch {engine.state.epoch}/{engine.state.max_epochs}: {', '.join(figures)}{self._caveats}")


def _is_watched() -> bool:
    return bool(sys.stderr) and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))


def _new_bar() -> ProgressBar:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TqdmWarning)  # about Ignite's use of tqdm.autonotebook
        return ProgressBar(bar_format="{desc}{n_fmt}/{total_fmt} |{bar}|{postfix}", file=sys.stderr)
