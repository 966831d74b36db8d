"""What a report holds, and in which order. Each format lays out the same parts."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from ignite_bench.common.text import few, printable
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.explanation import KINDS, profiles_of
from ignite_bench.comparison.page import Page
from ignite_bench.comparison.rows import Row
from ignite_bench.comparison.sides import pairs, repeat_command
from ignite_bench.comparison.tables import figures_table, shared_table
from ignite_bench.reports.charts import MOST_ROWS, svg_chart, svg_charts
from ignite_bench.reports.profile import activations_table, memory_table, profile_notes, svg_profile, time_table
from ignite_bench.results.published import published_lines

MOST_RATIOS, MOST_PROFILE_ROWS = 20, 12
METHOD = (
    "Throughput is all images, or other units, over all measured time, data loading included; "
    "warm-up and evaluation are outside it. "
    "A row shows the geometric mean of its runs, and their largest peak memory. Intervals are 95% intervals from "
    "whole runs, never from steps. Runs that took turns give one ratio for each repeat."
)


class Part(NamedTuple):
    kind: Literal[
        "verdict", "heading", "subheading", "text", "warnings", "bullets", "code", "figures", "facts", "pairs", "charts"
    ]
    content: Any  # plain text, lines of it, a Table, or a function that draws (title, SVG) pairs


class Outline(NamedTuple):
    title: str
    subtitle: str
    parts: list[Part]
    method: str


def outline_of(shown: Comparison | Page) -> Outline:
    verdict, warnings = Part("verdict", shown.verdict), Part("warnings", list(map(printable, shown.warnings)))
    if isinstance(shown, Page):
        parts, subtitle, method = [verdict, warnings, *blocks(shown)], "ignite_bench report", shown.method
    else:
        days = sorted(printable(run.started_at[:10]) for run in shown.results)
        subtitle = "ignite_bench report · measured " + " to ".join(dict.fromkeys((days[0], days[-1])))
        parts, method = [verdict, Part("figures", figures_table(shown.rows)), warnings, *_details(shown)], METHOD
    return Outline(shown.title(), subtitle, [part for part in parts if part.content], method)


def blocks(page: Page) -> Iterator[Part]:
    for block in page.blocks:
        yield Part("heading", printable(block.title))
        if block.points:
            yield Part("charts", partial(svg_chart, block))
        yield Part("figures", block.table)
        yield from (Part("text", printable(note)) for note in block.notes)


def diagnoses(rows: Sequence[Row]) -> Iterator[Part]:
    """From each row's first diagnosed run."""
    for row in rows:
        if diagnosis := next((run.diagnosis for run in row.side.runs if run.diagnosis), None):
            yield from _titled(f"{row.label}: {diagnosis['verdict']}", "bullets", diagnosis["findings"])


def profiles(comparison: Comparison, are_drawn: bool = True) -> Iterator[Part]:
    """From each row's first profiled run."""
    for explanation in comparison.explanations:
        yield Part("bullets", explanation.sentences())
    for row in comparison.rows[:MOST_ROWS]:
        for found in profiles_of(row.side)[:1]:
            yield Part("subheading", printable(row.label))
            if are_drawn:
                yield Part("charts", partial(svg_profile, found))
            tables = [time_table(found, kind, MOST_PROFILE_ROWS) for kind in KINDS]
            if memory := found["memory"]:
                tables += [memory_table(memory), activations_table(memory, MOST_PROFILE_ROWS)]
            yield from (Part("figures", table) for table in tables if table.rows)
            yield Part("bullets", profile_notes(found))


def _details(comparison: Comparison) -> Iterator[Part]:
    rows = comparison.rows
    if comparison.tuning:
        yield from (
            Part("heading", "What tune found"),
            Part("code", list(map(printable, comparison.tuning.splitlines()))),
        )
    yield Part("charts", partial(svg_charts, rows))
    shared = [
        shared_table(rows, lambda row: row.side.settings, "shared settings"),
        shared_table(rows, lambda row: row.side.machine, "shared environment"),
    ]
    sections = {
        "Taking turns": list(_turns(rows)),
        "What limits it": list(diagnoses(rows)),
        "Where the time and memory go": list(profiles(comparison)),
        "Published by others": [
            part
            for row in rows
            if row.speed
            for part in _titled(row.label, "bullets", published_lines(row.side.typical))
        ],
        "Settings and environment": [Part("facts", table) for table in comparison.differences()]
        + [Part("pairs", table) for table in shared if table.rows],
        "Repeat it": [
            part
            for row in rows
            for part in _titled(
                f"Row {row.number}: {row.label}", "code", filter(None, map(repeat_command, row.side.runs))
            )
        ],
    }
    for heading, parts in sections.items():
        if parts:
            yield from (Part("heading", heading), *parts)


def _turns(rows: Sequence[Row]) -> Iterator[Part]:
    """Each repeat's own speed-up, which the interval comes from."""
    baseline = next(row for row in rows if row.is_baseline)
    for row in rows:
        if row is not baseline and (speeds := pairs(row.side, baseline.side)):
            ratios = few([f"{own / other:.2f}" for own, other in speeds], MOST_RATIOS)
            yield Part(
                "text", printable(f"{row.label} took turns with {baseline.label}. Its speed-up by repeat: {ratios}.")
            )


def _titled(title: str, kind: Literal["bullets", "code"], lines: Iterable[str]) -> list[Part]:
    content = list(dict.fromkeys(map(printable, lines)))
    return [Part("subheading", printable(title)), Part(kind, content)] if content else []
