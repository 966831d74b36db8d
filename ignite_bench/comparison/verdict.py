"""The answer in a few sentences."""

from collections.abc import Sequence

from ignite_bench.common import units
from ignite_bench.comparison.amp_gain import explain_little_gain
from ignite_bench.comparison.intervals import ratio
from ignite_bench.comparison.rows import NO_DIFFERENCE, Row


def fastest(rows: Sequence[Row]) -> Row | None:
    """An emulated precision's speed means nothing, and a setting that has failed is no advice."""
    candidates = [row for row in rows if row.side.is_dependable and not row.side.is_emulated]
    return max(candidates, key=lambda row: row.speed.value if row.speed else 0, default=None)


def unfinished_aside(best: Row, rows: Sequence[Row]) -> str:
    """Words for where a row that was passed over shows a higher speed."""
    speeds = [row.speed.value for row in rows if row.speed and not row.side.is_emulated]
    return " that reliably completed" if best.speed and best.speed.value < max(speeds) else ""


def verdict(rows: Sequence[Row]) -> list[str]:
    baseline, best = next(row for row in rows if row.is_baseline), fastest(rows)
    if not baseline.speed:
        return [f"{baseline.label} has no valid speed ({', '.join(baseline.side.mishaps)}), so there is no speed-up."]
    if len(rows) == 1:
        sentences = [f"{baseline.label} trains at {units.rate(baseline.speed.value)}{caveats(baseline)}."]
    elif len(rows) == 2:
        sentences = [_against(row, baseline) for row in rows if row is not baseline]
    elif best is None:
        sentences = ["No setting completed without emulation, so none is named as the fastest."]
    else:
        sentences = [
            f"The fastest{unfinished_aside(best, rows)} is {best.label}{caveats(best)}.",
            *_close_runner_up(best, rows),
        ]
        sentences += [_against(best, baseline)] if best is not baseline else []
    sentences += explain_little_gain(rows)
    if worse := [row.label for row in rows if row.accuracy_change and (row.accuracy_change.high or 0) < 0]:
        sentences.append(f"Accuracy is significantly lower for {'; '.join(worse)}.")
    return sentences


def _against(row: Row, baseline: Row) -> str:
    if row.speed_up is None:
        return f"{row.label} has no valid speed ({', '.join(row.side.mishaps)})."
    speed_up, words = row.speed_up, caveats(row, baseline)
    stated = f"{row.label} runs at {speed_up.value:.2f} times the speed of {baseline.label}"
    if speed_up.low is None:
        return f"{stated}{words}. A side has one run, so there is no interval, and that may be noise."
    stated += f" (95% interval {speed_up.low:.2f} to {speed_up.high:.2f}){words}"
    return f"{stated}." if speed_up.excludes(1) else f"There is {NO_DIFFERENCE}: {stated}."


def _close_runner_up(best: Row, rows: Sequence[Row]) -> list[str]:
    second = fastest([row for row in rows if row is not best])
    if second is None or (is_clear := ratio(best.side.speeds, second.side.speeds).excludes(1)):
        return []
    if is_clear is None:
        return ["With one run a side, that may be noise."]
    return [f"There is {NO_DIFFERENCE} between it and {second.label}."]


def caveats(*rows: Row) -> str:
    words = dict.fromkeys(word for row in rows for word in (*row.side.caveats, *row.side.mishaps))
    return units.bracketed(words)
