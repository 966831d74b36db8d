import sys
from pathlib import Path

from ignite_bench.devices import select_device
from ignite_bench.doctor.dataset import examine_dataset
from ignite_bench.doctor.machine import examine_machine
from ignite_bench.doctor.qualification import qualify
from ignite_bench.doctor.section import Section
from ignite_bench.launch.placement import place
from ignite_bench.launch.supervisor import supervise
from ignite_bench.records import console
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import DataError, RunError


def examine(config: RunConfig, deep: bool) -> int:
    """Prints as it goes, and returns the exit code."""
    config, placement = place(config, "doctor")
    reports = placement is None or placement.has_rank_0

    def show(sections: list[Section]) -> bool:
        if reports:
            console.show("".join(f"{section}\n\n" for section in sections)[:-1], sys.stdout)
        return any(section.faults for section in sections)

    exit_code = 0
    if reports:
        show(examine_machine(select_device(config.device)))
    if placement and show(supervise(qualify, config, placement)):
        exit_code = RunError.exit_code
    # Last, so that no other node waits for a deep check.
    if reports and config.dataset_path and show([examine_dataset(Path(config.dataset_path), config, deep)]):
        exit_code = exit_code or DataError.exit_code
    return exit_code
