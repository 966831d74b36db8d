"""Decoding only the top of a JPEG. A decoder stops at the height in the header, so a smaller one is written there."""

import struct
from collections.abc import Callable

START, END, BASELINE_FRAME = b"\xff\xd8", b"\xff\xd9", 0xFFC0
BEFORE_THE_FRAME = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}  # tables, comments, metadata
USUAL_SIDES = range(16, 5000)
CONTEXT_ROWS = 4  # colour is interpolated from the rows below


def cut_below(content: bytes, rows_needed: Callable[[int, int], int]) -> bytes:
    """`rows_needed` gets the height and width. Anything but a baseline JPEG is returned whole, without asking it."""
    if not (content.startswith(START) and content.endswith(END)):  # a truncated file must fail wherever the crop is
        return content
    position = len(START)
    while position + 9 <= len(content):
        marker, length, _, height, width = struct.unpack_from(">HHBHH", content, position)
        # Whether a file is past the limits on size and shape must not depend on the cut.
        if marker == BASELINE_FRAME and all(side in USUAL_SIDES for side in (height, width)):
            kept = min(height, rows_needed(height, width) + CONTEXT_ROWS)
            return b"".join((content[: position + 5], struct.pack(">H", kept), content[position + 7 :]))
        if marker not in BEFORE_THE_FRAME:
            break
        position += 2 + length
    return content
