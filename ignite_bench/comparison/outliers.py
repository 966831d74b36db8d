"""Which members of a fleet stand out from the rest, by a rule that a few bad ones cannot bend."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ignite_bench.comparison.intervals import difference, student_factor

TOLERANCE = 0.05  # as in superbenchmark
FEWEST_FOR_A_SPREAD = 5
FALSE_ALARMS = 0.03  # of whole healthy fleets, nominally; simulation gives under 0.05 at any size
QUARTILE_OF_DIFFERENCES = 0.4506  # between two draws from a normal distribution, in standard deviations
EFFICIENCY = 0.7  # of that quartile, against the standard deviation's
MOST_FOR_THE_SPREAD = 1500

Standing = Literal["slow", "fast", "normal", "cannot tell"]


class Judgement(NamedTuple):
    gaps: list[float]  # each one's figure over the reference, less 1
    standings: list[Standing]
    reference: float
    spread: float | None  # between members, as a share; None if there are too few
    smallest_gap: float | None  # that would stand out


def judge(members: Sequence[Sequence[float]], tolerance: float = TOLERANCE) -> Judgement:
    """Each member has its runs' figures. It stands out if its gap is over `tolerance`, and beyond the noise."""
    logs = [np.log(values) for values in members]
    means, count = np.array([own.mean() for own in logs]), len(members)
    level = 1 - FALSE_ALARMS / count
    middle = int(np.argsort(means)[count // 2])
    if count >= FEWEST_FOR_A_SPREAD:
        centre, spread = float(np.median(means)), _spread(means)
        margin = spread * math.sqrt(1 + 1.5 / count) * student_factor(EFFICIENCY * (count - 1), level)
        are_clear, smallest = list(abs(means - centre) > margin), max(1 - math.exp(-margin), tolerance)
        for number, own in enumerate(logs):  # a few outliers can widen the spread, but cannot hide from their repeats
            if not are_clear[number] and len(own) > 1 and abs(math.expm1(means[number] - centre)) > tolerance:
                gap = difference(list(own), list(logs[middle]), level)
                ends = (math.log1p(-tolerance), math.log1p(tolerance))
                are_clear[number] = (
                    gap.low is not None and gap.high is not None and (gap.high < ends[0] or gap.low > ends[1])
                )
    else:  # the noise comes from repeats, and the reference is the faster of the two in the middle
        centre, spread, smallest = float(means[middle]), None, None
        are_clear = [bool(difference(list(own), list(logs[middle]), level).excludes(0)) for own in logs]
    gaps = [math.expm1(mean - centre) for mean in means]
    standings: list[Standing] = [
        "normal" if abs(gap) <= tolerance else "cannot tell" if not is_clear else "slow" if gap < 0 else "fast"
        for gap, is_clear in zip(gaps, are_clear, strict=True)
    ]
    return Judgement(gaps, standings if count > 1 else ["cannot tell"], math.exp(centre), spread, smallest)


def _spread(values: np.ndarray) -> float:
    """Rousseeuw and Croux's Qn, as a plain quantile: it ignores up to half of the values."""
    some = np.sort(values)[:: math.ceil(len(values) / MOST_FOR_THE_SPREAD)]
    lower, upper = np.triu_indices(len(some), 1)
    return float(np.quantile(some[upper] - some[lower], 0.25)) / QUARTILE_OF_DIFFERENCES
