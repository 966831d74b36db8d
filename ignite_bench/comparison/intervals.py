"""95% intervals from repeated runs. Speeds are compared as logarithms, so that A over B is the inverse of B over A."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

MOST_REPEATS = 1000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None  # None without repeats
    high: float | None = None

    def excludes(self, value: float) -> bool | None:
        return None if self.low is None or self.high is None else not self.low <= value <= self.high

    def times(self, factor: float) -> "Estimate":
        return Estimate(*(None if end is None else end * factor for end in (self.value, self.low, self.high)))  # type: ignore[arg-type]

    def format(self, spec: str) -> str:
        interval = "" if self.low is None else f" ({self.low:{spec}} to {self.high:{spec}})"
        return f"{self.value:{spec}}{interval}"


def mean(values: Sequence[float]) -> Estimate:
    """Student's interval."""
    if len(values) < 2:
        return Estimate(fmean(values))
    return _around(fmean(values), _quantile(len(values) - 1) * math.sqrt(_variance(values) / len(values)))


def difference(values: Sequence[float], references: Sequence[float]) -> Estimate:
    """Welch's interval, as two settings or machines need not be equally noisy."""
    centre = fmean(values) - fmean(references)
    if min(len(values), len(references)) < 2:
        return Estimate(centre)
    return _around(centre, _welch_margin(_variance(values), len(values), _variance(references), len(references)))


def geometric_mean(values: Sequence[float]) -> Estimate:
    return _exp(mean(_logs(values)))


def ratio(values: Sequence[float], references: Sequence[float]) -> Estimate:
    return _exp(difference(_logs(values), _logs(references)))


def spread(values: Sequence[float]) -> float:
    """The standard deviation, as a share of the typical value."""
    return math.sqrt(_variance(_logs(values))) if len(values) > 1 else 0.0


def repeats_to_exclude(threshold: float, values: Sequence[float], references: Sequence[float]) -> int | None:
    """Runs a side after which the ratio's interval would leave `threshold` out, if ratio and noise stay as they are."""
    distance = abs(math.log(ratio(values, references).value / threshold))
    variance, reference_variance = _variance(_logs(values)), _variance(_logs(references))
    counts = range(min(len(values), len(references)) + 1, MOST_REPEATS + 1)
    return next((n for n in counts if _welch_margin(variance, n, reference_variance, n) < distance), None)


def _welch_margin(variance: float, count: int, other_variance: float, other_count: int) -> float:
    own, other = variance / count, other_variance / other_count
    if (total := own + other) == 0:
        return 0.0
    freedom = 1 / ((own / total) ** 2 / (count - 1) + (other / total) ** 2 / (other_count - 1))
    return _quantile(freedom) * math.sqrt(total)


@lru_cache(maxsize=64)
def _quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # late, to keep --help quick; scipy.stats would take a second more

    return float(stdtrit(degrees_of_freedom, 0.975))


def _variance(values: Sequence[float]) -> float:
    centre = fmean(values)
    return math.fsum((value - centre) ** 2 for value in values) / (len(values) - 1)


def _around(centre: float, margin: float) -> Estimate:
    return Estimate(centre, centre - margin, centre + margin)


def _logs(values: Sequence[float]) -> list[float]:
    return [math.log(value) for value in values]


def _exp(logarithm: Estimate) -> Estimate:
    if logarithm.low is None or logarithm.high is None:
        return Estimate(math.exp(logarithm.value))
    return Estimate(math.exp(logarithm.value), math.exp(logarithm.low), math.exp(min(logarithm.high, 700)))
