"""A run that the user asked for by itself, with its summary."""

import sys
from pathlib import Path

from ignite_bench.common.console import show
from ignite_bench.common.errors import RunError
from ignite_bench.launch.placement import place
from ignite_bench.launch.run import launch_run
from ignite_bench.machine.apex_install import check_apex
from ignite_bench.options.config import RunConfig
from ignite_bench.reports.summary import format_summary
from ignite_bench.results.result import RunResult


def run_and_report(asked: RunConfig, print_summary: bool, default_output: Path | None = None) -> RunResult:
    if asked.uses_apex:
        check_apex(asked)
    config, placement = place(asked)
    reports = placement is None or placement.has_rank_0
    outcome = launch_run(config.with_defaults({"output": default_output}), placement, asked.given_options())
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
