"""Running several trials at once, of which only one is ever awake.

A shared machine's speed drifts over seconds. Trials that alternate faster than that meet the same drift, which then
cancels in the ratio of their speeds. runner/turns.py is each trial's side of it.
"""

import math
import os
import platform
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from ignite_bench.experiments.trials import Trial, run_trial
from ignite_bench.launch.placement import uses_a_gpu
from ignite_bench.machine.cgroups import available_memory
from ignite_bench.machine.devices import takes_only_one_process
from ignite_bench.options.config import RunConfig
from ignite_bench.results.records import TurnTaking
from ignite_bench.results.result import RunResult
from ignite_bench.runner.turns import BEFORE_WARM_UP, Turns

T = TypeVar("T")
LEAST_BYTES_PER_RANK = 2**30
RESERVE_BYTES = 2**29
TOO_LARGE = "they do not fit in memory together"


class DoNotFit(Exception):
    """Memory ran short, and every trial was ended as interrupted before the system would kill something."""


def obstacle_to_turns(trials: Sequence[Trial]) -> str | None:
    if platform.system() != "Linux":  # elsewhere, a stopped run would outlive a sweep that is killed
        return "pausing a run needs Linux"
    if any(map(takes_only_one_process, {gpu for trial in trials for gpu in _gpus_of(trial.config)})):
        return "the GPU is in exclusive-process compute mode"
    ranks = sum(trial.config.nproc_per_node or 1 for trial in trials)
    return TOO_LARGE if ranks * LEAST_BYTES_PER_RANK > available_memory() else None


def _gpus_of(config: RunConfig) -> list[torch.device]:
    if not uses_a_gpu(config):
        return []
    if config.backend or config.nproc_per_node:
        indices = range(torch.cuda.device_count())[: config.nproc_per_node]
    else:
        index = torch.device(config.device or "cuda").index or 0
        indices = range(torch.cuda.device_count())[index : index + 1]
    return [torch.device("cuda", index) for index in indices]


class _Side:
    def __init__(self, progress_file: Path) -> None:
        progress_file.write_text(str(BEFORE_WARM_UP))
        self.progress_file = progress_file
        self.process_ids: Future[list[int]] = Future()
        self.result: Future[RunResult]

    @property
    def progress(self) -> float:
        return float(self.progress_file.read_text())

    def wake(self) -> None:
        for process_id in self.process_ids.result():
            with suppress(ProcessLookupError):
                os.killpg(process_id, signal.SIGCONT)

    def pauses(self) -> bool:
        """Waits until all its ranks have stopped. False if the trial has ended instead."""
        either: list[Future[Any]] = [self.process_ids, self.result]
        wait(either, return_when="FIRST_COMPLETED")
        with suppress(ChildProcessError):  # its supervisor has collected it
            events = os.WSTOPPED | os.WEXITED | os.WNOWAIT
            if not self.result.done():
                states = (os.waitid(os.P_PID, process_id, events) for process_id in self.process_ids.result())
                if all(state and state.si_code == os.CLD_STOPPED for state in states):
                    return True
        wait([self.result])  # so that its file is not written during another's turn
        return False


def take_turns(
    trials: Sequence[Trial], deadline: float = math.inf, run: Callable[..., RunResult] = run_trial
) -> list[RunResult]:
    """They start up together, then warm up one by one. From then on, the one that is least far takes the next turn.

    The benchmarks give a `run` that starts another program.
    """
    stop, is_short_of_memory, identity = threading.Event(), threading.Event(), secrets.token_hex(6)

    def should_stop() -> bool:
        if available_memory() < RESERVE_BYTES:
            is_short_of_memory.set()
        return stop.is_set() or is_short_of_memory.is_set()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(trials) + 1) as supervisors:
        sides = [_Side(Path(folder, str(number))) for number in range(len(trials))]
        try:
            for side, trial in zip(sides, trials, strict=True):
                record = TurnTaking(id=identity, others=[other.label for other in trials if other is not trial])
                side.result = supervisors.submit(
                    run,
                    trial,
                    deadline=deadline,
                    turns=Turns(str(side.progress_file)),
                    started=side.process_ids.set_result,
                    should_stop=should_stop,
                    fields={"turns": record},
                )
            # A Ctrl-C that just misses a blocking call is heard only once that returns, so this thread makes none.
            alternation = supervisors.submit(_alternate, sides, stop)
            while not wait([alternation], timeout=0.5).done:
                pass
            alternation.result()
        finally:
            stop.set()
    if is_short_of_memory.is_set() and any(side.result.exception() for side in sides):
        raise DoNotFit
    return [side.result.result() for side in sides]


def _alternate(sides: Sequence[_Side], stop: threading.Event) -> None:
    waiting = [side for side in sides if side.pauses()]
    while waiting and not stop.is_set():
        # A tie goes to the one that ran last, which gives the order ABBA.
        waiting.remove(side := min(waiting, key=lambda side: side.progress))
        side.wake()
        if side.pauses():
            waiting.insert(0, side)


def run_group(
    trials: Sequence[Trial],
    alone: Callable[[int], T],
    starting: Callable[[], object] = lambda: None,
    giving_up: Callable[[str], object] = lambda cause: None,
    deadline: float = math.inf,
) -> list[RunResult | T]:
    """In turns where that is possible. `alone` runs the trial of that number by itself."""
    if not (obstacle := obstacle_to_turns(trials)):
        starting()
        try:
            results = take_turns(trials, deadline)
        except DoNotFit:
            obstacle = TOO_LARGE
        else:  # one may have run out of memory for the others' sake
            return [alone(number) if each.status == "out_of_memory" else each for number, each in enumerate(results)]
    giving_up(obstacle)
    return [alone(number) for number in range(len(trials))]
