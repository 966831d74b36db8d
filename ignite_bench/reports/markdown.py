"""The report without its charts, for a pull request or a wiki."""

import re

from ignite_bench.common.text import printable
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.page import Page
from ignite_bench.comparison.tables import Table, figures_table
from ignite_bench.reports import sections

# An underscore inside a word is no markup. The last three would start a list or make a link.
MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )|:(?=//)|(?<=www)\.")
ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def document(comparison: Comparison) -> str:
    blocks = [f"# {escape(comparison.title())}", escape(comparison.verdict), table(figures_table(comparison.rows))]
    if comparison.warnings:
        blocks += ["## Warnings", _bullets(comparison.warnings)]
    if answer := sections.tuning_lines(comparison):
        blocks += ["## What tune found", _code(answer)]
    if turns := sections.turns(comparison):
        blocks += ["## Taking turns", _bullets(turns)]
    if diagnoses := sections.diagnoses(comparison):
        blocks += ["## What limits it", *(f"### {escape(title)}\n\n{_bullets(found)}" for title, found in diagnoses)]
    if published := sections.published(comparison):
        blocks += ["## Published by others", *(f"### {escape(title)}\n\n{_bullets(own)}" for title, own in published)]
    blocks += ["## Settings and environment", *map(table, comparison.differences() + sections.shared_facts(comparison))]
    if commands := sections.commands(comparison):
        blocks += ["## Repeat it", *(f"{escape(title)}\n\n{_code(lines)}" for title, lines in commands)]
    return "\n\n".join([*blocks, sections.METHOD]) + "\n"


def document_of_blocks(page: Page) -> str:
    parts = [f"# {escape(page.title())}", escape(page.verdict), _bullets(list(map(printable, page.warnings)))]
    for block in page.blocks:
        parts += [f"## {escape(printable(block.title))}"] * bool(block.title)
        parts += [table(block.table), *(escape(printable(note)) for note in block.notes)]
    return "\n\n".join(filter(None, [*parts, page.method])) + "\n"


def escape(text: str) -> str:
    escaped = MARKUP.sub(r"\\\g<0>", text.strip()).translate(ENTITIES)
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # a numbered list


def table(content: Table) -> str:
    rule = ["---:" if name in content.numeric else "---" for name in content.header]
    header, *rows = ([escape(cell) for cell in cells] for cells in (content.header, *content.rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def _code(lines: list[str]) -> str:
    """Indented, as no text can close such a block."""
    return "\n".join(f"    {line}" for line in lines)
