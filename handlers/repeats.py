"""Timing a short action on every rank at once."""

import math
from collections.abc import Callable

import torch

from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import DeviceTimer

REPEATS = 7
SECONDS_PER_REPEAT = 0.1


def time_repeats(action: Callable[[], object], device: torch.device) -> list[float]:
    """Seconds per call, in several repeats that all ranks start together and make equally long."""

    def mean_of(calls: int) -> float:
        barrier()
        timer = DeviceTimer(device)
        for _ in range(calls):
            action()
        timer.pause()
        return timer.value() / calls

    action()
    calls = math.ceil(SECONDS_PER_REPEAT / max(from_all_ranks(mean_of(2))))
    return [mean_of(calls) for _ in range(REPEATS)]
