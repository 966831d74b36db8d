"""What a command line can ask for. Executing a request gives the exit code."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ignite_bench import api
from ignite_bench.common.console import show
from ignite_bench.common.errors import RunError
from ignite_bench.common.files import new_result_path
from ignite_bench.common.text import printable, wrapped
from ignite_bench.experiments.sweeps.folder import default_folder
from ignite_bench.experiments.sweeps.plan import Sweep
from ignite_bench.options.config import RunConfig

RUNS = Path("runs")


class Request(Protocol):
    @property
    def debug(self) -> bool: ...

    def execute(self) -> int: ...


@dataclass(frozen=True)
class Run:
    config: RunConfig

    @property
    def debug(self) -> bool:
        return self.config.debug

    def execute(self) -> int:
        from ignite_bench.launch.single import run_and_report  # late, as it imports torch

        run_and_report(self.config, print_summary=True, default_output=new_result_path(RUNS))
        return 0


@dataclass(frozen=True)
class Examination(Run):
    deep: bool

    def execute(self) -> int:
        from ignite_bench.experiments.doctor.examination import examine  # late, as it imports torch

        return examine(self.config, self.deep)


@dataclass(frozen=True)
class RunSweep:
    sweep: Sweep

    @property
    def debug(self) -> bool:
        return self.sweep.shared.debug

    def execute(self) -> int:
        from ignite_bench.experiments.sweeps.running import run_sweep  # late, as it imports torch

        comparison = run_sweep(self.sweep, None if self.sweep.shared.output else default_folder(self.sweep, RUNS))
        show(str(comparison), sys.stdout)
        # Finding that a setting does not fit is an answer, unless none does.
        return 0 if any(result.status == "completed" for result in comparison.results) else RunError.exit_code


@dataclass(frozen=True)
class Compare:
    results: tuple[str, ...]
    fail_if_slower: float | None = None
    debug: bool = False

    def execute(self) -> int:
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

    def execute(self) -> int:
        show(str(api.report(*self.results, output=self.output, overwrite=self.overwrite)), sys.stdout)
        return 0
