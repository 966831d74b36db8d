"""TensorBoard curves, written between log windows and so outside the clock."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import TensorboardLogger

from ignite_bench.handlers.metrics import EpochHistory
from ignite_bench.handlers.windows import LogWindows, WindowEvents


class Board:
    def __init__(self, folder: str, warn: Callable[[Sequence[str]], None]) -> None:
        self._folder, self._warn = Path(folder).expanduser(), warn
        self._logger: TensorboardLogger | None = None
        self._has_failed = False

    def attach(self, engine: Engine, windows: LogWindows, history: EpochHistory) -> None:
        """Attach it after the evaluation."""
        self._windows, self._history = windows, history
        self._first_step = windows.latest.last_iteration + 1
        self._tested_epochs = sum("test" in epoch for epoch in history.epochs)
        engine.add_event_handler(WindowEvents.WINDOW_COMPLETED, self._log_window)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._log_epoch)

    def close(self) -> None:
        self._log_new_test()  # the one that follows training
        if self._logger and not self._has_failed:
            with suppress(OSError):
                self._logger.close()

    def _log_window(self) -> None:
        window = self._windows.latest
        self._log({"train/loss": window.loss, "speed/samples_per_second": window.samples / window.seconds})

    def _log_epoch(self) -> None:
        epoch = self._history.epochs[-1]
        self._log({"train/accuracy": epoch["accuracy"], "speed/epoch_seconds": epoch["seconds"]})
        self._log_new_test()

    def _log_new_test(self) -> None:
        tests = [epoch["test"] for epoch in self._history.epochs if "test" in epoch]
        if len(tests) > self._tested_epochs:
            self._tested_epochs = len(tests)
            self._log({f"test/{name}": tests[-1][name] for name in ("accuracy", "top5", "loss")})

    def _log(self, scalars: Mapping[str, float]) -> None:
        if self._has_failed:
            return
        try:
            # After a restart, purge_step hides the steps that are run again.
            purge_step = self._first_step if self._first_step > 1 else None
            self._logger = self._logger or TensorboardLogger(str(self._folder), purge_step=purge_step)
            for name, value in scalars.items():
                self._logger.writer.add_scalar(name, value, self._windows.latest.last_iteration)
            self._logger.writer.flush()  # or its thread would write during the next steps
        except OSError as error:
            self._has_failed = True
            self._warn([f"TensorBoard logging to {self._folder} stopped: {error.strerror}. Check that disk."])
