"""Decoding one image."""

import io
import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from ignite_bench.workloads.vision.datasets.dataset import Encoded, Source, bytes_of, size_of
from ignite_bench.workloads.vision.datasets.files import UnreadableFile

# Recognised by content, whatever the file is called. Some of Pillow's other formats start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF")
MOST_PIXELS = 150_000_000
LONGEST_ASPECT = 1000  # evaluation enlarges the short side, and the long one with it
LARGEST_FILE_TO_CUT = 2**24  # bytes; it is read whole
SKIP_REMEDY = "Replace or remove it, or add --skip_corrupt."
DECODING_ERRORS = (OSError, EOFError, ValueError, SyntaxError, Image.DecompressionBombError)
START, END, BASELINE_FRAME = b"\xff\xd8", b"\xff\xd9", 0xFFC0
BEFORE_THE_FRAME = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}  # tables, comments, metadata
USUAL_SIDES = range(16, 5000)
CONTEXT_ROWS = 4  # colour is interpolated from the rows below


def open_image(source: Source, rows_needed: Callable[[int, int], int] | None = None) -> Image.Image:
    """In RGB. If `rows_needed` is called, with the height and width, the rows below its answer may be missing."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    try:
        return decode(_file_of(source, rows_needed))
    except DECODING_ERRORS as error:
        cause = "it is not an image in a known format" if isinstance(error, UnidentifiedImageError) else error
        place = source if isinstance(source, str) else f"{source.name} in {source.file}"
        raise UnreadableFile.because(place, cause, SKIP_REMEDY) from error


def _file_of(image: Encoded, rows_needed: Callable[[int, int], int] | None) -> str | IO[bytes]:
    if rows_needed and size_of(image) <= LARGEST_FILE_TO_CUT:
        return io.BytesIO(cut_below(bytes_of(image), rows_needed))
    return image if isinstance(image, str) else io.BytesIO(image.read())


def open_images(sources: Iterable[Source], threads: int) -> Iterator[Image.Image | UnreadableFile]:
    """In order, and only a few ahead of the caller."""

    def attempt(source: Source) -> Image.Image | UnreadableFile:
        try:
            return open_image(source)
        except UnreadableFile as error:
            return UnreadableFile(str(error))  # without the traceback, which holds on to the pixels

    remaining = iter(sources)
    with ThreadPoolExecutor(threads) as pool:
        while chunk := list(islice(remaining, 16 * threads)):
            yield from (pool.map if threads > 1 else map)(attempt, chunk)


def decode(file: str | IO[bytes]) -> Image.Image:
    with Image.open(file, formats=FORMATS) as image:
        if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_ASPECT * min(image.size):
            raise ValueError(
                f"its {image.width:,}x{image.height:,} pixels are past the limit of {MOST_PIXELS:,}, "
                f"or of sides {LONGEST_ASPECT:,} to 1"
            )
        image.load()
        return _as_rgb(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P":  # straight to RGB, Pillow warns about a palette with transparency
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def cut_below(content: bytes, rows_needed: Callable[[int, int], int]) -> bytes:
    """A decoder stops at the height in the header, so a smaller one is written there.

    `rows_needed` gets the height and width. Anything but a baseline JPEG is returned whole, without asking it.
    """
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
