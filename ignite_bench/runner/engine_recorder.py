"""What `attach` and `record` share: from the steps of a loop that is the user's own to a result."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, NamedTuple

from ignite.engine import Engine, Events

from ignite_bench.common.errors import ConfigError, RunError
from ignite_bench.handlers.memory import PeakMemory
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.machine.devices import select_device
from ignite_bench.machine.environment import describe_environment
from ignite_bench.options.config import RunConfig
from ignite_bench.options.declarations import WARMUP_STEPS
from ignite_bench.options.kinds import Tags
from ignite_bench.results.builder import ResultBuilder, Step, epoch_of, process_id
from ignite_bench.results.records import Record, Status
from ignite_bench.results.result import RunResult
from ignite_bench.runner.meters import Meters
from ignite_bench.runner.sample_counts import SampleCounter


class RankEpoch(NamedTuple):
    """An epoch on one rank."""

    seconds: Sequence[float]
    samples: Sequence[int]
    complete: bool


class Measurement:
    def __init__(self, config: RunConfig, labels: Record, count: Callable[[Any], int] | None, unit: str) -> None:
        if not callable(count) and (count or unit == "tokens"):
            raise ConfigError(f"Pass batch_size=, a function that counts a batch's {unit}, such as len.")
        self.device = select_device(config.device)
        self.warmup_steps = WARMUP_STEPS[self.device.type] if config.warmup_steps is None else config.warmup_steps
        self._count = count
        self._config = labels | {"own_engine": True, "device": str(self.device), "warmup_steps": self.warmup_steps}
        self._config |= {"tags": config.tags} if config.tags else {}
        self._unit, self._tags = unit, Tags.as_dict(config.tags) or None

    def counter_for(self, loader: object) -> Callable[[Any], int]:
        return self._count or SampleCounter(loader)

    def begin(self) -> Meters:
        self._begun = ResultBuilder(process_id=process_id(), tags=self._tags, unit=self._unit)
        self._meters = Meters(self.device, self._begun.known, PeakMemory(self.device, counts_what_is_held=True))
        return self._meters

    def result(self, passes: Sequence[RankEpoch], status: Status, warmup_steps: int) -> RunResult:
        """Every rank must call it. Time is the slowest rank's, and samples are the sum."""
        everyones = from_all_ranks(list(passes))
        if any(sum(len(each.seconds) for each in own) <= warmup_steps for own in everyones):
            raise RunError(
                f"The loop has finished no epoch with a step after the {warmup_steps} of warm-up. "
                "Run it for longer, or lower warmup_steps."
            )
        result = copy.deepcopy(self._begun)
        for epoch in zip_longest(
            *(_after_warm_up(own, warmup_steps) for own in everyones), fillvalue=RankEpoch([], [], complete=False)
        ):
            if steps := _joined(epoch):
                result.update(steps=steps)
                result.set_epoch(len(result.epochs) + 1, epoch_of(steps, all(each.complete for each in epoch)))
        summary, gpus = self._meters.readings(result.epochs)
        if not passes[0].complete:  # so the size of an epoch is unknown
            summary |= {"shortened": True, "estimated_full_epoch_seconds": None}
        result.update(
            config=self._config | {"batch_size": passes[0].samples[0], "warmup_steps": warmup_steps},
            environment=describe_environment(self.device),
            dataset=dict.fromkeys(("name", "synthetic", "num_classes", "train_samples", "test_samples", "fingerprint")),
            world_size=len(everyones),
            warmup_seconds=float(sum([seconds for each in passes for seconds in each.seconds][:warmup_steps])),
            summary=summary,
            telemetry=gpus,
        )
        return result.build(status, full_epoch_samples=sum(sum(own[0].samples) for own in everyones))


def _after_warm_up(passes: Sequence[RankEpoch], left: int) -> list[RankEpoch]:
    kept = []
    for each in passes:
        kept.append(RankEpoch(each.seconds[left:], each.samples[left:], each.complete and not left))
        left = max(0, left - len(each.seconds))
    return kept


def _joined(ranks: Sequence[RankEpoch]) -> list[Step]:
    """What other ranks did beyond the slowest one's steps counts to its last."""
    slowest = max((each.seconds for each in ranks), key=sum)
    samples = list(map(sum, zip_longest(*(each.samples for each in ranks), fillvalue=0)))
    samples[len(slowest) - 1 :] = [sum(samples[len(slowest) - 1 :])]
    return [(seconds, count, None) for seconds, count in zip(slowest, samples, strict=False)]


class Recorder:
    """Times an Engine. It only watches: the Engine learns exactly what it would without it."""

    def __init__(self, engine: Engine, measurement: Measurement) -> None:
        if not isinstance(engine, Engine):
            raise ConfigError(
                f"attach takes an Ignite Engine, not a {type(engine).__name__}. Give it the trainer, and then call "
                "trainer.run(loader). For a plain loop, use ignite_bench.record(loader)."
            )
        self._measurement, self._closing = measurement, ExitStack()
        self._status: Status = "interrupted"
        self._timer = EpochTimer(measurement.device, self._note_samples).attach(engine)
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
            passes.append(RankEpoch(self._timer.step_seconds[start:end], self._step_samples[start:end], epoch.complete))
        return self._measurement.result(passes, self._status, self._measurement.warmup_steps)

    def _start(self, engine: Engine) -> None:
        self._count = self._measurement.counter_for(engine.state.dataloader)
        self._closing.close()
        self._meters = self._measurement.begin()
        self._closing.callback(self._meters.close)
        self._step_samples: list[int] = []
        self._status = "interrupted"

    def _note_samples(self, batch: Any) -> int:
        self._step_samples.append(self._count(batch))
        return self._step_samples[-1]

    def _watch_once_warm(self) -> None:
        if len(self._step_samples) >= self._measurement.warmup_steps:
            self._meters.start()

    def _stop_watching_at_epoch_end(self, engine: Engine) -> None:
        """Before the user's own EPOCH_COMPLETED handlers, which may evaluate."""
        if engine.state.epoch_length and engine.state.iteration % engine.state.epoch_length == 0:
            self._meters.stop()

    def _complete(self) -> None:
        self._status = "completed"
        self._closing.close()
