"""Timing an Engine that the user has built, with the result that one of our own runs would give."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ignite.engine import Engine, Events

from ignite_bench.common.errors import ConfigError, RunError
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.machine.devices import select_device
from ignite_bench.machine.environment import describe_environment
from ignite_bench.options.config import RunConfig
from ignite_bench.options.declarations import WARMUP_STEPS
from ignite_bench.results.builder import ResultBuilder, epoch_of, process_id
from ignite_bench.results.records import Record, Status
from ignite_bench.results.result import RunResult
from ignite_bench.runner.meters import Meters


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
        if not isinstance(engine, Engine):
            raise ConfigError(
                f"attach takes an Ignite Engine, not a {type(engine).__name__}. Give it the trainer, and then call "
                "trainer.run(loader)."
            )
        self._device = select_device(config.device)
        self._warmup_steps = WARMUP_STEPS[self._device.type] if config.warmup_steps is None else config.warmup_steps
        self._config = labels | {"own_engine": True, "device": str(self._device), "warmup_steps": self._warmup_steps}
        self._count = batch_size or first_tensors_length
        self._closing = ExitStack()
        self._timer = EpochTimer(self._device, self._note_samples).attach(engine)
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_STARTED, self._watch_once_warm)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._stop_watching_at_epoch_end)
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, lambda: self._meters.stop())
        engine.add_event_handler(Events.COMPLETED, self._complete)

    def result(self) -> RunResult:
        """Of the Engine's latest run. Under ignite.distributed, every rank must call it."""
        self._closing.close()
        timed = self._timer.epochs
        if sum(epoch.steps for epoch in timed) <= self._warmup_steps:
            raise RunError(
                f"The Engine has finished no epoch with a step after the {self._warmup_steps} of warm-up. "
                "Run it for longer, or lower warmup_steps."
            )
        seconds, samples_by_rank = zip(*from_all_ranks((self._timer.step_seconds, self._step_samples)), strict=True)
        samples, result, end = list(map(sum, zip(*samples_by_rank, strict=False))), copy.deepcopy(self._begun), 0
        for epoch in timed:
            start, end = max(end, self._warmup_steps), end + epoch.steps
            if start < end:
                slowest = max((rank[start:end] for rank in seconds), key=sum)
                steps = [(time, count, None) for time, count in zip(slowest, samples[start:end], strict=False)]
                result.update(steps=steps)
                result.set_epoch(len(result.epochs) + 1, epoch_of(steps, epoch.complete and len(steps) == epoch.steps))
        summary, gpus = self._meters.readings(result.epochs)
        if not timed[0].complete:  # so the size of an epoch is unknown
            summary |= {"shortened": True, "estimated_full_epoch_seconds": None}
        result.update(
            config=self._config | {"batch_size": self._step_samples[0]},
            environment=describe_environment(self._device),
            dataset=dict.fromkeys(("name", "synthetic", "num_classes", "train_samples", "test_samples", "fingerprint")),
            world_size=len(seconds),
            warmup_seconds=float(sum(self._timer.step_seconds[: self._warmup_steps])),
            summary=summary,
            telemetry=gpus,
        )
        return result.build(self._status, full_epoch_samples=sum(samples[: timed[0].steps]))

    def _start(self) -> None:
        self._closing.close()
        self._begun = ResultBuilder(process_id=process_id())
        self._meters = Meters(self._device, self._begun.known, counts_what_is_held=True)
        self._closing.callback(self._meters.close)
        self._step_samples: list[int] = []
        self._status: Status = "interrupted"

    def _note_samples(self, batch: Any) -> int:
        self._step_samples.append(self._count(batch))
        return self._step_samples[-1]

    def _watch_once_warm(self) -> None:
        if len(self._step_samples) >= self._warmup_steps:
            self._meters.start()

    def _stop_watching_at_epoch_end(self, engine: Engine) -> None:
        """Before the user's own EPOCH_COMPLETED handlers, which may evaluate."""
        if engine.state.epoch_length and engine.state.iteration % engine.state.epoch_length == 0:
            self._meters.stop()

    def _complete(self) -> None:
        self._status = "completed"
        self._closing.close()
