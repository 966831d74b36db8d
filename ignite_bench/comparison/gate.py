"""Whether NEW is slower, less accurate or larger than BASE. It passes only on like work, measured twice."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from ignite_bench.common.errors import ConfigError
from ignite_bench.comparison.fairness import other_work
from ignite_bench.comparison.intervals import MOST_REPEATS, Ratio
from ignite_bench.comparison.rows import Row, accuracy_change, memory_ratio
from ignite_bench.comparison.sides import speed_ratio
from ignite_bench.comparison.verdict import caveats
from ignite_bench.options.config import options_with
from ignite_bench.options.kinds import Number
from ignite_bench.options.option import Option, Trait
from ignite_bench.results.result import RunResult

PASSED, REGRESSED, UNDECIDED = 0, 3, 4

Finding = tuple[int, str]


@dataclass(frozen=True)
class Check:
    exit_code: int
    reasons: list[str]


def check_gates(rows: Sequence[Row], limits: Mapping[str, float]) -> Check:
    """`limits` is by the names in GATES."""
    base, new = ([row for row in rows if row.side.argument == number] for number in (0, 1))
    # Loose results may make the two sides, as may a race of two environments. Another folder alone may not: NEW was
    # probably an empty variable.
    if len(rows) == 2 and not (len(base) == 2 and base[0].side.is_folder and [*base[0].side.swept] != ["python"]):
        base, new = [rows[0]], [rows[1]]
    if not new or len(base) + len(new) < len(rows):
        raise ConfigError(f"--{min(limits)} needs two sides. Give BASE and NEW, each a result file or a folder.")
    findings: list[Finding] = []
    for row in new:
        old = base[0] if len(rows) == 2 else _partner(row, base)
        if refusal := _refusal(old, row):
            findings.append(refusal)
        elif old:
            findings += [GATES[name][1](old, row, limit) for name, limit in limits.items()]
    if len(rows) > 2:
        findings += [
            (REGRESSED, f"NEW has no run of {row.label}.") for row in base if row.speed and not _partner(row, new)
        ]
    codes = [code for code, _ in findings]
    return Check(REGRESSED if REGRESSED in codes else max(codes), list(dict.fromkeys(text for _, text in findings)))


def _partner(row: Row, candidates: Sequence[Row]) -> Row | None:
    """The same setting of another sweep, or the same options. Of several, that with the most runs."""
    own = row.side
    same = [other for other in candidates if own.swept and other.side.swept == own.swept]
    same = same or [other for other in candidates if other.side.settings == own.settings]
    same = same or [other for other in candidates if other.side.has_options_of(own)]
    return max(same, key=lambda other: len(other.side.timed), default=None)


def _refusal(base: Row | None, new: Row) -> Finding | None:
    """Why no figure of the two may be compared."""
    if not new.side.is_completed:
        return REGRESSED, f"{new.label} did not complete ({', '.join(new.side.mishaps)})."
    if new.side.missing_repeats:
        return REGRESSED, f"{new.label} did not complete: some of its sweep's repeats are missing."
    if base is None:
        return UNDECIDED, f"BASE has no run with the settings of {new.label}. Compare one setting at a time."
    if not any(run.status == "completed" for run in base.side.timed):
        return UNDECIDED, f"{base.label} did not complete, so there is nothing to compare with. Run it again."
    unlike = other_work(new.side, base.side)
    if not unlike and new.side.options.global_batch_size != base.side.options.global_batch_size:
        unlike = ["another global batch"]
    if unlike:
        return UNDECIDED, f"{new.label} does other work than {base.label}: {', '.join(unlike)}. Give both the same."
    if any(_is_a_copy(one, other) for one, other in product(new.side.timed, base.side.timed)):
        return UNDECIDED, f"{new.label} holds runs that are also in {base.label}. Measure it anew."
    if new.side.is_stale:
        return UNDECIDED, f"The last sweep of {new.label} measured nothing, so its runs are old. Add --overwrite to it."
    return None


def _is_a_copy(one: RunResult, other: RunResult) -> bool:
    if one.run_id and other.run_id:
        return one.run_id == other.run_id
    return (one.started_at, one.step_seconds) == (other.started_at, other.step_seconds)


def _speed(base: Row, new: Row, percent: float) -> Finding:
    if unreal := _not_this_machines(base, new):
        return unreal
    found = speed_ratio(new.side, base.side)
    stated = f"{new.label} runs at {found.estimate.format('.1%')} of the speed of {base.label}{caveats(new, base)}"
    return _judged(found, 1 - percent / 100, stated, f"over {percent:g}% slower", is_worse_above=False)


def _memory(base: Row, new: Row, percent: float) -> Finding:
    if unreal := _not_this_machines(base, new):
        return unreal
    kinds = {row.side.options.device == "cpu" for row in (base, new)}
    if (found := memory_ratio(new.side, base.side)) is None or len(kinds) > 1:
        return (
            UNDECIDED,
            f"{new.label} and {base.label} have no peak memory of the same kind. Run both on a GPU or a CPU.",
        )
    stated = f"{new.label} takes {found.estimate.format('.1%')} of the memory of {base.label}"
    return _judged(found, 1 + percent / 100, stated, f"over {percent:g}% larger", is_worse_above=True)


def _not_this_machines(*rows: Row) -> Finding | None:
    for row in rows:
        if row.side.is_emulated:
            return UNDECIDED, f"The precision of {row.label} is emulated, so its speed and memory say nothing."
        if row.side.noticed("two_machines"):
            return UNDECIDED, f"A run of {row.label} was resumed on another machine. Measure it anew."
    return None


def _judged(found: Ratio, threshold: float, stated: str, worse: str, is_worse_above: bool) -> Finding:
    estimate = found.estimate
    if estimate.excludes(threshold):
        is_worse = (estimate.value > threshold) == is_worse_above
        return (REGRESSED, f"{stated}: {worse}.") if is_worse else (PASSED, f"{stated}: not {worse}.")
    if estimate.low is None:
        remedy = "A side has one run, so there is no interval; 2 repeats a side give one, and 3 a useful one."
    elif repeats := found.repeats_for(abs(math.log(estimate.value / threshold))):
        remedy = f"About {repeats} repeats a side would settle it."
    else:
        remedy = f"It is so near the threshold that {MOST_REPEATS:,} repeats a side would not settle it."
    return UNDECIDED, f"{stated}: cannot tell whether it is {worse}. {remedy}"


def _accuracy(base: Row, new: Row, points: float) -> Finding:
    if (change := accuracy_change(new.side, base.side)) is None:
        return UNDECIDED, f"{new.label} or {base.label} has no test accuracy. Run both with --evaluate end."
    if any(new.side.settings[name] != base.side.settings[name] for name in options_with(Trait.LENGTH)):
        return UNDECIDED, f"{new.label} trains for another length than {base.label}. Give both the same."
    learned = [{run.options.seed: run.step_losses for run in row.side.timed} for row in (new, base)]
    if learned[0] == learned[1] and all(learned[0].values()) and new.side.accuracies == base.side.accuracies:
        return PASSED, f"{new.label} has every loss and the accuracy of {base.label}, so it learns exactly the same."
    change, worse = change.times(100), f"over {points:g} points less accurate"
    stated = f"The accuracy of {new.label} differs by {change.format('+.2f')} points from that of {base.label}"
    if change.excludes(-points):
        return (REGRESSED, f"{stated}: {worse}.") if change.value < -points else (PASSED, f"{stated}: not {worse}.")
    remedy = (
        "Add repeats with other seeds."
        if change.low is not None
        else "That has no interval; it takes seeds whose scores vary."
    )
    return UNDECIDED, f"{stated}: cannot tell whether it is {worse}. {remedy}"


_ELSE = ", and 4 if that cannot be told."
GATES: dict[str, tuple[Option, Callable[[Row, Row, float], Finding]]] = {
    "fail_if_slower": (Option(Number(below=100), f"Exit 3 if the second is over X percent slower{_ELSE}"), _speed),
    "fail_if_less_accurate": (
        Option(Number(below=100), f"Exit 3 if its accuracy is over X points lower{_ELSE}"),
        _accuracy,
    ),
    "fail_if_larger": (Option(Number(), f"Exit 3 if its peak memory is over X percent larger{_ELSE}"), _memory),
}
