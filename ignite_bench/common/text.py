"""Text for a terminal."""

import textwrap


def wrapped(text: str, indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(100, indent, f"{indent}  ", break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(text)


def printable(text: object) -> str:
    """Names come from files and users, and may hold line breaks, terminal codes or broken Unicode."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
