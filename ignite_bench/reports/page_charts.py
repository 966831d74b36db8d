"""The chart of a fleet, a history, a tag's values or a prediction: dots, and the level that they are held against."""

import textwrap
from typing import Any

import numpy as np

from ignite_bench.common.extras import import_extra
from ignite_bench.common.text import printable
from ignite_bench.comparison.page import Block, Page
from ignite_bench.reports.charts import COLOURS, WIDTH, as_svg, styled

HEIGHT = 3.0
MOST_TICKS, MOST_NAMED, LABEL_LENGTH = 12, 4, 18
USUAL, STANDING_OUT = COLOURS[0], COLOURS[5]


def svg_chart(block: Block) -> str:
    with styled() as figure_class:
        figure = figure_class(figsize=(WIDTH, HEIGHT), layout="constrained")
        _draw(figure.subplots(), block)
        return as_svg(figure)


def page_figure(page: Page) -> Any:
    blocks = [block for block in page.blocks if block.points]
    with styled() as figure_class:
        figure = figure_class(figsize=(1.4 * WIDTH, 0.4 + HEIGHT * max(len(blocks), 1)), layout="constrained")
        figure.suptitle(textwrap.fill(page.title(), 70))
        for axes, block in zip(figure.subplots(len(blocks) or 1, squeeze=False).flat, blocks, strict=False):
            axes.set_title(textwrap.fill(printable(block.title), 80), loc="left", fontsize=10)
            _draw(axes, block)
    return figure


def _draw(axes: Any, block: Block) -> None:
    labels, values, levels, stand_out, spans = zip(*block.points, strict=True)
    names = [printable(label)[:LABEL_LENGTH] for label in labels]
    x = np.array(labels, "datetime64[s]") if block.kind == "dates" else np.arange(len(labels))
    axes.plot(x, levels, color="#888888", linewidth=1, drawstyle="steps-post")
    colours = [STANDING_OUT if flag else USUAL for flag in stand_out]
    fills = ["white" if span else colour for span, colour in zip(spans, colours, strict=True)]
    sizes = [28 if flag or len(x) < 60 else 6 for flag in stand_out]
    axes.scatter(x, values, s=sizes, c=fills, edgecolors=colours, zorder=3)
    for position, span in zip(x, spans, strict=True):
        if span:
            axes.plot([position] * 2, span, color=USUAL, linewidth=1)
    if block.kind == "dates":
        dates = import_extra("matplotlib.dates", "A chart")
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
    elif len(x) <= MOST_TICKS:
        axes.set_xticks(x, names, rotation=45, ha="right", rotation_mode="anchor")
    else:
        for number, position in enumerate(np.flatnonzero(stand_out)[:MOST_NAMED]):
            place = {"xytext": (0.25, 0.08 + 0.1 * number), "textcoords": "axes fraction", "color": STANDING_OUT}
            line = {"arrowstyle": "-", "color": "#bbbbbb", "relpos": (0, 0.5)}
            axes.annotate(names[position], (x[position], values[position]), arrowprops=line, **place)
    axes.set(xlabel=printable(block.axes[0]), ylabel=printable(block.axes[1]))
    axes.grid(axis="y")
