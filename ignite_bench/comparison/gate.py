"""--fail_if_slower: whether NEW is slower than BASE, for a CI job."""

from collections.abc import Sequence
from dataclasses import dataclass

from ignite_bench.common.errors import ConfigError
from ignite_bench.comparison.intervals import MOST_REPEATS, ratio, repeats_to_exclude
from ignite_bench.comparison.rows import Row
from ignite_bench.comparison.verdict import caveats

PASSED, SLOWER, UNDECIDED = 0, 3, 4


@dataclass(frozen=True)
class Check:
    exit_code: int
    reasons: list[str]


def check_not_slower(rows: Sequence[Row], percent: float) -> Check:
    """Slower means that images/s are more than `percent` below BASE's."""
    base, new = ([row for row in rows if row.side.argument == number] for number in (0, 1))
    # Loose results may make the two sides. One folder may not: NEW was probably an empty variable.
    if len(rows) == 2 and not (len(base) == 2 and base[0].side.is_folder):
        base, new = [rows[0]], [rows[1]]
    if not new or len(base) + len(new) < len(rows):
        raise ConfigError("--fail_if_slower needs two sides. Give BASE and NEW, each a result file or a folder.")
    pairs = [(base[0], new[0])] if len(rows) == 2 else [(_partner(row, base), row) for row in new]
    checks = [_check(old, row, percent) for old, row in pairs]
    if len(rows) > 2:
        dropped = [row for row in base if row.speed and not _partner(row, new)]
        checks += [(SLOWER, f"NEW has no run of {row.label}.") for row in dropped]
    codes = [code for code, _ in checks]
    return Check(SLOWER if SLOWER in codes else max(codes), [reason for _, reason in checks])


def _partner(row: Row, candidates: Sequence[Row]) -> Row | None:
    """The same setting of another sweep, or the same options. Of several, that with the most runs."""
    own = row.side
    same = [other for other in candidates if own.swept and other.side.swept == own.swept]
    same = same or [other for other in candidates if other.side.settings == own.settings]
    same = same or [other for other in candidates if other.side.has_options_of(own)]
    return max(same, key=lambda other: len(other.side.timed), default=None)


def _check(base: Row | None, new: Row, percent: float) -> tuple[int, str]:
    if not new.side.is_completed:
        return SLOWER, f"{new.label} did not complete ({', '.join(new.side.mishaps)})."
    if new.side.missing_repeats:
        return SLOWER, f"{new.label} did not complete: some of its sweep's repeats are missing."
    if base is None:
        return UNDECIDED, f"BASE has no run with the settings of {new.label}. Compare one setting at a time."
    if not any(run.status == "completed" for run in base.side.timed):
        return UNDECIDED, f"{base.label} did not complete, so there is nothing to compare with. Run it again."
    threshold, speed_up = 1 - percent / 100, ratio(new.side.speeds, base.side.speeds)
    stated = f"{new.label} runs at {speed_up.format('.1%')} of the speed of {base.label}{caveats(new, base)}"
    if speed_up.excludes(threshold):
        is_slower = speed_up.value < threshold
        return (SLOWER if is_slower else PASSED), f"{stated}: {'' if is_slower else 'not '}over {percent:g}% slower."
    if speed_up.low is None:
        remedy = "A side has one run, so there is no interval; 2 repeats a side give one, and 3 a useful one."
    elif repeats := repeats_to_exclude(threshold, new.side.speeds, base.side.speeds):
        remedy = f"About {repeats} repeats a side would settle it."
    else:
        remedy = f"It is so near the threshold that {MOST_REPEATS:,} repeats a side would not settle it."
    return UNDECIDED, f"{stated}: cannot tell whether it is over {percent:g}% slower. {remedy}"
