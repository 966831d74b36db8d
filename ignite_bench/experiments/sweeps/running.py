"""Carrying out a sweep."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from ignite_bench.common import units
from ignite_bench.common.console import show
from ignite_bench.common.errors import RunError
from ignite_bench.common.signals import StopSignals
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.sources import gather
from ignite_bench.experiments.sweeps.checking import check_checkpoints_are_own, check_every_combination
from ignite_bench.experiments.sweeps.folder import Finished, clear, finished_runs, result_path, with_model_identity
from ignite_bench.experiments.sweeps.plan import PlannedRun, Sweep
from ignite_bench.experiments.sweeps.progress import SweepProgress
from ignite_bench.experiments.trials import run_trial
from ignite_bench.launch.start import check_other_outputs
from ignite_bench.options.config import RunConfig


def run_sweep(sweep: Sweep, folder: Path | None = None) -> Comparison:
    """Where it is stopped, the rows so far are printed before the error is raised."""
    folder = folder or (Path(sweep.shared.output).expanduser() if sweep.shared.output else None)
    if is_checked := any(callable(config.model) for config in sweep.configs):
        sweep = with_model_identity(sweep, check_every_combination(sweep), folder)
    finished = finished_runs(sweep, folder) if folder else {}
    runs = list(sweep.runs())
    pending = [run for run in runs if (run.tag["position"], run.tag["repeat"]) not in finished]
    if folder:
        check_checkpoints_are_own(pending, folder)
    progress = SweepProgress(sweep.shared.quiet, len(runs), pending)
    with StopSignals().caught():
        if pending and not is_checked:
            progress.say(f"Checking {units.count(len(sweep.configs), 'combination')}")
            check_every_combination(sweep)
        if pending:
            check_other_outputs(_with_files(pending[0], folder))
        if folder and sweep.shared.overwrite:
            clear(folder)
        progress.announce(folder)
        try:
            for run in pending:
                progress.start(run)
                keep = partial(finished.__setitem__, (run.tag["position"], run.tag["repeat"]))
                progress.finish(run_trial(_with_files(run, folder), run.config.given_options(), run.tag, keep=keep))
        except (KeyboardInterrupt, RunError):
            if finished:
                show(str(_compare(finished)), sys.stdout)
            if folder:
                exception = " without --overwrite" if sweep.shared.overwrite else ""
                progress.say(f"The same command{exception} continues the sweep in {folder}.")
            raise
    return _compare(finished)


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
