import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ignite_bench.common import console
from ignite_bench.common.errors import DataError, RunError
from ignite_bench.common.files import check_writable, expanded, new_result_path
from ignite_bench.experiments.doctor.dataset import examine_dataset
from ignite_bench.experiments.doctor.machine import examine_machine
from ignite_bench.experiments.doctor.qualification import qualify
from ignite_bench.experiments.doctor.rates import each_device_alone
from ignite_bench.experiments.doctor.section import Section
from ignite_bench.launch.placement import on_cpu_ranks, place
from ignite_bench.launch.supervisor import supervise
from ignite_bench.machine.devices import select_device
from ignite_bench.machine.environment import describe_environment
from ignite_bench.options.command_line import command_line
from ignite_bench.options.config import RunConfig
from ignite_bench.options.kinds import Tags
from ignite_bench.results.builder import ResultBuilder
from ignite_bench.results.records import Examination
from ignite_bench.results.result import RunResult


def examine(config: RunConfig, deep: bool) -> int:
    """Prints as it goes, and returns the exit code."""
    config, placement = place(config, partial(command_line, on_cpu_ranks(config).given_options(), "doctor"))
    reports = placement is None or placement.has_rank_0
    output = _output_path(config) if reports else None
    shown: list[Section] = []

    def show(sections: list[Section]) -> bool:
        shown.extend(sections)
        if reports and not console.show("".join(f"{section}\n\n" for section in sections)[:-1], sys.stdout):
            raise RunError("Cannot write to standard output. Check where it leads.")
        return any(section.faults for section in sections)

    device, exit_code = select_device(config.device), 0
    if reports:
        show(examine_machine(device))
    if placement and show(supervise(qualify, config, placement)):
        exit_code = RunError.exit_code
    if output and not placement:
        gpus = range(torch.cuda.device_count() if config.device in (None, "cuda") else 0)
        exit_code = RunError.exit_code * show(
            each_device_alone(config, [torch.device("cuda", i) for i in gpus] or [device])
        )
    # Last, so that no other node waits for a deep check.
    if reports and config.dataset_path and show([examine_dataset(config, deep)]):
        exit_code = exit_code or DataError.exit_code
    if output:
        _as_result(shown, config, device).save(output, config.overwrite)
        console.show(f"Stored in {output}. `compare --by host` holds it against other machines'.", sys.stdout)
    return exit_code


def _output_path(config: RunConfig) -> Path | None:
    """A folder gets a new file, so that every node can be given the same command."""
    if config.output is None:
        return None
    path = expanded(config.output)
    path = new_result_path(path) if path.is_dir() or config.output.endswith(("/", os.sep)) else path
    check_writable(path, config.overwrite)
    return path


def _as_result(sections: list[Section], config: RunConfig, device: torch.device) -> RunResult:
    examination = Examination(
        figures=[figure for section in sections for figure in section.figures],
        facts={name: facts for section in sections for name, facts in section.facts.items()},
        faults=[fault for section in sections for fault in section.faults],
    )
    known = {"given_options": config.given_options(), "environment": describe_environment(device)}
    return replace(
        ResultBuilder(**known, tags=Tags.as_dict(config.tags) or None).known,
        status="completed",
        examination=examination,
    )
