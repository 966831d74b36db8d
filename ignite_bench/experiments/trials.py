"""The one way to run a setting among many: in a fresh process, in rounds. Importing it does not import torch."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from ignite_bench.common.errors import Interrupted, RunError
from ignite_bench.options.config import RunConfig
from ignite_bench.results.records import Record, SweepPlace
from ignite_bench.results.result import RunResult

T = TypeVar("T")


def in_turn(settings: Iterable[T], rounds: int) -> Iterator[tuple[int, T]]:
    """Every other round goes backwards, so that a steady drift touches all settings alike."""
    order = list(settings)
    return ((number, setting) for number in range(rounds) for setting in order[:: -1 if number % 2 else 1])


def run_trial(
    config: RunConfig,
    given_options: Record | None = None,
    sweep: SweepPlace | None = None,
    deadline: float = math.inf,
    keep: Callable[[RunResult], object] = lambda result: None,
) -> RunResult:
    """A run that fails is a result too, as is one that is stopped at `deadline`, by time.monotonic.

    It raises if it is interrupted or its file cannot be written, after giving `keep` what it measured.
    """
    from ignite_bench.launch.placement import ONE_CHILD, place
    from ignite_bench.launch.run import launch_run

    placed, placement = place(replace(config, quiet=True))
    given = config.given_options() if given_options is None else given_options
    outcome = launch_run(placed, replace(placement or ONE_CHILD, deadline=deadline), given, sweep)
    if outcome.result:
        keep(outcome.result)
    if outcome.error and (isinstance(outcome.error, Interrupted) or outcome.result is None):
        raise outcome.error
    if outcome.saving_error:
        raise RunError(str(outcome.saving_error), outcome.result) from outcome.saving_error
    assert outcome.result
    return outcome.result
