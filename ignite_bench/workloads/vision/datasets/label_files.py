"""Tables that give the class of each image in a flat folder, such as Kaggle's and Tiny-ImageNet's."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ignite_bench.common.errors import DataError
from ignite_bench.workloads.vision.datasets.faults import UnreadableFile
from ignite_bench.workloads.vision.datasets.listing import IMAGE_ENDINGS

SEPARATORS = "\t,;| "  # the first that a line has
BOX = r" +-?[\d.]+( .*)?"  # the coordinates that may follow a class


def comparable(name: str) -> str:
    """macOS stores an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def read_labels(path: Path, images: Sequence[str], classes: Mapping[str, int]) -> list[int]:
    """The first column names the image, with or without its ending; the second is its class, perhaps with boxes."""
    wanted = {_image_key(image) for image in images}
    if len(wanted) < len(images):
        raise DataError(f"{path} cannot tell apart images that differ only in folder or ending. Rename them.")
    labels: dict[str, int] = {}
    for line, cells in _rows(path):
        if (image := _image_key(cells[0])) not in wanted:
            continue  # a title row, or an image that this copy lacks
        text = comparable(cells[1]) if len(cells) > 1 else ""
        label = classes.get(text, classes.get(re.sub(BOX, "", text)))
        if label is None:
            cause = f"line {line} gives {cells[0]} the class {text!r}, which has no folder in the training set"
            raise UnreadableFile.because(path, cause, "Correct the line, or remove the image.")
        if labels.setdefault(image, label) != label:
            raise UnreadableFile.because(path, f"line {line} gives {cells[0]} a second class", "Keep one.")
    if missing := [image for image in images if _image_key(image) not in labels]:
        cause = f"it has no label for {missing[0]} ({len(missing):,} of {len(images):,} images have none)"
        raise UnreadableFile.because(path, cause, "Give each image a line: its name, then its class.")
    return [labels[_image_key(image)] for image in images]


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")  # as Excel saves it
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if line:
            separator = next((separator for separator in SEPARATORS if separator in line), " ")
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            except csv.Error as error:
                raise UnreadableFile.because(path, f"line {number}: {error}") from error
            if separator == " ":  # which a class's name may hold too
                cells = [cells[0], " ".join(cells[1:])]
            yield number, [cell.strip() for cell in cells]


def _image_key(name: str) -> str:
    name = comparable(name).replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name
