"""Naming the ranks that are slower than the rest when each works alone."""

from collections.abc import Sequence

import numpy as np

from ignite_bench.analysis import units
from ignite_bench.analysis.limits import was_kept_busy
from ignite_bench.records.result import Record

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


def find_stragglers(ranks: Sequence[Record]) -> list[int]:
    """Not those whose GPU was idle: nothing is wrong with that device."""
    return [number for number in _slow_alone(ranks) if not _waited_for_its_host(ranks[number])]


def straggler_warnings(ranks: Sequence[Record]) -> list[str]:
    warnings = []
    for number in _slow_alone(ranks):
        medians = np.median([rank["solo_step_seconds"] for rank in ranks], axis=1)
        own, others = medians[number], np.median(np.delete(medians, number))
        verdict, remedy = "is a straggler", "Check that device, its data and what else runs there."
        if _waited_for_its_host(ranks[number]):
            verdict = "is held back by its host, not by its GPU"
            remedy = "Check that rank's cores and data; --cuda_graph takes the launches off the host."
        warnings.append(
            f"Rank {number} ({ranks[number]['device']} on {ranks[number]['host']}) {verdict}: without gradient "
            f"sync its step takes {units.duration(own)}, against {units.duration(others)} on the others, "
            f"who wait for it. {remedy}"
        )
    return warnings


def _slow_alone(ranks: Sequence[Record]) -> list[int]:
    return slow_ranks([rank["solo_step_seconds"] for rank in ranks], ranks[0]["device"].partition(":")[0])


def _waited_for_its_host(rank: Record) -> bool:
    backlog = rank.get("solo_backlog_seconds")
    return backlog is not None and not was_kept_busy(backlog, float(np.median(rank["solo_step_seconds"])))
