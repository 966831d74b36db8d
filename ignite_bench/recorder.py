"""Timing an Engine that the user has built, with the result that one of our own runs would give."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ignite.engine import Engine, Events

from ignite_bench.analysis.draft import now, process_id
from ignite_bench.analysis.statistics import summarise
from ignite_bench.devices import select_device
from ignite_bench.environment import describe_environment
from ignite_bench.handlers.memory import PeakMemory
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.records.config import WARMUP_STEPS, RunConfig
from ignite_bench.records.errors import ConfigError, RunError
from ignite_bench.records.result import Record, RunResult
from ignite_bench.telemetry import Telemetry, telemetry_warnings


def first_tensors_length(batch: Any) -> int:
    """Not of a nested list's: its members may be single images."""
    members = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    for member in members:
        if getattr(member, "shape", None):
            return int(member.shape[0])
    raise ConfigError("Found no tensor in the batch to count samples by. Pass batch_size=, a function of the batch.")


class Recorder:
    """Only watches: the Engine learns exactly what it would without it."""

    def __init__(
        self, engine: Engine, config: RunConfig, labels: Record, batch_size: Callable[[Any], int] | None
    ) -> None:
        self._device = select_device(config.device)
        self._warmup_steps = WARMUP_STEPS[self._device.type] if config.warmup_steps is None else config.warmup_steps
        self._labels, self._count = labels, batch_size or first_tensors_length
        self._watching, self._is_watching = ExitStack(), False
        self._telemetry: Telemetry | None = None
        self._step_samples: list[int] = []
        engine.add_event_handler(Events.STARTED, self._start)
        self._timer = EpochTimer(self._device, self._note_samples).attach(engine)
        engine.add_event_handler(Events.ITERATION_STARTED, self._watch_once_warm)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._stop_watching_at_epoch_end)
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, self._stop_watching)
        engine.add_event_handler(Events.COMPLETED, self._complete)

    def result(self) -> RunResult:
        """Of the Engine's latest run. Under ignite.distributed, every rank must call it."""
        self._finish()
        timed_steps = sum(epoch.steps for epoch in self._timer.epochs)
        if timed_steps <= self._warmup_steps:
            raise RunError(
                f"The Engine has finished no epoch with a step after the {self._warmup_steps} of warm-up. "
                "Run it for longer, or lower warmup_steps."
            )
        seconds, samples = zip(*from_all_ranks((self._timer.step_seconds, self._step_samples)), strict=True)
        epochs: list[Record] = []
        step_seconds: list[float] = []
        end = 0
        for epoch in self._timer.epochs:
            start, end = max(end, self._warmup_steps), end + epoch.steps
            if start < end:
                slowest = max((rank[start:end] for rank in seconds), key=sum)
                step_seconds += slowest
                figures = {"seconds": sum(slowest), "samples": sum(sum(rank[start:end]) for rank in samples)}
                whole = epoch.complete and end - start == epoch.steps
                epochs.append(figures | {"steps": end - start, "complete": whole, "loss": None, "accuracy": None})
        return self._assemble(epochs, step_seconds, sum(sum(rank[: self._timer.epochs[0].steps]) for rank in samples))

    def _assemble(self, epochs: list[Record], step_seconds: list[float], first_epoch_samples: int) -> RunResult:
        peaks = from_all_ranks(self._memory.bytes)
        summary = summarise(epochs, step_seconds, first_epoch_samples) | {"peak_memory_bytes": max(peaks)}
        if not self._timer.epochs[0].complete:  # so the size of an epoch is unknown
            summary |= {"shortened": True, "estimated_full_epoch_seconds": None}
        known = {
            "own_engine": True,
            "device": str(self._device),
            "batch_size": self._step_samples[0],
            "warmup_steps": self._warmup_steps,
        }
        unknown = dict.fromkeys(("synthetic", "num_classes", "train_samples", "test_samples", "fingerprint"))
        gpus = self._telemetry.reports(summary["samples_per_second"]) if self._telemetry else []
        return RunResult(
            status="completed" if self._is_complete else "interrupted",
            started_at=self._started_at,
            process_id=process_id(),
            config=self._labels | known,
            environment=describe_environment(self._device),
            dataset={"name": None} | unknown,
            world_size=len(peaks),
            emulated=False,
            warmup_seconds=float(sum(self._timer.step_seconds[: self._warmup_steps])),
            warnings=telemetry_warnings(gpus),
            telemetry=gpus,
            summary=summary,
            metrics={},
            skipped_steps=0,
            epochs=epochs,
            step_seconds=step_seconds,
            step_losses=[],
        )

    def _start(self) -> None:
        self._finish()
        self._telemetry = Telemetry(self._device)
        self._started_at = now()
        self._memory = PeakMemory(self._device, counts_what_is_held=True)
        self._step_samples = []
        self._is_complete = False

    def _note_samples(self, batch: Any) -> int:
        self._step_samples.append(self._count(batch))
        return self._step_samples[-1]

    def _watch_once_warm(self) -> None:
        if not self._is_watching and len(self._step_samples) >= self._warmup_steps:
            self._is_watching = True
            self._watching.enter_context(self._memory.watch())
            if self._telemetry:
                self._watching.enter_context(self._telemetry.watch())

    def _stop_watching_at_epoch_end(self, engine: Engine) -> None:
        """Before the user's own EPOCH_COMPLETED handlers, which may evaluate."""
        if engine.state.epoch_length and engine.state.iteration % engine.state.epoch_length == 0:
            self._stop_watching()

    def _stop_watching(self) -> None:
        self._is_watching = False
        self._watching.close()

    def _complete(self) -> None:
        self._is_complete = True
        self._finish()

    def _finish(self) -> None:
        self._stop_watching()
        if self._telemetry:
            self._telemetry.close()
