"""Finding the stretches in which a run stood still or crawled, as when it is stopped, swaps or loses its cores."""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate

from ignite_bench.results.records import Epoch

SHORTEST_BLOCK_SECONDS = 0.25
SLOW_FACTOR = 1.5  # over the usual block
LEAST_SECONDS, LEAST_SHARE = 0.5, 0.05  # of a stall worth naming


def stalled_seconds(step_seconds: Sequence[float], epochs: Sequence[Epoch], workers: int) -> float:
    """The time beyond the usual in the blocks of steps that were slow.

    Loader workers deliver in bursts, so a block spans two batches from each. They also start each epoch empty.
    """
    if len(step_seconds) < 2 or not (median := statistics.median(step_seconds)):
        return 0.0
    size = max(1, 2 * workers, math.ceil(SHORTEST_BLOCK_SECONDS / median))
    size = max(1, 2 * workers, min(size, len(step_seconds) // 5))
    blocks = [step_seconds[start : start + size] for start in range(0, len(step_seconds), size)]
    usual = statistics.median_low(sum(block) / len(block) for block in blocks if len(block) == len(blocks[0]))
    expected = [usual * len(block) for block in blocks]
    for first_step in accumulate((epoch["steps"] for epoch in epochs[:-1]), initial=0):
        expected[first_step // size] += usual * workers
    lost = sum(took - due for took, due in zip(map(sum, blocks), expected, strict=True) if took > SLOW_FACTOR * due)
    return lost if lost >= max(LEAST_SECONDS, LEAST_SHARE * sum(step_seconds)) else 0.0
