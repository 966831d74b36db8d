"""The answer in a few sentences."""

import math
from collections.abc import Sequence

from ignite_bench.common import units
from ignite_bench.comparison.amp_gain import explain_little_gain
from ignite_bench.comparison.cost import cheapest
from ignite_bench.comparison.intervals import MOST_REPEATS, Ratio
from ignite_bench.comparison.pairing import speed_ratio
from ignite_bench.comparison.rows import SAME_WITHIN, Row, decimals_for, outcome_of, same_within


def fastest(rows: Sequence[Row]) -> Row | None:
    """An emulated precision's speed means nothing, and a setting that has failed is no advice."""
    candidates = [row for row in rows if row.side.is_dependable and not row.side.is_emulated]
    return max(candidates, key=lambda row: row.speed.value if row.speed else 0, default=None)


def winner(rows: Sequence[Row]) -> Row | None:
    """The fastest, if it is shown to be faster than every other that could be."""
    best = fastest(rows)
    return best if best and not _rival(best, rows) else None


def _rival(best: Row, rows: Sequence[Row]) -> Row | None:
    """The fastest of those that `best` is not shown to beat."""
    others = [row for row in rows if row is not best and row.speed]
    return fastest([row for row in others if outcome_of(speed_ratio(best.side, row.side).estimate) != "faster"])


def unfinished_aside(best: Row, rows: Sequence[Row]) -> str:
    """Words for where a row that was passed over shows a higher speed."""
    speeds = [row.speed.value for row in rows if row.speed and not row.side.is_emulated]
    return " that reliably completed" if best.speed and best.speed.value < max(speeds) else ""


def verdict(rows: Sequence[Row]) -> list[str]:
    baseline, best = next(row for row in rows if row.is_baseline), fastest(rows)
    if not baseline.speed:
        return [f"{baseline.label} has no valid speed ({', '.join(baseline.side.mishaps)}), so there is no speed-up."]
    if len(rows) == 1:
        verb = "runs" if baseline.side.settings["inference"] else "trains"
        sentences = [
            f"{baseline.label} {verb} at {units.rate(baseline.speed.value, baseline.side.unit)}{caveats(baseline)}."
        ]
    elif len(rows) == 2:
        sentences = [_against(row, baseline) for row in rows if row is not baseline]
    elif best is None:
        sentences = ["No setting completed without emulation, so none is named as the fastest."]
    elif rival := _rival(best, rows):
        sentences = ["No setting is shown to be the fastest.", _against(best, rival)]
        sentences += [_against(best, baseline)] if baseline is not best and baseline is not rival else []
    else:
        sentences = [f"The fastest{unfinished_aside(best, rows)} is {best.label}{caveats(best)}."]
        sentences += [_against(best, baseline)] if best is not baseline else []
    sentences += explain_little_gain(rows) + cheapest(rows)
    if worse := [row.label for row in rows if row.accuracy_change and (row.accuracy_change.high or 0) < 0]:
        sentences.append(f"Accuracy is significantly lower for {'; '.join(worse)}.")
    return sentences


def _against(row: Row, other: Row) -> str:
    if not row.speed:
        return f"{row.label} has no valid speed ({', '.join(row.side.mishaps)})."
    found = speed_ratio(row.side, other.side)
    speed_up, spec = found.estimate, decimals_for(found.estimate)
    interval = "" if speed_up.low is None else f" (95% interval {speed_up.low:{spec}} to {speed_up.high:{spec}})"
    stated = (
        f"{row.label} runs at {speed_up.value:{spec}} times the speed of {other.label}{interval}{caveats(row, other)}"
    )
    if (outcome := outcome_of(speed_up)) == "cannot tell":
        return f"Cannot tell which is faster: {stated}. {_what_would_tell(found)}"
    return f"{stated}, so they are {same_within(speed_up)}." if outcome == "same" else f"{stated}, so it is {outcome}."


def _what_would_tell(found: Ratio) -> str:
    if found.estimate.low is None:
        return "A side has one run, so there is no interval; 2 more repeats would give a useful one."
    distance = abs(math.log(found.estimate.value))
    if repeats := found.repeats_for(max(distance, math.log(1 + SAME_WITHIN) - distance)):
        return f"About {units.count(repeats - found.repeats, 'more repeat')} would tell."
    return f"Even {MOST_REPEATS:,} repeats would not tell. Run longer, or on a quieter machine."


def caveats(*rows: Row) -> str:
    words = dict.fromkeys(word for row in rows for word in (*row.side.caveats, *row.side.mishaps))
    return units.bracketed(words)
