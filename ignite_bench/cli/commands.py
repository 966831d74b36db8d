"""The commands that Fire calls. They only build a request; `main` executes it once Fire has finished."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ignite_bench.cli.requests import (
    Bench,
    Compare,
    Estimate,
    Examination,
    Predict,
    Report,
    Request,
    Run,
    RunSweep,
    Tune,
    Watch,
)
from ignite_bench.common.errors import ConfigError
from ignite_bench.comparison.gate import ALLOW_CHANGES, GATES
from ignite_bench.comparison.prediction import PREDICT_OPTIONS
from ignite_bench.experiments.fitting import plan as fitting
from ignite_bench.experiments.sweeps import plan
from ignite_bench.experiments.tuning import plan as tuning
from ignite_bench.options import watching
from ignite_bench.options.config import OPTIONS, RunConfig, options_with, without
from ignite_bench.options.kinds import Choice, Integer, Switch, Text
from ignite_bench.options.option import Option, Trait, parse_option

MANY = "..."  # after the name of a positional argument that may be given any number of times


@dataclass(frozen=True)
class Command:
    help: str
    positionals: tuple[str, ...]
    precision: str | None = None
    own_options: Mapping[str, Option] = field(default_factory=dict)

    @property
    def run_options(self) -> tuple[str, ...]:
        """Those that have an effect on it."""
        return tuple(name for name in OPTIONS if name != "precision" or not self.precision)

    def request(self, **options: str) -> Request:
        config = RunConfig.from_options(options)
        if self.precision is None:
            return Run(config)
        # `amp --precision amp-bf16` only says which amp.
        if config.precision is not None and not config.precision.startswith(self.precision):
            raise ConfigError(
                f"This command conflicts with --precision {config.precision}. Use: run --precision {config.precision}"
            )
        return Run(replace(config, precision=config.precision or self.precision))


class ApexCommand(Command):
    def request(self, **options: str) -> Request:
        if "opt" in options and "precision" in options:
            raise ConfigError("--opt and --precision both name the level. Keep one.")
        if options.get("opt", "").startswith("0"):
            raise ConfigError("--opt starts with the letter O, not a zero. Use O0, O1, O2 or O3.")
        level = parse_option("opt", self.own_options["opt"], options.pop("opt", "O1"))
        return super().request(**{"precision": f"apex-{level}"} | options)


class BenchCommand(Command):
    @property
    def run_options(self) -> tuple[str, ...]:
        return tuple(name for name in OPTIONS if name not in ("precision", "stock"))

    def request(self, **options: str) -> Request:
        for name in options.keys() & OPTIONS.keys() - set(self.run_options):
            raise ConfigError(f"bench chooses its two sides itself. To choose them by --{name}, use sweep.")
        config = RunConfig.from_options({name: value for name, value in options.items() if name != "repeats"})
        return Bench(config, options)


class DoctorCommand(Command):
    @property
    def run_options(self) -> tuple[str, ...]:
        return options_with(Trait.FOR_DOCTOR)

    def request(self, **options: str) -> Examination:
        deep = bool(parse_option("deep", self.own_options["deep"], options.pop("deep", "false")))
        for name in options.keys() & OPTIONS.keys() - set(self.run_options):
            raise ConfigError(f"doctor trains nothing, so --{name} has no effect. Leave it out.")
        if deep and "dataset_path" not in options:
            raise ConfigError("--deep checks all of a dataset. Give its path.")
        return Examination(RunConfig.from_options(options), deep)


class SweepCommand(Command):
    def request(self, **options: str) -> Request:
        return RunSweep(plan.Sweep.from_options(options))


class TuneCommand(Command):
    @property
    def run_options(self) -> tuple[str, ...]:
        return (*without(Trait.OUTPUT, OPTIONS), "overwrite", "quiet", "debug")

    def request(self, **options: str) -> Request:
        return Tune(tuning.TuningPlan.from_options(options))


class FitCommand(Command):
    @property
    def run_options(self) -> tuple[str, ...]:
        return fitting.RUN_OPTIONS

    def request(self, **options: str) -> Request:
        as_json = parse_option("json", _JSON["json"], options.pop("json", "false"))
        return Estimate(fitting.FitPlan.from_options(options), as_json)


class WatchCommand(Command):
    @property
    def run_options(self) -> tuple[str, ...]:
        return watching.OF_A_RUN

    def request(self, *commands: str, **options: str) -> Request:
        return Watch(watching.WatchOptions.from_options(commands, options))


class StoredResultsCommand(Command):
    @property
    def run_options(self) -> tuple[str, ...]:
        return ("debug",)

    def parsed(self, results: tuple[str, ...], options: Mapping[str, str]) -> dict[str, Any]:
        known = {"debug": OPTIONS["debug"], **self.own_options}
        for name in options.keys() - known.keys():
            raise ConfigError(f"This command reads stored results, so --{name} has no effect. Leave it out.")
        if not results:
            raise ConfigError("This command needs results. Give result files, or folders such as runs.")
        return {name: parse_option(name, known[name], value) for name, value in options.items()}


class CompareCommand(StoredResultsCommand):
    def request(self, *results: str, **options: str) -> Request:
        parsed = self.parsed(results, options)
        return Compare(results, {name: parsed.pop(name) for name in GATES if name in parsed}, **parsed)


class ReportCommand(StoredResultsCommand):
    def request(self, *results: str, **options: str) -> Request:
        if "output" not in options:
            raise ConfigError("report needs a file to write. Add --output with a name that ends in .html, .md or .csv.")
        return Report(results, **self.parsed(results, options))


class PredictCommand(StoredResultsCommand):
    def request(self, *results: str, **options: str) -> Request:
        parsed = self.parsed(results, options)
        return Predict(results, parsed, **{name: parsed.pop(name) for name in ("json", "debug") if name in parsed})


_JSON = {"json": Option(Switch(), "Print JSON instead of text.")}
_BY = {"by": Option(Text("host|date|TAG"), "Judge each host by its peers, show a history, or group by a tag.")}
_REPORT_FILE = {
    "output": Option(Text("PATH"), "The file: .html, .md or .csv."),
    "overwrite": Option(Switch(), "Replace it if it exists."),
}
_FOLDER = {"output": Option(Text("PATH"), "The folder for its files. Default: a new one under runs/.")}
_RESULTS = (f"results{MANY}",)
_LENGTH_BY_POSITION = ("dataset_path", "batch_size", "max_epochs")

COMMANDS = {
    "bench": BenchCommand(
        "does mixed precision pay here? An answer and a report in two minutes",
        ("dataset_path",),
        own_options={"repeats": Option(Integer(1), "Runs of each side, of 5 s each. Default: 5.")} | _FOLDER,
    ),
    "fp32": Command("one run in IEEE single precision", _LENGTH_BY_POSITION, "fp32"),
    "amp": Command("one run in mixed precision: fp16 on CUDA, bf16 on a CPU", _LENGTH_BY_POSITION, "amp"),
    "apex": ApexCommand(
        "one run with NVIDIA Apex",
        _LENGTH_BY_POSITION,
        "apex",
        {"opt": Option(Choice(("o0", "o1", "o2", "o3")), "Apex's level, in either case. Default: O1.")},
    ),
    "run": Command("one run at --precision, else at the recipe's", ("dataset_path",)),
    "watch": WatchCommand(
        "how fast is my training script, as it is, and is another one slower?",
        (f'"command"{MANY}',),
        own_options=watching.OWN_OPTIONS,
    ),
    "sweep": SweepCommand(
        "how much faster is one setting than another?",
        ("dataset_path",),
        own_options=plan.OWN_OPTIONS | _FOLDER,
    ),
    "tune": TuneCommand(
        "which settings are the fastest for this workload on this machine?",
        ("dataset_path",),
        own_options=tuning.OWN_OPTIONS | _FOLDER,
    ),
    "fit": FitCommand(
        "would this run fit in memory, and if not, what would?",
        ("dataset_path",),
        own_options={"memory_gb": fitting.MEMORY_GB} | _JSON,
    ),
    "compare": CompareCommand(
        "stored results side by side: a verdict, a CI gate, a fleet or a history",
        _RESULTS,
        own_options={name: option for name, (option, _) in GATES.items()}
        | {"allow_changes": ALLOW_CHANGES}
        | _BY
        | _JSON,
    ),
    "report": ReportCommand(
        "stored results as HTML with charts, as Markdown or as CSV",
        _RESULTS,
        own_options=_REPORT_FILE | _BY,
    ),
    "predict": PredictCommand(
        "what would more machines give, and which network do they need?",
        _RESULTS,
        own_options=PREDICT_OPTIONS | _JSON | _REPORT_FILE,
    ),
    "doctor": DoctorCommand(
        "what can this machine and this dataset run, and is anything wrong with them?",
        ("dataset_path",),
        own_options={
            "deep": Option(Switch(), "Decode every image of the dataset, or read every token."),
            "output": Option(Text("PATH"), "Measure each device too, and store it in this file, or in a FOLDER/."),
        },
    ),
}
