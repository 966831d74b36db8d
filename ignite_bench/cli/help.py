"""The help text, derived from the tables of commands and options."""

import textwrap
from itertools import groupby

from ignite_bench.cli.commands import COMMANDS, MANY
from ignite_bench.records.config import OPTIONS
from ignite_bench.records.recipes import DEFAULT_RECIPE, RECIPES

WIDTH = 100
INDENT = " " * 26

INTRODUCTION = """\
Benchmarks the training of an image classifier.

Usage: python -m ignite_bench COMMAND [OPTIONS]
"""

CLOSING = """\
--batch_size and --batch-size both work. Turn a switch off with --name=false or --no-name.
Exit codes: 0 done; 1 the run failed; 2 bad arguments, data or environment; 3 slower and
4 cannot tell (compare --fail_if_slower); 130 interrupted."""


def help_text() -> str:
    lines = [INTRODUCTION, "Commands:"]
    for name, command in COMMANDS.items():
        usage = " ".join(f"[{positional.upper()}" for positional in command.positionals)
        usage = MANY.upper() if MANY in command.positionals else usage + "]" * len(command.positionals)
        lines += _entry(f"{name} {usage}", command.help)
        for flag, option in command.own_options.items():
            lines += _entry(f"  --{flag} {option.kind.placeholder}", option.help)
    recipe_defaults = RECIPES[DEFAULT_RECIPE].defaults
    for group, options in groupby(OPTIONS.items(), key=lambda item: item[1].group):
        lines += ["", f"{group.capitalize()}:"]
        for name, option in options:
            default = (
                f" Default: the recipe's ({str(recipe_defaults[name]).lower()})." if name in recipe_defaults else ""
            )
            lines += _entry(f"--{name} {option.kind.placeholder}", option.help + default)
    return "\n".join([*lines, "", CLOSING])


def _entry(term: str, explanation: str) -> list[str]:
    term = f"  {term}".rstrip()
    lines = textwrap.wrap(explanation, WIDTH, initial_indent=INDENT, subsequent_indent=INDENT, break_on_hyphens=False)
    if len(term) + 2 > len(INDENT):
        return [term, *lines]
    return [term + lines[0][len(term) :], *lines[1:]]
