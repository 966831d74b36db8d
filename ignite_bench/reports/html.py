"""One page that needs no network and runs no script."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files

from ignite_bench.common.text import printable
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.page import Page
from ignite_bench.comparison.tables import Table, figures_table
from ignite_bench.reports import sections
from ignite_bench.reports.charts import MOST_ROWS, svg_charts
from ignite_bench.reports.page_charts import svg_chart

HEAD = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">"""


def page(comparison: Comparison) -> str:
    days = sorted(printable(run.started_at[:10]) for run in comparison.results)
    when = days[0] if days[0] == days[-1] else f"{days[0]} to {days[-1]}"
    answer = sections.tuning_lines(comparison)
    parts = [
        element("p", comparison.verdict, "verdict"),
        f'<div class="scrolls">{table(figures_table(comparison.rows), "figures")}</div>',
        bullets(comparison.warnings, "warnings"),
        *_section("What tune found", [element("pre", "\n".join(answer))] * bool(answer)),
        *_charts(comparison),
        *_section("Taking turns", (element("p", line) for line in sections.turns(comparison))),
        *_section("What limits it", (element("h3", t) + bullets(found) for t, found in sections.diagnoses(comparison))),
        *_section(
            "Published by others", (element("h3", t) + bullets(own) for t, own in sections.published(comparison))
        ),
        *_section("Settings and environment", _facts(comparison)),
        *_section(
            "Repeat it", (element("h3", t) + element("pre", "\n".join(c)) for t, c in sections.commands(comparison))
        ),
    ]
    return _document(comparison.title(), f"ignite_bench report · measured {when}", parts, sections.METHOD)


def page_of_blocks(shown: Page) -> str:
    parts = [element("p", shown.verdict, "verdict"), bullets(list(map(printable, shown.warnings)), "warnings")]
    for block in shown.blocks:
        parts += [element("h2", printable(block.title))] * bool(block.title)
        parts += [f'<div class="charts"><figure>{svg_chart(block)}</figure></div>'] if block.points else []
        parts += [f'<div class="scrolls">{table(block.table, "figures")}</div>']
        parts += [element("p", printable(note)) for note in block.notes]
    return _document(shown.title(), "ignite_bench report", parts, shown.method)


def _document(title: str, kicker: str, parts: list[str], method: str) -> str:
    style = files("ignite_bench.reports").joinpath("page.css").read_text()
    head = [HEAD, element("title", title), f"<style>\n{style}</style>\n</head>\n<body>"]
    body = [element("p", kicker, "kicker"), element("h1", title), *parts, element("footer", method)]
    return "\n".join(filter(None, [*head, *body, "</body>\n</html>\n"]))


def element(tag: str, text: str, css_class: str = "") -> str:
    return f"<{tag}{_class(css_class)}>{escape(text)}</{tag}>"


def bullets(items: list[str], css_class: str = "") -> str:
    return f"<ul{_class(css_class)}>{''.join(element('li', item) for item in items)}</ul>" if items else ""


def table(content: Table, css_class: str = "") -> str:
    def line(tag: str, cells: list[str]) -> str:
        """A narrow screen shows each cell under its column's name."""
        named = zip(content.header, cells, strict=True)
        return "".join(
            f'<{tag}{_class("number" * (name in content.numeric))} data-name="{escape(name)}">{escape(cell)}</{tag}>'
            for name, cell in named
        )

    body = "".join(f"<tr>{line('td', cells)}</tr>\n" for cells in content.rows)
    return (
        f"<table{_class(css_class)}><thead><tr>{line('th', content.header)}</tr></thead>\n<tbody>{body}</tbody></table>"
    )


def _class(name: str) -> str:
    return f' class="{name}"' if name else ""


def _section(title: str, parts: Iterable[str]) -> list[str]:
    content = list(parts)
    return [element("h2", title), *content] if content else []


def _charts(comparison: Comparison) -> list[str]:
    figures = [f"<figure>{element('figcaption', title)}{svg}</figure>" for title, svg in svg_charts(comparison.rows)]
    note = element("p", f"The charts show the first {MOST_ROWS} rows.") if len(comparison.rows) > MOST_ROWS else ""
    return [note, '<div class="charts">', *figures, "</div>"]


def _facts(comparison: Comparison) -> list[str]:
    parts = [table(differences, "facts") for differences in comparison.differences()]
    for shared in sections.shared_facts(comparison):
        pairs = "".join(f"<div>{element('dt', name)}{element('dd', value)}</div>" for name, value in shared.rows)
        parts.append(f"{element('h3', shared.header[0].capitalize())}<dl>{pairs}</dl>")
    return parts
