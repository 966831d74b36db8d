"""Timing an Engine that the user has built, with the result that one of our own runs would give."""

from contextlib import ExitStack
from typing import Any

from ignite.engine import Engine, Events

from ignite_bench.common.errors import ConfigError
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.results.records import Status
from ignite_bench.results.result import RunResult
from ignite_bench.runner.watching import Pass, Watch


class Recorder:
    """Only watches: the Engine learns exactly what it would without it."""

    def __init__(self, engine: Engine, watch: Watch) -> None:
        if not isinstance(engine, Engine):
            raise ConfigError(
                f"attach takes an Ignite Engine, not a {type(engine).__name__}. Give it the trainer, and then call "
                "trainer.run(loader). For a plain loop, use ignite_bench.record(loader)."
            )
        self._watch, self._closing = watch, ExitStack()
        self._status: Status = "interrupted"
        self._timer = EpochTimer(watch.device, self._note_samples).attach(engine)
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_STARTED, self._watch_once_warm)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._stop_watching_at_epoch_end)
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, lambda: self._meters.stop())
        engine.add_event_handler(Events.COMPLETED, self._complete)

    def result(self) -> RunResult:
        """Of the Engine's latest run. Under ignite.distributed, every rank must call it."""
        self._closing.close()
        passes, end = [], 0
        for epoch in self._timer.epochs:
            start, end = end, end + epoch.steps
            passes.append(Pass(self._timer.step_seconds[start:end], self._step_samples[start:end], epoch.complete))
        return self._watch.result(passes, self._status)

    def _start(self) -> None:
        self._closing.close()
        self._meters = self._watch.begin()
        self._closing.callback(self._meters.close)
        self._step_samples: list[int] = []
        self._status = "interrupted"

    def _note_samples(self, batch: Any) -> int:
        self._step_samples.append(self._watch.count(batch))
        return self._step_samples[-1]

    def _watch_once_warm(self) -> None:
        if len(self._step_samples) >= self._watch.warmup_steps:
            self._meters.start()

    def _stop_watching_at_epoch_end(self, engine: Engine) -> None:
        """Before the user's own EPOCH_COMPLETED handlers, which may evaluate."""
        if engine.state.epoch_length and engine.state.iteration % engine.state.epoch_length == 0:
            self._meters.stop()

    def _complete(self) -> None:
        self._status = "completed"
        self._closing.close()
