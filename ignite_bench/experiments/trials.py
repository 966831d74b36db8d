"""The one way to run a setting among many: in a fresh process, in rounds. Importing it does not import torch."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from ignite_bench.common.errors import Interrupted, RunError
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.options.config import RunConfig
from ignite_bench.results.records import Notice, Record, SweepPlace
from ignite_bench.results.result import RunResult

if TYPE_CHECKING:
    from ignite_bench.launch.interpreters import Interpreter

T = TypeVar("T")

FEWEST_SEQUENTIAL_REPEATS = 3  # intervals.SEQUENTIAL_LEVEL is calibrated for it


def in_turn(settings: Iterable[T], rounds: int) -> Iterator[tuple[int, T]]:
    """Every other round goes backwards, so that a steady drift touches all settings alike."""
    order = list(settings)
    return ((number, setting) for number in range(rounds) for setting in order[:: -1 if number % 2 else 1])


@dataclass
class Stopping:
    """When repeats end: once each speed-up is known to `within` percent, or the next would pass the deadline."""

    fewest: int
    within: float | None
    deadline: float
    so_far: Callable[[], Comparison]
    warn: Callable[[str], object]
    _last_seconds = 0.0

    def is_enough(self, repeats: int) -> bool:
        if self.within and repeats >= max(self.fewest, FEWEST_SEQUENTIAL_REPEATS):
            widths = [row.speed_up.half_width for row in self.so_far().rows if row.speed_up]
            if 100 * max(widths, default=0) <= self.within:
                return True
        is_late = bool(self._last_seconds) and time.monotonic() + self._last_seconds > self.deadline
        if is_late and self.within:
            self.warn(f"The budget was spent before each speed-up was known to {self.within:g}%. Raise --budget.")
        return is_late

    @contextmanager
    def timing_a_repeat(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._last_seconds = time.monotonic() - started


@dataclass(frozen=True)
class Trial:
    config: RunConfig
    label: str = ""
    given_options: Record | None = None  # else those of `config`
    sweep: SweepPlace | None = None
    interpreter: "Interpreter | None" = None
    keep: Callable[[RunResult], object] = lambda result: None  # gets what was measured, also before an error is raised
    notices: Sequence[Notice] = ()  # for its result


def run_trial(trial: Trial, **control: Any) -> RunResult:
    """A run that fails is a result too. It raises if it is interrupted or its file cannot be written.

    `control` has the fields of launch.placement.Control.
    """
    from ignite_bench.launch.placement import ONE_CHILD, Control, place
    from ignite_bench.launch.run import launch_run

    config, placement = place(replace(trial.config, quiet=True))
    given = trial.config.given_options() if trial.given_options is None else trial.given_options
    control["fields"] = control.get("fields", {}) | {"notices": list(trial.notices)}
    placement = replace(placement or ONE_CHILD, control=Control(interpreter=trial.interpreter, **control))
    outcome = launch_run(config, placement, given, trial.sweep)
    if outcome.result:
        trial.keep(outcome.result)
    if outcome.error and (isinstance(outcome.error, Interrupted) or outcome.result is None):
        raise outcome.error
    if outcome.saving_error:
        raise RunError(str(outcome.saving_error), outcome.result) from outcome.saving_error
    assert outcome.result
    return outcome.result
