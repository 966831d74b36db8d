"""The help text, derived from the tables of commands and options."""

import ast
import inspect
import textwrap
from dataclasses import fields
from functools import cache
from typing import Any

from ignite_bench.cli.commands import COMMANDS, MANY
from ignite_bench.options import declarations
from ignite_bench.options.command_line import as_typed
from ignite_bench.options.config import OPTIONS
from ignite_bench.options.declarations import GROUPS
from ignite_bench.options.recipes import DEFAULT_RECIPE, RECIPES

WIDTH = 100
INDENT = " " * 26

INTRODUCTION = """\
Benchmarks the training of an image classifier, or of your own workload.

Usage: python -m ignite_bench COMMAND [OPTIONS]
"""

CLOSING = """\
--batch_size and --batch-size both work. Turn a switch off with --name=false or --no-name.
Exit codes: 0 done; 1 the run failed; 2 bad arguments, data or environment; 3 a regression and
4 cannot tell (compare --fail_if_...); 130 interrupted."""


def help_text() -> str:
    lines = [INTRODUCTION, "Commands:"]
    for name, command in COMMANDS.items():
        usage = " ".join(f"[{positional.upper()}" for positional in command.positionals)
        usage = MANY.upper() if MANY in command.positionals else usage + "]" * len(command.positionals)
        lines += _entry(f"{name} {usage}", command.help)
        for flag, option in command.own_options.items():
            lines += _entry(f"  --{flag} {option.kind.placeholder}", option.help)
    for title, group in GROUPS.items():
        lines += ["", f"{title.capitalize()}:"]
        for declared in fields(group):
            lines += _entry(
                f"--{declared.name} {OPTIONS[declared.name].kind.placeholder}", explanation_of(declared.name)
            )
    return "\n".join([*lines, "", CLOSING])


def explanation_of(name: str) -> str:
    defaults = RECIPES[DEFAULT_RECIPE].defaults
    return _docstrings()[name] + (f" Default: the recipe's ({as_typed(defaults[name])})." if name in defaults else "")


@cache
def _docstrings() -> dict[str, str]:
    """Python keeps none for a field, so they are read from the source."""
    classes = [node for node in ast.parse(inspect.getsource(declarations)).body if isinstance(node, ast.ClassDef)]
    pairs: list[Any] = [pair for group in classes for pair in zip(group.body[::2], group.body[1::2], strict=True)]
    return {declared.target.id: " ".join(docstring.value.value.split()) for declared, docstring in pairs}


def _entry(term: str, explanation: str) -> list[str]:
    term = f"  {term}".rstrip()
    lines = textwrap.wrap(explanation, WIDTH, initial_indent=INDENT, subsequent_indent=INDENT, break_on_hyphens=False)
    if len(term) + 2 > len(INDENT):
        return [term, *lines]
    return [term + lines[0][len(term) :], *lines[1:]]
