"""From a table or a list file to its rows, however it was saved."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from ignite_bench.workloads.vision.datasets.files import IMAGE_ENDINGS, LFS_POINTER, UnreadableFile
from ignite_bench.workloads.vision.datasets.names import tidy

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = "\t;|,"  # a tie goes to the first, as a decimal comma is no separator
SAMPLED_LINES = 200
MOST_BYTES = 2**30
PATH_WITH_SPACES = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_ENDINGS))})|.*/\S+)(?: +(.*))?", re.IGNORECASE)


class Rows(NamedTuple):
    cells: list[list[str]]  # empty rows are kept, so that a row's place gives its line
    is_spaced: bool = False  # so a class's name may have been cut into several cells


def read_rows(path: Path) -> list[Rows]:
    """Where spaces separate the cells, a second reading lets the images' paths hold spaces."""
    if path.stat().st_size > MOST_BYTES:
        raise UnreadableFile.because(path, "it is over 1 GiB, the limit for a table", "Keep only the columns needed.")
    content = path.read_bytes()
    decoded = charset_normalizer.from_bytes(content, threshold=100, cp_isolation=ENCODINGS).best()
    if decoded is None or content.startswith(LFS_POINTER):
        raise UnreadableFile.because(path, "it is not text in UTF-8, UTF-16 or Windows-1252", "Save it as UTF-8.")
    lines = io.StringIO(str(decoded), newline=None).readlines()
    try:
        return [_json_lines(lines)] if path.suffix.lower() == ".jsonl" else _separated(lines)
    except (csv.Error, ValueError, AttributeError, RecursionError) as error:
        raise UnreadableFile.because(path, error, "Correct it.") from error


def _separated(lines: list[str]) -> list[Rows]:
    sample = list(islice(filter(str.strip, lines), SAMPLED_LINES))
    separator = max(SEPARATORS, key=lambda each: _lines_of_one_width(_cells(sample, each)))
    rows = _cells(lines, separator)
    filled = [sum(map(bool, row)) for row in _cells(sample, separator) if any(row)]
    if 2 * filled.count(1) <= len(filled) or filled[0] > 1:
        return [Rows(rows)]
    single = [" ".join(filter(None, row)) for row in rows]
    spaced = [_cells([text], " ")[0] for text in single]
    if all(len(row) < 2 or row[0].lower().endswith(IMAGE_ENDINGS) for row in spaced):
        return [Rows(spaced, is_spaced=True)]
    matches = map(PATH_WITH_SPACES.fullmatch, single)
    whole = [
        [match[1], *(match[2] or "").split()] if match else row for match, row in zip(matches, spaced, strict=True)
    ]
    return [Rows(spaced, is_spaced=True), Rows(whole, is_spaced=True)]


def _cells(lines: Iterable[str], separator: str) -> list[list[str]]:
    return [list(map(tidy, row)) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]


def _lines_of_one_width(rows: list[list[str]]) -> int:
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _json_lines(lines: list[str]) -> Rows:
    records = [json.loads(line) for line in lines if line.strip()]
    keys = list(dict.fromkeys(key for record in records for key in record.keys()))  # noqa: SIM118 (refuses a list)
    return Rows(
        [keys, *([str(value) if (value := each.get(key)) is not None else "" for key in keys] for each in records)]
    )
