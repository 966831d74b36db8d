"""Matching a table's rows with image files."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ignite_bench.common.errors import DataError
from ignite_bench.workloads.vision.datasets.files import IMAGE_ENDINGS
from ignite_bench.workloads.vision.datasets.folders.tables import Rows
from ignite_bench.workloads.vision.datasets.labels import missing_labels
from ignite_bench.workloads.vision.datasets.names import (
    ID_COLUMN,
    IMAGE_COLUMN,
    LABEL_COLUMN,
    comparable,
    letters,
    split_of,
)

AMBIGUOUS = ""  # in place of a file, where a name fits several
SAMPLED_ROWS = 5000
Matches = dict[int, str]  # the file of each row that has one


class Column(NamedTuple):
    number: int  # from 1
    title: str | None
    values: list[str]

    def __str__(self) -> str:
        return f"column {self.title or self.number}"

    def is_called(self, name: str) -> bool:
        return comparable(name) in (str(self.number), comparable(self.title or ""))


@dataclass(frozen=True)
class Listing:
    """The rows of a table that name an image."""

    path: Path
    split: str | None  # that its own name or folder gives
    lines: list[int]
    files: list[str]
    columns: list[Column]  # the others

    def only(self, keeps: Sequence[bool]) -> "Listing":
        rows = [row for row, is_kept in enumerate(keeps) if is_kept]
        columns = [column._replace(values=[column.values[row] for row in rows]) for column in self.columns]
        return Listing(self.path, self.split, [self.lines[r] for r in rows], [self.files[r] for r in rows], columns)


class Index:
    """Finds an image by the end of its path, with or without its ending."""

    def __init__(self, files: list[str]) -> None:
        self.files = files  # sorted
        self._by_depth: dict[int, dict[str, str]] = {}

    def below(self, folder: str) -> "Index":
        return Index(self.files[bisect_left(self.files, f"{folder}/") : bisect_left(self.files, f"{folder}0")])

    def match(self, cells: Sequence[str]) -> Matches:
        """Drops as few leading folders as it must, and equally many in every row."""
        paths = [_parts(cell) for cell in cells]
        for dropped in range(max(map(len, paths), default=0)):
            found = {
                row: file
                for row, parts in enumerate(paths)
                if len(parts) > dropped
                and (file := self._at_depth(len(parts) - dropped).get("/".join(parts[dropped:]))) is not None
            }
            if found:
                return found
        return {}

    def _at_depth(self, depth: int) -> dict[str, str]:
        if depth not in self._by_depth:
            known = self._by_depth[depth] = {}
            for file in self.files:
                if file.count("/") + 1 >= depth:
                    key = "/".join(_parts("/".join(file.split("/")[-depth:])))
                    known[key] = AMBIGUOUS if key in known else file
        return self._by_depth[depth]


def match_rows(path: Path, split: str | None, rows: Rows, index: Index, image_column: str | None) -> Listing | None:
    options = list(_image_columns(rows.cells, index))
    if not options:
        return None
    number, matches, header = _chosen(path, rows.cells, options, image_column)
    matched = [_without_empty_end(rows.cells[row]) for row in matches]
    title = letters(_cell(header, number))
    if (
        title
        and comparable(matched[0][number]).isdecimal()
        and not (IMAGE_COLUMN.fullmatch(title) or ID_COLUMN.fullmatch(title))
    ):
        split = None  # the epochs in val_log.csv are no images
    are_words = not header and not any(cell.isdecimal() or split_of(cell) for cell in matched[0][number + 1 :])
    if rows.is_spaced and (are_words or len(set(map(len, matched))) > 1):
        matched = [[*cells[: number + 1], " ".join(cells[number + 1 :])] for cells in matched]
    columns = [
        Column(other + 1, _cell(header, other) or None, _blanked([_cell(cells, other) for cells in matched]))
        for other in range(max(map(len, matched)))
        if other != number
    ]
    return Listing(path, split, [row + 1 for row in matches], list(matches.values()), columns)


class _Option(NamedTuple):
    number: int
    matches: Matches
    header: list[str]


def _image_columns(rows: list[list[str]], index: Index) -> Iterator[_Option]:
    sample = rows[:: len(rows) // SAMPLED_ROWS + 1]
    for number in range(max(map(len, sample), default=0)):
        values = [cell for cells in sample if (cell := _cell(cells, number))]
        # A column of classes or sizes repeats itself, and may hit the name of an image by chance.
        is_varied = 4 * len(set(values)) > len(values) or any(name.lower().endswith(IMAGE_ENDINGS) for name in values)
        if is_varied and (matches := index.match([_cell(cells, number) for cells in rows])):
            yield _Option(number, matches, _header(rows, min(matches), number))


def _chosen(path: Path, rows: list[list[str]], options: list[_Option], asked: str | None) -> _Option:
    columns = {option.number: Column(option.number + 1, _cell(option.header, option.number), []) for option in options}
    if named := [option for option in options if asked and columns[option.number].is_called(asked)]:
        return named[0]

    def evidence(option: _Option) -> tuple[bool, bool, int]:
        """A row number or a class number can equal a file's name, so a bare number counts least."""
        text = _cell(rows[min(option.matches)], option.number)
        title = letters(columns[option.number].title or "")
        rank = 2 if IMAGE_COLUMN.fullmatch(title) else 0 if not title or LABEL_COLUMN.fullmatch(title) else 1
        return AMBIGUOUS not in option.matches.values(), not comparable(text).isdecimal(), rank

    sizes = {option.number: len(set(option.matches.values())) for option in options}
    options = [option for option in options if 2 * sizes[option.number] >= max(sizes.values())]
    best = [option for option in options if evidence(option) == max(map(evidence, options))]
    if others := [option for option in best if option.matches != best[0].matches]:
        raise DataError(
            f"In {path}, both {columns[best[0].number]} and {columns[others[0].number]} could name the images. "
            "Choose with --image_column."
        )
    return best[0]


def _header(rows: list[list[str]], first_match: int, image_column: int) -> list[str]:
    """Above the first match there may be a title, and rows for images that this copy lacks."""
    width = len(_without_empty_end(rows[first_match]))
    by_known_titles = defaultdict(list)
    for cells in rows[: min(first_match, 50)]:
        name = _cell(cells, image_column)
        is_data = not name or name.lower().endswith(IMAGE_ENDINGS) or any(map(str.isdecimal, name))
        if not is_data and len(_without_empty_end(cells)) >= width:
            titles = map(letters, cells)
            known = sum(
                any(form.fullmatch(title) for form in (LABEL_COLUMN, IMAGE_COLUMN, ID_COLUMN)) for title in titles
            )
            by_known_titles[known].append(cells)
    return by_known_titles[max(by_known_titles)][-1] if by_known_titles else []


def _blanked(values: list[str]) -> list[str]:
    missing = missing_labels(values)
    return ["" if value in missing else value for value in values]


def _parts(name: str) -> list[str]:
    if name.lower().endswith(IMAGE_ENDINGS):
        name = name.rpartition(".")[0]
    return [comparable(part) for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _cell(cells: Sequence[str], number: int) -> str:
    return cells[number] if number < len(cells) else ""


def _without_empty_end(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]
