"""A line for each run of a sweep, with the time that the rest will take."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ignite_bench.common import units
from ignite_bench.common.console import show
from ignite_bench.common.text import printable
from ignite_bench.experiments.sweeps.plan import PlannedRun
from ignite_bench.results.labels import caveats_of
from ignite_bench.results.result import RunResult


class SweepProgress:
    def __init__(self, quiet: bool, total: int, pending: Sequence[PlannedRun]) -> None:
        self._quiet, self._total, self._pending = quiet, total, list(pending)
        self._seconds: dict[int, list[float]] = {}  # by position, as settings take different times

    def say(self, text: str) -> None:
        if not self._quiet:
            show(printable(text), sys.stderr)

    def announce(self, folder: Path | None) -> None:
        done, runs = self._total - len(self._pending), units.count(self._total, "run")
        if not self._pending:
            self.say(f"{folder} already holds all {runs}, so nothing is measured now. --overwrite measures again.")
        else:
            self.say(runs + (f", into {folder}" if folder else "") + (f"; {done} are already there" if done else ""))

    def start(self, run: PlannedRun) -> None:
        self._started = time.monotonic()
        words = ", ".join(filter(None, (run.label, f"seed {run.config.seed}")))
        self.say(f"Run {self._total - len(self._pending) + 1}/{self._total}: {words}")

    def finish(self, result: RunResult) -> None:
        self._seconds.setdefault(self._pending.pop(0).tag["position"], []).append(time.monotonic() - self._started)
        means = {position: fmean(seconds) for position, seconds in self._seconds.items()}
        left = sum(means.get(run.tag["position"], fmean(means.values())) for run in self._pending)
        if result.status == "completed":
            text = units.rate(result.summary["samples_per_second"] or 0) + units.bracketed(caveats_of(result))
        else:
            text = f"{result.status}: {str(result.error).splitlines()[0].rstrip('.')}"
        self.say(f"  {text}" + (f"; ETA {units.rough_duration(left)}" if self._pending else ""))
