"""Writes options.md from the options' declarations: python docs/option_table.py"""

from dataclasses import fields
from pathlib import Path

from ignite_bench.cli.help import explanation_of
from ignite_bench.options.config import OPTIONS
from ignite_bench.options.declarations import GROUPS
from ignite_bench.options.option import Trait

INTRODUCTION = """\
# Options

Every run, sweep and Python call takes these. Unless its row says otherwise, an option can be swept, must be the same on
every node, and must be the same when a run is resumed. "The recipe's" default is shown for `cifar100`.
"""
WORDS = {
    Trait.WORK: "other work in a comparison",
    Trait.NEVER_SWEPT: "never swept",
    Trait.OUTPUT | Trait.FREE_ON_RESUME: "may change on resuming",
    Trait.OUTPUT | Trait.FREE_BY_RANK: "may differ between nodes",
    Trait.ON_FOR_ALL_RANKS: "on for all nodes or none",
}


def row(name: str) -> str:
    option = OPTIONS[name]
    rules = "; ".join(words for traits, words in WORDS.items() if option.traits & traits)
    cells = [f"`{f'--{name} {option.kind.placeholder}'.strip()}`", explanation_of(name), rules]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def page() -> str:
    parts = [INTRODUCTION]
    for title, group in GROUPS.items():
        rows = "".join(row(declared.name) for declared in fields(group))
        parts.append(f"## {title.capitalize()}\n\n| option | meaning | rules |\n| --- | --- | --- |\n{rows}")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page())
