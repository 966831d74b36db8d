"""Text for a terminal."""

import textwrap
from collections.abc import Collection


def wrapped(text: str, indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(100, indent, f"{indent}  ", break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(text)


def printable(text: object) -> str:
    """Names come from files and users, and may hold line breaks, terminal codes or broken Unicode."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def few(names: Collection[object], most: int = 3) -> str:
    shown = [str(name) for name, _ in zip(names, range(most), strict=False)]
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")
