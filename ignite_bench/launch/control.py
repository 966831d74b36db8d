"""How the caller of a run steers its child processes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ignite_bench.launch.interpreters import Interpreter
from ignite_bench.results.records import Record
from ignite_bench.runner.turns import Turns


@dataclass(frozen=True, kw_only=True)
class Control:
    deadline: float = math.inf  # by time.monotonic, when the run is stopped as failed
    interpreter: Interpreter | None = None  # else this one
    turns: Turns | None = None
    started: Callable[[list[int]], None] = lambda process_ids: None
    should_stop: Callable[[], bool] = lambda: False  # the run then ends as interrupted
    fields: Record = field(default_factory=dict)  # for the result
