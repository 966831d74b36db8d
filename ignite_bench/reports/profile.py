"""A profile's tables and charts, and the sentences that go with them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ignite_bench.common import units
from ignite_bench.common.text import printable
from ignite_bench.common.units import MEMORY_PARTS
from ignite_bench.comparison.explanation import KINDS, Kind
from ignite_bench.comparison.tables import Table
from ignite_bench.reports.charts import COLOURS, WIDTH, as_svg, styled
from ignite_bench.results.records import Memory, Profile, ProfileRow

NAME_LENGTH, MOST_NAMED, MOST_BARS = 48, 5, 8


def time_table(profile: Profile, kind: Kind, most: int) -> Table:
    """The largest rows, and one for all others."""
    rows, step, peak = profile[kind], profile["step_seconds"] or 1, profile["peak_flops_per_second"]
    shown = rows if len(rows) <= most + 1 else rows[:most]
    lines = []
    for row in shown:
        rate = row.get("flops", 0) / row["seconds"] if row["seconds"] else 0
        backward = row.get("backward_seconds", 0) / row["seconds"] if row["seconds"] else 0
        cells = [row_name(row), units.duration(row["seconds"]), f"{row['seconds'] / step:.1%}"]
        cells += [f"{backward:.0%}" if backward else "", units.flops(rate) if rate else ""]
        lines.append([*cells, f"{rate / peak:.0%}" if rate and peak else ""])
    if rest := rows[len(shown) :]:
        seconds = sum(row["seconds"] for row in rest)
        lines.append([f"{len(rest):,} more", units.duration(seconds), f"{seconds / step:.1%}", "", "", ""])
    header = [kind.removesuffix("s"), "time", "share", "in backward", "arithmetic", "of the peak"]
    filled = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    header, *lines = map(list, zip(*filled, strict=True)) if filled else [header]
    return Table(header, lines, frozenset(header[1:]))


def row_name(row: ProfileRow) -> str:
    name = row["name"] if len(row["name"]) <= NAME_LENGTH else row["name"][: NAME_LENGTH - 1] + "…"
    kind = row.get("kind", "") if not name.startswith("(") and row.get("kind") != name else ""
    words = " x ".join(filter(None, (str(row["count"]) if row.get("count", 1) > 1 else "", kind)))
    return printable(f"{name} ({words})" if words else name)


def profile_notes(profile: Profile) -> list[str]:
    overhead, card = profile.get("overhead", 0), profile["peak_published_for"]
    notes = [
        f"A profiled step took {units.duration(profile['step_seconds'])}, {abs(overhead):.0%} "
        f"{'more' if overhead >= 0 else 'less'} than a measured one; that is the profiler's overhead, and noise."
    ]
    if (peak := profile["peak_flops_per_second"]) and any("flops" in row for row in profile["modules"]):
        notes.append(f"The peak is {units.flops(peak)}, {f'as published for the {card}' if card else 'measured here'}.")
    for row in profile["modules"][:MOST_NAMED]:
        if slowest := row.get("slowest"):
            notes.append(f"Of {row['name']}, {slowest['name']} takes {units.duration(slowest['seconds'])}.")
    if hidden_by := profile["hidden_by"]:
        left = "its kernels" if "graph" in hidden_by else "the operators that it calls, the optimizer and the data"
        notes.append(
            f"Under {hidden_by}, time can be attributed only to {left}. For modules, arithmetic and memory, "
            "profile without it."
        )
    return list(map(printable, notes))


def memory_table(memory: Memory, title: str = "tensors at their peak") -> Table:
    sizes = _parts_of(memory) | {"peak": memory["peak"]}
    lines = [[part, units.large_memory(size), f"{size / (memory['peak'] or 1):.0%}"] for part, size in sizes.items()]
    return Table([title, "memory", "share"], lines, frozenset(("memory", "share")))


def activations_table(memory: Memory, most: int) -> Table:
    total = memory["kept_for_backward"] or 1
    lines = [
        [printable(each["name"]), units.large_memory(each["bytes"]), f"{each['bytes'] / total:.0%}"]
        for each in memory["modules"][:most]
    ]
    return Table(["activations, by their module", "memory", "share"], lines, frozenset(("memory", "share")))


def svg_profile(profile: Profile) -> list[tuple[str, str]]:
    """Each chart's title and its SVG element."""
    drawn = []
    with styled() as figure_class:
        for title, bars, axis in _bar_charts(profile):
            figure = figure_class(figsize=(WIDTH, 0.9 + 0.36 * len(bars)), layout="constrained")
            _draw_bars(figure.subplots(), bars, axis)
            drawn.append((title, as_svg(figure)))
    return drawn


class Bar(NamedTuple):
    label: str
    parts: dict[str, float]  # by what the legend calls them


def _bar_charts(profile: Profile) -> Iterator[tuple[str, list[Bar], str]]:
    for kind in KINDS:
        bars = []
        for row in profile[kind][:MOST_BARS]:
            backward = 1000 * row.get("backward_seconds", 0)
            parts = {"forward and other": max(0, 1000 * row["seconds"] - backward), "backward": backward}
            label = f"{row_name(row)}: {units.duration(row['seconds'])}"
            bars.append(Bar(label, parts if kind == "modules" else {"": 1000 * row["seconds"]}))
        yield f"Time by {kind.removesuffix('s')}", bars, "ms in a step"
    if memory := profile["memory"]:
        by_module = {printable(each["name"]): each["bytes"] for each in memory["modules"][: len(MEMORY_PARTS)]}
        for title, sizes in (("Tensors at their peak", _parts_of(memory)), ("Activations by module", by_module)):
            if sizes:
                yield title, [Bar(f"{n}: {units.large_memory(s)}", {"": s / 2**20}) for n, s in sizes.items()], "MiB"


def _draw_bars(axes: Any, bars: Sequence[Bar], axis: str) -> None:
    starts = [0.0] * len(bars)
    for name, colour in zip(bars[0].parts if bars else (), COLOURS, strict=False):
        widths = [bar.parts[name] for bar in bars]
        axes.barh(range(len(bars)), widths, 0.36, left=starts, color=colour, label=name)
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    for position, bar in enumerate(bars):  # above it, where a long name takes no room from it
        axes.text(0, position - 0.2, f" {bar.label}", va="bottom", fontsize=9, in_layout=False)
    axes.set(yticks=[], ylim=(len(bars) - 0.6, -0.8), xlabel=axis)
    axes.grid(axis="x")
    if bars and len(bars[0].parts) > 1:
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)


def _parts_of(memory: Memory) -> dict[str, int]:
    return {part: memory[part] for part in MEMORY_PARTS}  # type: ignore[literal-required]
