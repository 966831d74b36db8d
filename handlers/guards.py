"""Reasons to stop early. They are checked when a log window or an epoch closes, so they add no synchronisation."""

from ignite.engine import Engine, Events

from ignite_bench.analysis.statistics import reaches
from ignite_bench.handlers.metrics import EpochHistory
from ignite_bench.handlers.windows import LogWindows, WindowEvents


def stop_on_divergence(engine: Engine, windows: LogWindows) -> None:
    @engine.on(WindowEvents.WINDOW_COMPLETED)
    def check() -> None:
        if windows.has_diverged:
            engine.terminate()


def stop_at_accuracy(engine: Engine, history: EpochHistory, accuracy: float) -> None:
    """Call it after attaching the evaluation."""

    @engine.on(Events.EPOCH_COMPLETED)
    def check() -> None:
        if reaches(history.epochs[-1], accuracy):
            engine.terminate()


def stop_after(engine: Engine, windows: LogWindows, seconds: float) -> None:
    @engine.on(WindowEvents.WINDOW_COMPLETED)
    def check() -> None:
        if windows.measured_seconds >= seconds:
            engine.terminate()
