"""Naming the ranks that are slower than the rest when each works alone."""

from collections.abc import Iterator, Sequence

import numpy as np

from ignite_bench.results.limits import was_kept_busy
from ignite_bench.results.notices import notice
from ignite_bench.results.records import Notice, Rank

# Step times vary much more on a CPU.
MARGIN = {"cuda": 1.1, "cpu": 1.5}


def slow_ranks(seconds: Sequence[Sequence[float]], device_type: str) -> list[int]:
    """Those whose quick samples exceed a typical other rank's slow ones by the margin, which noise rarely does."""
    if len(seconds) < 2 or not all(seconds):
        return []
    quick, slow = np.percentile(seconds, [25, 75], axis=1)
    return [
        rank for rank in range(len(seconds)) if quick[rank] > MARGIN[device_type] * np.median(np.delete(slow, rank))
    ]


def find_stragglers(ranks: Sequence[Rank]) -> list[int]:
    """Not those whose GPU was idle: nothing is wrong with that device."""
    return [number for number in _slow_alone(ranks) if not _waited_for_its_host(ranks[number])]


def straggler_notices(ranks: Sequence[Rank]) -> Iterator[Notice]:
    for number in _slow_alone(ranks):
        rank, medians = ranks[number], np.median([rank["solo_step_seconds"] for rank in ranks], axis=1)
        times = {"seconds": float(medians[number]), "usual_seconds": float(np.median(np.delete(medians, number)))}
        code = "slow_host" if _waited_for_its_host(rank) else "straggler"
        yield notice(code, rank=number, device=rank["device"], host=rank["host"], **times)


def _slow_alone(ranks: Sequence[Rank]) -> list[int]:
    return (
        slow_ranks([rank["solo_step_seconds"] for rank in ranks], ranks[0]["device"].partition(":")[0]) if ranks else []
    )


def _waited_for_its_host(rank: Rank) -> bool:
    backlog = rank.get("solo_backlog_seconds")
    return backlog is not None and not was_kept_busy(backlog, float(np.median(rank["solo_step_seconds"])))
