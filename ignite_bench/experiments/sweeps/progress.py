"""A line for each run of a sweep, with the time that the rest will take."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ignite_bench.common import units
from ignite_bench.common.text import printable, show
from ignite_bench.experiments.sweeps.plan import PlannedRun, Sweep
from ignite_bench.results.labels import caveats_of, unit_of
from ignite_bench.results.result import RunResult


class SweepProgress:
    def __init__(self, sweep: Sweep, done: int, pending: Sequence[PlannedRun]) -> None:
        """`pending` are the runs that are planned from the start. A sweep with a budget may do fewer or more."""
        self._quiet, self._is_open_ended = sweep.shared.quiet, sweep.budget is not None
        self._done, self._total, self._pending = done, done + len(pending), list(pending)
        self._seconds: dict[int, list[float]] = {}  # by position, as settings take different times

    def say(self, text: str) -> None:
        if not self._quiet:
            show(printable(text), sys.stderr)

    def warn(self, text: str) -> None:
        """Also under --quiet."""
        show("\n".join(map(printable, f"Warning: {text}".splitlines())), sys.stderr)

    def announce(self, folder: Path | None) -> None:
        runs = (
            "Repeating until the budget is spent or the answer is there"
            if self._is_open_ended
            else units.count(self._total, "run")
        )
        self.say(
            runs + (f", into {folder}" if folder else "") + (f"; {self._done} are already there" if self._done else "")
        )

    def start(self, runs: Sequence[PlannedRun]) -> None:
        self._started = time.monotonic()
        numbers = f"Run {self._done + 1}" if len(runs) == 1 else f"Runs {self._done + 1}-{self._done + len(runs)}"
        total = "" if self._is_open_ended else f"/{self._total}"
        words = (
            ", ".join(filter(None, (runs[0].label, f"seed {runs[0].config.seed}")))
            if len(runs) == 1
            else "taking turns"
        )
        self.say(f"{numbers}{total}: {words}")

    def finish(self, runs: Sequence[PlannedRun], results: Sequence[RunResult]) -> None:
        self._done, self._pending = self._done + len(runs), [run for run in self._pending if run not in runs]
        for run in runs:
            self._seconds.setdefault(run.tag["position"], []).append((time.monotonic() - self._started) / len(runs))
        means = {position: fmean(seconds) for position, seconds in self._seconds.items()}
        left = sum(means.get(run.tag["position"], fmean(means.values())) for run in self._pending)
        lines = [
            f"  {run.label + ': ' if len(runs) > 1 else ''}{outcome_words(result)}"
            for run, result in zip(runs, results, strict=True)
        ]
        if left and not self._is_open_ended:
            lines[-1] += f"; ETA {units.rough_duration(left)}"
        for line in lines:
            self.say(line)


def outcome_words(result: RunResult) -> str:
    if result.status == "completed":
        return units.rate(result.summary["samples_per_second"] or 0, unit_of(result)) + units.bracketed(
            caveats_of(result)
        )
    if (
        result.status == "out_of_memory" or not result.error
    ):  # the batch that its error suggests may be one that has just failed
        return result.status
    return f"{result.status}: {str(result.error).splitlines()[0].rstrip('.')}"
