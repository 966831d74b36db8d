"""Which runs a sweep holds, and in which order."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from ignite_bench.records.command_line import as_typed
from ignite_bench.records.config import Option, RunConfig, find_option, only_reports, parse_option
from ignite_bench.records.errors import ConfigError
from ignite_bench.records.kinds import Integer
from ignite_bench.records.result import Record

DEFAULT_REPEATS = 3
USUAL_MOST_RUNS = 1000
OWN_OPTIONS = {
    "repeats": Option("sweep", Integer(1), f"Runs of each combination. Default: {DEFAULT_REPEATS}."),
    "max_runs": Option("sweep", Integer(1), f"Allow a sweep of this many runs. Default: {USUAL_MOST_RUNS}."),
}
NEVER_SWEPT = ("output", "overwrite", "quiet", "debug", "trace", "tensorboard", "checkpoint_dir", "resume")


@dataclass(frozen=True)
class PlannedRun:
    config: RunConfig
    name: str  # of its file
    tag: Record  # stored in its result

    @property
    def label(self) -> str:
        return setting_words(self.tag["setting"])


@dataclass(frozen=True, kw_only=True)
class Sweep:
    configs: list[RunConfig]  # one for each combination
    swept: list[str]
    repeats: int

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Sweep":
        """A value is one setting, a list of them, or text with commas."""
        given = {name: value for name, value in options.items() if value is not None}
        repeats, most = (
            parse_option(name, OWN_OPTIONS[name], given.pop(name, default))
            for name, default in (("repeats", DEFAULT_REPEATS), ("max_runs", USUAL_MOST_RUNS))
        )
        assert isinstance(repeats, int)
        assert isinstance(most, int)
        axes = {name: _values(name, value) for name, value in given.items()}
        if (runs := repeats * math.prod(map(len, axes.values()))) > most:
            raise ConfigError(
                f"That is {runs:,} runs, over the limit of {most:,}. If you mean it, add --max_runs {runs}."
            )
        configs = [RunConfig.from_options(dict(zip(axes, values, strict=True))) for values in product(*axes.values())]
        return cls(configs=configs, swept=[name for name, values in axes.items() if len(values) > 1], repeats=repeats)

    @property
    def shared(self) -> RunConfig:
        """For the options that are never swept."""
        return self.configs[0]

    @property
    def id(self) -> str:
        """The same for the same command, also with more repeats."""
        given = [
            {n: v for n, v in c.given_options().items() if n in self.swept or not only_reports(n)} for c in self.configs
        ]
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:8]

    def setting(self, config: RunConfig) -> Record:
        values = config.to_dict()
        return {name: values[name] for name in self.swept}

    def runs(self) -> Iterator[PlannedRun]:
        """Round by round, every other one backwards, so that a steady drift touches all settings alike."""
        identity, digits = self.id, len(str(len(self.configs)))
        for repeat in range(self.repeats):
            for position, config in list(enumerate(self.configs))[:: -1 if repeat % 2 else 1]:
                setting = self.setting(config)
                words = re.sub(r"[^A-Za-z0-9_.=-]+", "-", setting_words(setting, "-"))[:100]
                name = "-".join(filter(None, (f"{position + 1:0{digits}}", words.strip("-"), f"repeat{repeat + 1}")))
                seed = config.chosen_recipe.defaults["seed"] if config.seed is None else config.seed
                assert isinstance(seed, int)
                tag = {
                    "id": identity,
                    "position": position,
                    "repeat": repeat,
                    "repeats": self.repeats,
                    "setting": setting,
                }
                yield PlannedRun(replace(config, seed=seed + repeat, **_own_paths(config, name)), name, tag)


def setting_words(setting: Record, separator: str = ", ") -> str:
    words = (as_typed(v) if name in ("model", "precision") else f"{name}={as_typed(v)}" for name, v in setting.items())
    return separator.join(words)


def _values(name: str, value: object) -> list[object]:
    option = find_option(name)
    is_a_path = name == "dataset_path" and isinstance(value, str) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
    if isinstance(value, str) and name not in NEVER_SWEPT and not is_a_path:
        value = [part.strip() for part in value.split(",")]
    if not isinstance(value, list | tuple | range):
        return [value]
    if name in NEVER_SWEPT or not value:
        raise ConfigError(f"--{name} needs {'one value for the whole sweep' if value else 'at least one value'}.")
    values = [None if member is None else parse_option(name, option, member) for member in value]
    names = [RunConfig(model=member).model_name if name == "model" else member for member in values]  # type: ignore[arg-type]
    if len(set(names)) < len(names):
        raise ConfigError(f"--{name} has two values of the same name. Give each once; --repeats runs it several times.")
    return values


def _own_paths(config: RunConfig, name: str) -> dict[str, Any]:
    """So that no run writes over another's trace, curves or checkpoints."""
    paths = {
        option: Path(folder, name)
        for option in ("tensorboard", "checkpoint_dir")
        if (folder := getattr(config, option))
    }
    if config.trace:
        trace = Path(config.trace)
        paths["trace"] = trace.parent / "traces" / f"{name}-{trace.name}"  # not among the results
    return paths
