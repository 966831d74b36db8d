"""However a run ends, it leaves a result, and that result is saved."""

import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ignite_bench.analysis.draft import Draft
from ignite_bench.launch.mailbox import Mailbox
from ignite_bench.launch.placement import Placement, slurm_warnings
from ignite_bench.launch.start import run_being_resumed, start_run
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import BenchError, Interrupted, ResultFileError, RunError
from ignite_bench.records.result import Record, RunResult
from ignite_bench.signals import StopSignals


@dataclass
class Outcome:
    result: RunResult | None  # None if the run was refused, or interrupted before it began
    error: BenchError | Interrupted | None  # for the caller to raise, once it has shown the result
    saving_error: ResultFileError | None = None


def run_to_the_end(
    config: RunConfig, placement: Placement | None, output: Path | None, given_options: Record, sweep: Record | None
) -> Outcome:
    known = {"config": config.to_dict(), "world_size": placement.world_size if placement else 1}
    if run_id := output and run_being_resumed(output, config, given_options):
        known["run_id"] = run_id
    draft = Draft(output, config.overwrite, **known, given_options=given_options, sweep=sweep)
    draft.warn(slurm_warnings(config, given_options))
    callers_error = sys.exc_info()[1]
    with closing(Mailbox()) as mailbox, StopSignals().caught() as signals:
        draft.listener = lambda _: signals.raise_if_swallowed()
        try:
            try:
                result = start_run(config, placement, draft, mailbox)
            finally:
                signals.defer()
                for note in mailbox.notes():
                    draft.apply(note)
            outcome = Outcome(result, RunError(result.error, result) if result.error else None)
        except (KeyboardInterrupt, Exception) as error:
            # A signal to the whole group also ends the workers, and any library may turn ours into its own error.
            was_stopped = signals.was_received or not isinstance(error, Exception)
            outcome = _after(Interrupted() if was_stopped else error, draft)
            if not config.debug:
                _release_tensors(error, callers_error)
        if outcome.result and (draft.has_begun or not (output and output.exists())):
            try:
                draft.save(outcome.result)
            except ResultFileError as error:
                outcome.saving_error = error
    if signals.was_received and not isinstance(outcome.error, Interrupted):
        outcome.error = Interrupted()
        outcome.error.result = _if_measured(outcome.result)
    return outcome


def _after(error: BaseException, draft: Draft) -> Outcome:
    if isinstance(error, Interrupted):
        unfinished = draft.result("interrupted") if draft.has_begun else None
        error.result = _if_measured(unfinished)
        return Outcome(unfinished, error)
    if not isinstance(error, BenchError):
        raise error
    if draft.fields["stage"] == "measured":
        draft.warn([f"The run failed after its measurement, which leaves the figures valid. {error}"])
        result = draft.result("completed")
    elif isinstance(error, RunError):
        result = draft.result(error.status, str(error))
    elif draft.has_begun or draft.fields["sweep"]:
        result = draft.result("failed", str(error))
    else:
        return Outcome(None, error)
    if isinstance(error, RunError):
        error.result = _if_measured(result)
    return Outcome(result, error)


def _if_measured(result: RunResult | None) -> RunResult | None:
    """Callers count on an error's result to have figures."""
    return result if result and result.step_seconds else None


def _release_tensors(error: BaseException | None, callers_error: BaseException | None) -> None:
    """A notebook keeps the last error, whose frames would keep the model and its activations."""
    seen = {id(callers_error)}
    while error and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
