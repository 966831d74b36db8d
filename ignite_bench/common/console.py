"""Printing that cannot end a run."""

import os
import sys
from contextlib import suppress
from typing import TextIO


def show(text: str, stream: TextIO | None) -> bool:
    """False if nobody can read it: the pipe is closed, the terminal gone or the disk full."""
    if stream is None:
        return False
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except (OSError, ValueError):
        return False
    return True


def show_answer(text: str) -> bool:
    """For a command whose output is all that it leaves, and which therefore fails without it."""
    if not (is_shown := show(text, sys.stdout)):
        show("Error: Cannot write to standard output. Check where it leads.", sys.stderr)
    return is_shown


def drop_unwritten(stream: TextIO | None) -> None:
    """At exit, Python would try once more, print a complaint and change the exit code to 120."""
    try:
        if stream:
            stream.flush()
    except OSError:
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # type: ignore[union-attr]
