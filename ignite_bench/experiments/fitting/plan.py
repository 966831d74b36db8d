"""The options of `fit`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ignite_bench.options.config import OPTIONS, RunConfig, options_with
from ignite_bench.options.kinds import Number
from ignite_bench.options.option import Option, Trait, parse_option

MEMORY_GB = Option(Number(zero_allowed=False, below=1e6), "The memory of one device, in GiB. Default: this device's.")
RUN_OPTIONS = tuple(name for name in OPTIONS if name == "debug" or name not in options_with(Trait.OUTPUT))


@dataclass(frozen=True)
class FitPlan:
    config: RunConfig
    memory_gb: float | None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "FitPlan":
        """Options that only say where a run's output goes are passed over, so that its command can be pasted."""
        given = dict(options)
        memory_gb = given.pop("memory_gb", None)
        return cls(
            RunConfig.from_options(given),
            None if memory_gb is None else parse_option("memory_gb", MEMORY_GB, memory_gb),
        )
