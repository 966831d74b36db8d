"""The held-out images' classes from tables, which must speak of the training set's classes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ignite_bench.common.errors import DataError
from ignite_bench.common.text import few
from ignite_bench.workloads.vision.datasets.files import UnreadableFile
from ignite_bench.workloads.vision.datasets.folders.label_columns import by_image, is_titled_label, possible_columns
from ignite_bench.workloads.vision.datasets.folders.listings import Column, Listing
from ignite_bench.workloads.vision.datasets.names import Classes, comparable

BOX = r" +-?[\d.]+( .*)?"  # the coordinates that may follow a class
Lookup = Callable[[str], int | None]


class Numbering(NamedTuple):
    classes: Mapping[str, int]  # by the number that tables use
    are_guessed: bool

    def find(self, text: str) -> int | None:
        return self.classes.get(comparable(text))


def number_classes(
    training: Sequence[Listing], labels: Mapping[str, str], classes: Classes, orders: Mapping[Path, list[str]]
) -> Numbering:
    """As a table of the training images does; else from 0 in the classes' order. `orders` are lists of their names."""
    for listing in training:
        names = [labels.get(file, "") for file in listing.files]
        for column in listing.columns:
            pairs = {(comparable(value), name) for value, name in zip(column.values, names, strict=True) if name}
            if len(pairs) == len(dict(pairs)) == len(classes) and all(number.isdecimal() for number, _ in pairs):
                return Numbering({number: classes.names.index(name) for number, name in pairs}, are_guessed=False)
    for path, names in orders.items():
        if list(map(classes.find, names)) != list(range(len(classes))):
            raise DataError(
                f"The held-out images' class numbers could follow {path} or the sorted folders, whose orders differ. "
                "Put the classes' names in their place."
            )
    return Numbering({str(number): number for number in range(len(classes))}, are_guessed=True)


def held_out_labels(
    listings: Sequence[Listing],
    files: Sequence[str],
    classes: Classes,
    trained_on: Column | None,
    asked: str | None,
    numbering: Callable[[], Numbering],
) -> tuple[dict[str, int], str] | None:
    """Each file's class, and the source. `numbering` gives the class of each number, for tables without names."""
    found = [(listing, column) for listing in listings for column in _candidates(listing, trained_on, asked)]
    if not found:
        return None

    def by_name(text: str) -> int | None:
        return number if (number := classes.find(text)) is not None else classes.find(re.sub(BOX, "", text))

    lookup: Lookup = by_name
    usable = list(_usable(found, lookup))
    if not usable and any(comparable(column.values[0]).isdecimal() for _, column in found):
        numbers = numbering()
        lookup = numbers.find
        usable = list(_usable(found, lookup))
        seen = {label for _, labels in usable for label in labels.values()}
        if usable and numbers.are_guessed and 0 not in seen:
            cause = "its class numbers could count from 0 or from 1"
            raise UnreadableFile.because(usable[0][0], cause, "Put the classes' names in their place.")
    if not usable:
        raise _unknown_class(*found[0], lookup)
    labels: dict[str, int] = {}
    for path, own in usable:
        if any(labels.setdefault(file, label) != label for file, label in own.items()):
            raise DataError(f"Both {usable[0][0]} and {path} could hold the labels. Choose with --labels.")
    if missing := [file for file in files if file not in labels]:
        cause = f"it has no label for {missing[0]} ({len(missing):,} of {len(files):,} images have none)"
        raise UnreadableFile.because(usable[0][0], cause, "Give each image a line: its name, then its class.")
    return labels, few([path for path, _ in usable])


def _candidates(listing: Listing, trained_on: Column | None, asked: str | None) -> list[Column]:
    columns = [column for column in possible_columns(listing) if any(column.values)]
    if asked and (named := [column for column in listing.columns if column.is_called(asked) and any(column.values)]):
        return named
    if trained_on and trained_on.title:
        if same := [column for column in columns if column.is_called(trained_on.title)]:
            return same
        return [] if asked else [column for column in columns if is_titled_label(column) or not column.title]
    if titled := list(filter(is_titled_label, columns)):
        return titled
    # Under an unknown title, numbers may be anything.
    return [column for column in columns if len(columns) == 1 or not (column.title and column.values[0].isdecimal())]


def _usable(found: Sequence[tuple[Listing, Column]], lookup: Lookup) -> Iterator[tuple[Path, dict[str, int]]]:
    """Of each table, the first column that holds only known classes."""
    done = set()
    for listing, column in found:
        known = {value: lookup(value) for value in set(column.values) if value}
        if listing.path not in done and None not in known.values():
            done.add(listing.path)
            numbers = by_image(listing, [str(known.get(value, "")) for value in column.values])
            yield listing.path, {file: int(number) for file, number in numbers.items()}


def _unknown_class(listing: Listing, column: Column, lookup: Lookup) -> UnreadableFile:
    row = next(row for row, value in enumerate(column.values) if value and lookup(value) is None)
    name = listing.files[row].rpartition("/")[2]
    cause = f"line {listing.lines[row]} gives {name} the class {column.values[row]!r}, which the training set lacks"
    return UnreadableFile.because(listing.path, cause, "Correct the line, or remove the image.")
