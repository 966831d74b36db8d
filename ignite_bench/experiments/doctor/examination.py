import sys
from functools import partial

from ignite_bench.common import console
from ignite_bench.common.errors import DataError, RunError
from ignite_bench.experiments.doctor.dataset import examine_dataset
from ignite_bench.experiments.doctor.machine import examine_machine
from ignite_bench.experiments.doctor.qualification import qualify
from ignite_bench.experiments.doctor.section import Section
from ignite_bench.launch.placement import on_cpu_ranks, place
from ignite_bench.launch.supervisor import supervise
from ignite_bench.machine.devices import select_device
from ignite_bench.options.command_line import command_line
from ignite_bench.options.config import RunConfig


def examine(config: RunConfig, deep: bool) -> int:
    """Prints as it goes, and returns the exit code."""
    config, placement = place(config, partial(command_line, on_cpu_ranks(config).given_options(), "doctor"))
    reports = placement is None or placement.has_rank_0

    def show(sections: list[Section]) -> bool:
        if reports and not console.show("".join(f"{section}\n\n" for section in sections)[:-1], sys.stdout):
            raise RunError("Cannot write to standard output. Check where it leads.")
        return any(section.faults for section in sections)

    exit_code = 0
    if reports:
        show(examine_machine(select_device(config.device)))
    if placement and show(supervise(qualify, config, placement)):
        exit_code = RunError.exit_code
    # Last, so that no other node waits for a deep check.
    if reports and config.dataset_path and show([examine_dataset(config, deep)]):
        exit_code = exit_code or DataError.exit_code
    return exit_code
