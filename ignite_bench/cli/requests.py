"""What a command line can ask for. Executing a request gives the exit code.

Only those that train or measure import torch, and only when they are executed.
"""

import gc
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from ignite_bench import api
from ignite_bench.common.errors import ConfigError, RunError
from ignite_bench.common.files import new_result_path
from ignite_bench.common.text import printable, show, show_answer, wrapped
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.gate import Check
from ignite_bench.comparison.page import Page
from ignite_bench.experiments.fitting.plan import FitPlan
from ignite_bench.experiments.sweeps.folder import default_folder
from ignite_bench.experiments.sweeps.plan import Sweep
from ignite_bench.experiments.tuning import folder as tuning_folder
from ignite_bench.experiments.tuning.budget import Budget
from ignite_bench.experiments.tuning.plan import TuningPlan
from ignite_bench.options.config import RunConfig
from ignite_bench.options.watching import WatchOptions
from ignite_bench.results.labels import lacks_its_trace
from ignite_bench.results.records import Record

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
        import_libraries()
        from ignite_bench.launch.run import run_and_report

        result = run_and_report(self.config, print_summary=True, default_output=new_result_path(RUNS))
        return RunError.exit_code if lacks_its_trace(result) else 0


@dataclass(frozen=True)
class Examination(Run):
    deep: bool

    def execute(self) -> int:
        import_libraries()
        from ignite_bench.experiments.doctor.examination import examine

        return examine(self.config, self.deep)


@dataclass(frozen=True)
class RunSweep:
    sweep: Sweep

    @property
    def debug(self) -> bool:
        return self.sweep.shared.debug

    def execute(self) -> int:
        import_libraries()
        from ignite_bench.experiments.sweeps.running import run_sweep

        comparison = run_sweep(self.sweep, None if self.sweep.shared.output else default_folder(self.sweep, RUNS))
        if comparison is None:
            return 0
        show(str(comparison), sys.stdout)
        # Finding that a setting does not fit is an answer, unless none does.
        has_answer = any(result.status == "completed" for result in comparison.results)
        return 0 if has_answer and not any(map(lacks_its_trace, comparison.results)) else RunError.exit_code


@dataclass(frozen=True)
class Bench(Run):
    given: dict[str, str]

    def execute(self) -> int:
        import_libraries()
        from ignite_bench.experiments.bench import choose_question
        from ignite_bench.experiments.sweeps.running import run_sweep

        question = choose_question(self.config, self.given, RUNS)
        if not self.config.quiet:
            show(wrapped(f"{question.preface}Measuring: {question.text}"), sys.stderr)
        if (comparison := run_sweep(question.sweep, question.folder)) is None:
            return 0
        api.report(comparison, output=question.report_path, overwrite=True)
        is_shown = show_answer(question.answer(comparison))
        return 0 if is_shown and all(row.speed for row in comparison.rows) else RunError.exit_code


@dataclass(frozen=True)
class Tune:
    plan: TuningPlan

    @property
    def debug(self) -> bool:
        return self.plan.config.debug

    def execute(self) -> int:
        budget = Budget(self.plan.budget, self.plan.config.quiet)
        import_libraries()
        from ignite_bench.experiments.tuning.running import run_tuning

        folder = None if self.plan.config.output else tuning_folder.default_folder(self.plan, RUNS)
        return 0 if show_answer(str(run_tuning(self.plan, budget, folder))) else RunError.exit_code


@dataclass(frozen=True)
class Estimate:
    plan: FitPlan
    json: bool

    @property
    def debug(self) -> bool:
        return self.plan.config.debug

    def execute(self) -> int:
        import_libraries()
        from ignite_bench.experiments.fitting.running import estimate_memory

        with redirect_stdout(sys.stderr):  # a factory may print
            answer = estimate_memory(self.plan.config, self.plan.memory_gb)
        text = json.dumps(answer.to_dict(), indent=1) if self.json else str(answer)
        return 0 if show_answer(text) else RunError.exit_code


@dataclass(frozen=True)
class Watch:
    options: WatchOptions

    @property
    def debug(self) -> bool:
        return self.options.debug

    def execute(self) -> int:
        from ignite_bench.experiments.scripts.racing import watch_commands

        watch_commands(self.options, RUNS, prints=True)
        return 0


@dataclass(frozen=True)
class Compare:
    results: tuple[str, ...]
    limits: dict[str, float]
    allow_changes: str | None = None
    by: str | None = None
    json: bool = False
    debug: bool = False

    def execute(self) -> int:
        if self.by and self.limits and (self.by, *self.limits) != ("host", "fail_if_slower"):
            raise ConfigError(
                "With --by, the only gate is --by host --fail_if_slower. For others, compare BASE and NEW."
            )
        if self.allow_changes and (self.by or not self.limits):
            raise ConfigError("--allow_changes applies to a gate on BASE and NEW. Add one, such as --fail_if_slower 5.")
        gate = self.limits | {"allow_changes": self.allow_changes} if self.allow_changes else self.limits
        comparison: Any = api.compare(*self.results, by=self.by)
        return _answer(comparison, self.json, comparison.check(**gate) if gate else None)


@dataclass(frozen=True)
class Predict:
    results: tuple[str, ...]
    options: dict[str, Any]
    json: bool = False
    debug: bool = False

    def execute(self) -> int:
        return _answer(api.predict(*self.results, **self.options), self.json)


@dataclass(frozen=True)
class Report:
    results: tuple[str, ...]
    output: str
    overwrite: bool = False
    by: str | None = None
    debug: bool = False

    def execute(self) -> int:
        show(str(api.report(*self.results, output=self.output, overwrite=self.overwrite, by=self.by)), sys.stdout)
        return 0


def _answer(shown: Comparison | Page, as_json: bool, check: Check | None = None) -> int:
    if as_json:
        content: Record = {name: getattr(shown, name, None) for name in ("verdict", "winner", "warnings")}
        content["explanations"] = list(map(asdict, getattr(shown, "explanations", ())))
        text = json.dumps(content | {"rows": shown.to_dicts(), "check": check and asdict(check)}, indent=1)
    else:
        reasons = ["", *(wrapped(printable(reason)) for reason in check.reasons)] if check else []
        text = "\n".join([str(shown), *reasons])
    exit_code = check.exit_code if check else 0
    return exit_code if show_answer(text) else exit_code or RunError.exit_code


def import_libraries() -> None:
    """Collecting garbage among torch's objects would add a third to the start and the end of a process."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            import ignite.handlers  # noqa: F401
            import torchvision  # noqa: F401
        finally:
            gc.freeze()
            gc.enable()
