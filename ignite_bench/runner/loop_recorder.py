"""Timing a plain `for` loop, by standing between it and its loader."""

import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch.distributed

from ignite_bench.common.errors import ConfigError, RunError
from ignite_bench.common.units import whole
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.handlers.timers import DeviceTimer
from ignite_bench.results.records import Status
from ignite_bench.results.result import RunResult
from ignite_bench.runner.engine_recorder import Measurement, RankEpoch


@dataclass
class _Epoch:
    """One pass over the loader. The timer's steps are the wait for a batch and the loop's body, in turn."""

    timer: DeviceTimer
    samples: list[int] = field(default_factory=list)  # of the steps whose body has finished
    is_complete: bool = False

    def waits_and_bodies(self) -> tuple[list[float], list[float]]:
        marks, end = self.timer.step_seconds, 2 * len(self.samples)
        waits = marks[:end:2]
        if self.is_complete and waits:  # the loader's ending takes time too
            waits[-1] += marks[end]
        return waits, marks[1:end:2]


class LoopRecorder:
    """Iterate over it in place of the loader, whose length and attributes it has too."""

    def __init__(self, loader: Iterable[Any], measurement: Measurement) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise ConfigError(
                f"record takes what your loop iterates over, not a {type(loader).__name__}. For an Engine, use attach."
            )
        self._loader, self._measurement, self._meters = loader, measurement, measurement.begin()
        weakref.finalize(self, self._meters.close)
        self._epochs: list[_Epoch] = []
        self._steps, self._loader_failed = 0, False

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        """After `break` or an error, nothing tells whether the last batch was trained on, so it is left out."""
        self._end_epoch()
        self._start_meters_if_warm()
        self._epochs.append(epoch := _Epoch(DeviceTimer(self._measurement.device)))
        mark, count, warmup_steps = epoch.timer.step, self._measurement.count, self._measurement.warmup_steps
        self._loader_failed = False
        try:
            for batch in self._loader:
                mark()
                samples = whole(count(batch))  # before the body, which may change the batch
                yield batch
                del batch  # or the last one would be held while the next is loaded
                if not epoch.timer.running:  # another pass has come between, as with next(iter(recorder))
                    epoch.timer.resume()
                mark()
                epoch.samples.append(samples)
                self._steps += 1
                if self._steps == warmup_steps:
                    with self.paused():
                        pass
            mark()
            epoch.is_complete = True
        except (Exception, KeyboardInterrupt):
            self._loader_failed = True
            raise
        finally:
            epoch.timer.pause()
            if epoch is self._epochs[-1]:
                self._meters.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep work within the loop, such as evaluation or saving, off the clock and out of the peak memory."""
        was_running = bool(self._epochs) and self._epochs[-1].timer.running
        self._end_epoch()
        try:
            yield
        finally:
            if was_running:
                self._start_meters_if_warm()
                self._epochs[-1].timer.resume()

    def result(self) -> RunResult:
        """Of every pass so far. Under torchrun, every rank must call it, before the process group is destroyed."""
        if int(os.environ.get("WORLD_SIZE") or 1) > 1 and not torch.distributed.is_initialized():
            raise RunError("result() needs the other ranks. Call it on every rank, before destroy_process_group().")
        with self.paused():
            epochs = [(epoch, *epoch.waits_and_bodies()) for epoch in self._epochs if epoch.samples]
            passes = [
                RankEpoch(list(map(sum, zip(waits, bodies, strict=True))), epoch.samples, epoch.is_complete)
                for epoch, waits, bodies in epochs
            ]
            waits = [wait for _, some, _ in epochs for wait in some][self._measurement.warmup_steps :]
            was_cut = self._loader_failed or (
                sys.exc_info()[1] is not None and not (epochs and epochs[-1][0].is_complete)
            )
            cuts, mean_waits = zip(*from_all_ranks((was_cut, fmean(waits or [0]))), strict=True)
            status: Status = "interrupted" if any(cuts) else "completed"
            result = self._measurement.result(passes, status)
            data = min(fmean(mean_waits), step := fmean(result.step_seconds))
            result.phases = {"data": data, "step": step - data}
            return from_all_ranks(result)[0]

    def _end_epoch(self) -> None:
        if self._epochs:
            self._epochs[-1].timer.pause()
        self._meters.stop()

    def _start_meters_if_warm(self) -> None:
        if self._steps >= self._measurement.warmup_steps:
            self._meters.start()
