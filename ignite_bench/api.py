"""The Python entry points. None imports torch until it is needed."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ignite_bench.analysis.summary import format_summary
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.sources import Source, gather
from ignite_bench.records.config import RunConfig
from ignite_bench.records.console import show
from ignite_bench.records.errors import Interrupted, RunError
from ignite_bench.records.result import RunResult
from ignite_bench.reports.writing import write_report
from ignite_bench.sweeps.plan import Sweep

if TYPE_CHECKING:
    from ignite.engine import Engine

    from ignite_bench.recorder import Recorder


def run(dataset_path: str | os.PathLike[str] | None = None, **options: Any) -> RunResult:
    """Run one benchmark and return its result.

    The options have the command line's names (`python -m ignite_bench --help`). A file is written only if
    `output` is given. Failures raise a subclass of `BenchError`.
    """
    config = RunConfig.from_options({"dataset_path": dataset_path, **options})
    with _plain_interrupt():
        return carry_out(config, print_summary=not config.quiet)


def sweep(dataset_path: object = None, **options: Any) -> Comparison:
    """Run every combination of the options that are lists, `repeats` times, each in a fresh process.

    Results are kept only if `output` names a folder. A run that fails keeps its row, and raises nothing.
    """
    from ignite_bench.sweeps.running import run_sweep

    with _plain_interrupt():
        return run_sweep(Sweep.from_options({"dataset_path": dataset_path, **options}))


def compare(*results: Source) -> Comparison:
    """Put results side by side, with the first as the baseline.

    Each argument is a RunResult, a Comparison, a file, a folder, or a list of these.
    """
    return Comparison(gather(results))


def report(*results: Source, output: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Write the comparison of `results` as .html, .md or .csv, and return the file's path."""
    return write_report(compare(*results), Path(output).expanduser(), overwrite)


def attach(
    engine: "Engine",
    device: object,
    *,
    model: str | None = None,
    precision: str | None = None,
    warmup_steps: int | None = None,
    batch_size: Callable[[Any], int] | None = None,
) -> "Recorder":
    """Time your own Engine. After its run, the answer's `result()` gives a RunResult.

    `model` and `precision` only label the result. The first `warmup_steps` steps train as usual but are left out of
    the figures. `batch_size` counts the samples in a batch; by default, the length of its first tensor.
    """
    from ignite_bench.recorder import Recorder

    config = RunConfig.from_options({"device": device, "warmup_steps": warmup_steps})
    labels = {"model": str(model) if model else None, "precision": str(precision) if precision else None}
    return Recorder(engine, config, labels, batch_size)


def carry_out(asked: RunConfig, print_summary: bool, default_output: Path | None = None) -> RunResult:
    from ignite_bench.apex_install import check_apex
    from ignite_bench.launch.outcome import run_to_the_end
    from ignite_bench.launch.placement import place

    if asked.uses_apex:
        check_apex(asked)
    config, placement = place(asked)
    reports = placement is None or placement.has_rank_0
    config = config.with_defaults({"output": default_output})
    output = Path(config.output).expanduser() if config.output and reports else None
    outcome = run_to_the_end(config, placement, output, asked.given_options(), sweep=None)
    if outcome.result and outcome.result.environment and print_summary and reports:
        summary = format_summary(outcome.result)
        if not show(summary, sys.stdout) and outcome.result.path is None:
            show(summary, sys.stderr)
    if outcome.error and outcome.saving_error:
        show(f"Error: {outcome.saving_error}", sys.stderr)
    if outcome.error:
        raise outcome.error
    if outcome.saving_error:
        raise RunError(str(outcome.saving_error), outcome.result) from outcome.saving_error
    assert outcome.result
    return outcome.result


@contextmanager
def _plain_interrupt() -> Iterator[None]:
    """For a subclass, Python would exit 1 instead of dying of the signal, and a shell's loop would go on."""
    try:
        yield
    except KeyboardInterrupt as stop:
        plain = KeyboardInterrupt() if isinstance(stop, Interrupted) else stop
        vars(plain)["result"] = getattr(stop, "result", None)
        raise plain from None
