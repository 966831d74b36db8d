"""What `tune` was asked to do."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ignite_bench.common.errors import ConfigError, did_you_mean
from ignite_bench.experiments.tuning.knobs import KNOBS, Changes
from ignite_bench.options.callables import bound_arguments
from ignite_bench.options.config import UNSET, RunConfig, options_with, without
from ignite_bench.options.kinds import Integer, Number, Text
from ignite_bench.options.option import Option, Trait, parse_option

DEFAULT_BUDGET = 600
DEFAULT_REPEATS = 3
OWN_OPTIONS = {
    "budget": Option(Number(zero_allowed=False), f"Seconds in which to end. Default: {DEFAULT_BUDGET}."),
    "vary": Option(Text("NAMES"), f"Only these, of {', '.join(KNOBS)}. Default: all that you do not give."),
    "max_accuracy_drop": Option(
        Number(below=100),
        "Train to the end, outside the budget, and keep only changes shown to cost under X points of accuracy.",
    ),
    "repeats": Option(
        Integer(2, 100), f"Runs kept free to confirm the winner, and seeds for accuracy. Default: {DEFAULT_REPEATS}."
    ),
}


@dataclass(frozen=True, kw_only=True)
class TuningPlan:
    config: RunConfig  # the starting point
    varied: tuple[str, ...]
    budget: float = DEFAULT_BUDGET
    repeats: int = DEFAULT_REPEATS
    max_accuracy_drop: float | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "TuningPlan":
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(names := given.get("vary"), list | tuple | set):
            given["vary"] = ",".join(map(str, names))
        own = {name: parse_option(name, OWN_OPTIONS[name], given.pop(name)) for name in OWN_OPTIONS if name in given}
        config = RunConfig.from_options(given)
        if "max_accuracy_drop" in own and (config.inference or config.evaluate == "none"):
            raise ConfigError("--max_accuracy_drop trains and evaluates. Leave out --inference and --evaluate none.")
        fixed = {"batch_size" if name == "global_batch_size" else name for name in given}
        return cls(config=config, varied=_varied(own.pop("vary", None), fixed), **own)

    @property
    def id(self) -> str:
        """The same for the same work, also with another budget or --vary."""
        work = [without(Trait.OUTPUT, self.config.given_options()), bound_arguments(self.config.subject)]
        return hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()[:8]

    def options(self, changes: Changes) -> dict[str, Any]:
        """For `run`. What only says where output goes is left out."""
        given = {name: getattr(self.config, name) for name in self.config.given_options()}
        return without(Trait.OUTPUT, given) | changes

    def run_config(self, changes: Changes, repeat: int = 0, **overrides: Any) -> RunConfig:
        silent = {name: UNSET[name] for name in options_with(Trait.OUTPUT)}
        return replace(self.config, **{**silent, **changes, "seed": self.config.first_seed + repeat, **overrides})


def _varied(asked: str | None, fixed: set[str]) -> tuple[str, ...]:
    if asked is None:
        if fixed >= KNOBS.keys():
            raise ConfigError("Every option that tune could vary is given, and so fixed. Leave some out.")
        return tuple(name for name in KNOBS if name not in fixed)
    names = [name.strip().lower().lstrip("-").replace("-", "_") for name in asked.split(",") if name.strip()]
    for name in names or [asked]:
        if name not in KNOBS:
            hint = did_you_mean(name, [known for known in KNOBS if name and name in known] or KNOBS)
            raise ConfigError(f"--vary takes some of {', '.join(KNOBS)}, not {name!r}.{hint} sweep varies any option.")
        if name in fixed:
            raise ConfigError(f"{name} is both given, which fixes it, and named in --vary. Leave out one of the two.")
    return tuple(name for name in KNOBS if name in names)
