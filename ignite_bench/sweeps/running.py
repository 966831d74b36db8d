"""Carrying out a sweep."""

import sys
from dataclasses import replace
from pathlib import Path

from ignite_bench.analysis import units
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.sources import gather
from ignite_bench.launch.outcome import run_to_the_end
from ignite_bench.launch.placement import ONE_CHILD, place
from ignite_bench.launch.start import check_other_outputs
from ignite_bench.records.config import RunConfig
from ignite_bench.records.console import show
from ignite_bench.records.errors import Interrupted, RunError
from ignite_bench.records.result import RunResult
from ignite_bench.signals import StopSignals
from ignite_bench.sweeps.checking import check_checkpoints_are_own, check_every_combination
from ignite_bench.sweeps.folder import Finished, clear, finished_runs, result_path
from ignite_bench.sweeps.plan import PlannedRun, Sweep
from ignite_bench.sweeps.progress import SweepProgress


def run_sweep(sweep: Sweep, folder: Path | None = None) -> Comparison:
    """Where it is stopped, the rows so far are printed before the error is raised."""
    folder = folder or (Path(sweep.shared.output).expanduser() if sweep.shared.output else None)
    finished = finished_runs(sweep, folder) if folder else {}
    runs = list(sweep.runs())
    pending = [run for run in runs if (run.tag["position"], run.tag["repeat"]) not in finished]
    if folder:
        check_checkpoints_are_own(pending, folder)
    progress = SweepProgress(sweep.shared.quiet, len(runs), pending)
    with StopSignals().caught():
        if pending:
            progress.say(f"Checking {units.count(len(sweep.configs), 'combination')}")
            check_every_combination(sweep)
            check_other_outputs(_with_files(pending[0], folder))
        if folder and sweep.shared.overwrite:
            clear(folder)
        progress.announce(folder)
        try:
            for run in pending:
                progress.start(run)
                progress.finish(_carry_out(run, folder, finished))
        except (KeyboardInterrupt, RunError):
            if finished:
                show(str(_compare(finished)), sys.stdout)
            if folder:
                exception = " without --overwrite" if sweep.shared.overwrite else ""
                progress.say(f"The same command{exception} continues the sweep in {folder}.")
            raise
    return _compare(finished)


def _carry_out(run: PlannedRun, folder: Path | None, finished: Finished) -> RunResult:
    config, placement = place(replace(_with_files(run, folder), quiet=True))
    output = Path(config.output) if config.output else None
    outcome = run_to_the_end(config, placement or ONE_CHILD, output, run.config.given_options(), run.tag)
    if outcome.result:
        finished[run.tag["position"], run.tag["repeat"]] = outcome.result
    if isinstance(outcome.error, Interrupted):
        raise outcome.error
    if outcome.saving_error:
        raise RunError(str(outcome.saving_error), outcome.result) from outcome.saving_error
    assert outcome.result
    return outcome.result


def _with_files(run: PlannedRun, folder: Path | None) -> RunConfig:
    """A run that was cut short goes on from its checkpoint if it has one, and else starts again over its files."""
    if folder is None:
        return run.config
    output = result_path(run, folder)
    config = replace(run.config, output=str(output), resume=run.config.resume and not run.config.overwrite)
    if output.exists() and not config.overwrite:
        return replace(config, overwrite=True, resume=config.checkpoint_dir is not None)
    return config


def _compare(finished: Finished) -> Comparison:
    return Comparison(gather([[finished[place] for place in sorted(finished)]]))
