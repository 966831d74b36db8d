"""What a command line can ask for. Each request carries itself out and gives the exit code."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ignite_bench import api
from ignite_bench.analysis.summary import wrapped
from ignite_bench.comparison.tables import printable
from ignite_bench.records.config import RunConfig
from ignite_bench.records.console import show
from ignite_bench.records.errors import RunError
from ignite_bench.records.files import new_result_path
from ignite_bench.sweeps.folder import default_folder
from ignite_bench.sweeps.plan import Sweep

RUNS = Path("runs")


class Request(Protocol):
    @property
    def debug(self) -> bool: ...

    def carry_out(self) -> int: ...


@dataclass(frozen=True)
class Run:
    config: RunConfig

    @property
    def debug(self) -> bool:
        return self.config.debug

    def carry_out(self) -> int:
        api.carry_out(self.config, print_summary=True, default_output=new_result_path(RUNS))
        return 0


@dataclass(frozen=True)
class Examination(Run):
    deep: bool

    def carry_out(self) -> int:
        from ignite_bench.doctor.examination import examine  # late, as it imports torch

        return examine(self.config, self.deep)


@dataclass(frozen=True)
class RunSweep:
    sweep: Sweep

    @property
    def debug(self) -> bool:
        return self.sweep.shared.debug

    def carry_out(self) -> int:
        from ignite_bench.sweeps.running import run_sweep  # late, as it imports torch

        comparison = run_sweep(self.sweep, None if self.sweep.shared.output else default_folder(self.sweep, RUNS))
        show(str(comparison), sys.stdout)
        # Finding that a setting does not fit is an answer, unless none does.
        return 0 if any(result.status == "completed" for result in comparison.results) else RunError.exit_code


@dataclass(frozen=True)
class Compare:
    results: tuple[str, ...]
    fail_if_slower: float | None = None
    debug: bool = False

    def carry_out(self) -> int:
        comparison = api.compare(*self.results)
        check = None if self.fail_if_slower is None else comparison.check(self.fail_if_slower)
        show(str(comparison), sys.stdout)
        if check is None:
            return 0
        show("\n".join(["", *(wrapped(printable(reason)) for reason in check.reasons)]), sys.stdout)
        return check.exit_code


@dataclass(frozen=True)
class Report:
    results: tuple[str, ...]
    output: str
    overwrite: bool = False
    debug: bool = False

    def carry_out(self) -> int:
        show(str(api.report(*self.results, output=self.output, overwrite=self.overwrite)), sys.stdout)
        return 0
