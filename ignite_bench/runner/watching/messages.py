"""What passes between `watch` and the processes of its command, through the files of one folder.

Each process that steps an optimizer appends lines of JSON to PID.log. A line is some WatchedSteps under "steps", or
facts about the process that add to the earlier ones.
"""

from typing import NamedTuple

ORDERS = "orders.json"
BELL = "bell"  # a pipe, on which a process says that it has paused or finished
NO_TURNS = "no-turns"  # there once no process may pause
END = "end"  # there once the processes that have finished should exit
WARM_UP = "warm-up-"  # followed by the number of steps that a process needs

USUAL_WARMUP_STEPS = 10
REPORT_SECONDS = 2.0  # between reports of measured steps, as each costs most of a millisecond


class Orders(NamedTuple):
    package: str  # the folder of ignite_bench
    steps: int
    warmup_steps: int | None
    takes_turns: bool = False
    profiles: bool = False
    report_seconds: float = REPORT_SECONDS


class Fetch(NamedTuple):
    """A batch that a DataLoader has given."""

    loader: int
    iterator: int  # a new number for each pass
    number: int  # in its pass, from 0
    samples: int | None
    tokens: int | None
    is_for_evaluation: bool  # as far as the modes of autograd and the model tell
    wait: float | None  # None in another thread


class WatchedStep(NamedTuple):
    """From the end of one optimizer step to the end of the next."""

    seconds: float
    fetches: list[Fetch]
    optimizers: list[int]
    backward_passes: int
    calls_eval: bool
    saving_seconds: float | None
    starting_seconds: float  # in making loaders' iterators
    compile_seconds: float
    backlog_seconds: float  # the most that a GPU was behind the host
