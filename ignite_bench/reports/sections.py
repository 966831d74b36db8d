"""The parts that the HTML and the Markdown report share, as plain text."""

from ignite_bench.common.text import few, printable
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.pairing import pairs
from ignite_bench.comparison.sides import repeat_command
from ignite_bench.comparison.tables import Table, shared_table
from ignite_bench.results.published import published_lines

MOST_RATIOS = 20
METHOD = (
    "Throughput is all images, or other units, over all measured time, data loading included; "
    "warm-up and evaluation are outside it. "
    "A row shows the geometric mean of its runs, and their largest peak memory. Intervals are 95% intervals from "
    "whole runs, never from steps. Runs that took turns give one ratio for each repeat."
)


def turns(comparison: Comparison) -> list[str]:
    """Each repeat's own speed-up, which the interval comes from."""
    baseline = next(row for row in comparison.rows if row.is_baseline)
    found = []
    for row in comparison.rows:
        if row is not baseline and (speeds := pairs(row.side, baseline.side)):
            ratios = few([f"{own / other:.2f}" for own, other in speeds], MOST_RATIOS)
            found.append(printable(f"{row.label} took turns with {baseline.label}. Its speed-up by repeat: {ratios}."))
    return found


def tuning_lines(comparison: Comparison) -> list[str]:
    return list(map(printable, (comparison.tuning or "").splitlines()))


def diagnoses(comparison: Comparison) -> list[tuple[str, list[str]]]:
    """A heading and its findings, from each row's first diagnosed run."""
    found = []
    for row in comparison.rows:
        if diagnosis := next((run.diagnosis for run in row.side.runs if run.diagnosis), None):
            findings = [printable(finding) for finding in diagnosis["findings"]]
            found.append((printable(f"{row.label}: {diagnosis['verdict']}"), findings))
    return found


def published(comparison: Comparison) -> list[tuple[str, list[str]]]:
    found = ((row, published_lines(row.side.typical)) for row in comparison.rows if row.speed)
    return [(printable(row.label), lines) for row, lines in found if lines]


def shared_facts(comparison: Comparison) -> list[Table]:
    settings = shared_table(comparison.rows, lambda row: row.side.settings, "shared settings")
    machine = shared_table(comparison.rows, lambda row: row.side.machine, "shared environment")
    return [table for table in (settings, machine) if table.rows]


def commands(comparison: Comparison) -> list[tuple[str, list[str]]]:
    """A heading for each row, and the commands that repeat its runs."""
    found = []
    for row in comparison.rows:
        if lines := dict.fromkeys(printable(line) for run in row.side.runs if (line := repeat_command(run))):
            found.append((printable(f"Row {row.number}: {row.label}"), list(lines)))
    return found
