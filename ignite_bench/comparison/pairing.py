"""The ratio of two sides' figures: by pairs where their runs took turns, and else as independent samples."""

from ignite_bench.comparison.intervals import LEVEL, SEQUENTIAL_LEVEL, Ratio
from ignite_bench.comparison.sides import Side


def speed_ratio(side: Side, other: Side) -> Ratio:
    sweeps = [run.sweep for run in (*side.timed, *other.timed) if run.sweep]
    level = SEQUENTIAL_LEVEL if any(sweep.get("sequential") for sweep in sweeps) else LEVEL
    if found := pairs(side, other):
        return Ratio([speed for speed, _ in found], [speed for _, speed in found], True, level)
    return Ratio(side.speeds, other.speeds, False, level)


def pairs(side: Side, other: Side) -> list[tuple[float, float]]:
    """The speeds of the runs that took turns with each other. Empty unless those are most, and give an interval."""
    own, others = _by_turns(side), _by_turns(other)
    found = [(speed, others[identity]) for identity, speed in own.items() if identity in others]
    fewest = min(len(side.timed), len(other.timed))
    return found if len(found) >= max(min(2, fewest), fewest / 2) else []


def _by_turns(side: Side) -> dict[str, float]:
    """A resumed run took turns for only a part of its time."""
    runs = zip(side.timed, side.speeds, strict=True)
    return {run.turns["id"]: speed for run, speed in runs if run.turns and not run.restarts}
