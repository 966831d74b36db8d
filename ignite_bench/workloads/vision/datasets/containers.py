"""What parquet files, WebDataset shards and arrays share: splits in their names, and labels that are plain values."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ignite_bench.common.errors import DataError
from ignite_bench.common.text import few
from ignite_bench.results.notices import notice
from ignite_bench.workloads.vision.datasets.dataset import Dataset, FileSplit, Member, PixelSplit, numbered
from ignite_bench.workloads.vision.datasets.files import entries, subfolders
from ignite_bench.workloads.vision.datasets.names import (
    HELD_OUT,
    TRAINING,
    Classes,
    first_split,
    missing_labels,
    one_split,
    split_of,
)

T = TypeVar("T")


class Records(NamedTuple):
    images: list[Member] | NDArray[np.uint8]
    labels: list[Any]  # None or -1 where there is none


def files_in(place: Path, endings: tuple[str, ...]) -> list[Path]:
    """`place` itself, or those in it and in its split folders."""
    if place.is_file():
        return [place] if place.name.lower().endswith(endings) else []
    folders = [place, *(folder for folder in subfolders(place) if split_of(folder.name))]
    found = (entry for folder in folders for entry in entries(folder))
    return sorted(Path(entry) for entry in found if entry.name.lower().endswith(endings) and entry.is_file())


def by_split(named: Iterable[tuple[Sequence[str], T]]) -> dict[str, list[T]]:
    """Each thing goes by the first of its names that gives a split. If none has one, all are for training."""
    splits: dict[str | None, list[T]] = defaultdict(list)
    for names, thing in named:
        splits[first_split(names)].append(thing)
    training = next((split for split in (*TRAINING, None) if split in splits), None)
    held_out = {split: splits[split] for split in HELD_OUT if split in splits}
    return ({"train": splits[training]} if training in splits else {}) | held_out


class SplitFiles(NamedTuple):
    splits: dict[str, list[Path]]
    unused: list[Path]


def split_files(place: Path, endings: tuple[str, ...]) -> SplitFiles:
    """test-00001 goes with test-00000, and test_corrupted-00000 does not."""
    files = files_in(place, endings)
    splits = by_split(([path.stem, path.parent.name], path) for path in files)
    for split, paths in splits.items():
        names = {
            path: re.split(r"[-_.]?\d", path.stem)[0] if split_of(path.stem) else path.parent.name for path in paths
        }
        if all(map(split_of, names.values())):
            chosen = one_split(list(dict.fromkeys(names.values())), place)
            splits[split] = [path for path in paths if names[path] in chosen]
    return SplitFiles(splits, sorted(set(files).difference(*splits.values())))


def assemble(
    place: Path,
    splits: Mapping[str, T],
    read: Callable[[T], Records],
    *,
    name: str,
    format: str,
    labels_from: str,
    unused: Sequence[object],
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """With `class_names`, the labels are places in that list."""
    if "train" not in splits:
        raise DataError(f"{place} has no training split, only {few(splits)}. Get the rest of the dataset.")
    train, notices = read(splits["train"]), []
    if unused:
        notices.append(notice("files_passed_over", files=len(unused), example=str(unused[0])))
    if not train.labels or (missing := _unlabelled(train)):
        cause = f"{missing:,} of its training images have no label" if train.labels else "it has no training images"
        raise DataError(f"Cannot train on {place}: {cause}. Check {labels_from}, or choose with --label_column.")
    test = Records(train.images[:0], [])
    for split in (split for split in HELD_OUT if split in splits):
        if not _unlabelled(records := read(splits[split])):
            test = records
            break
        notices.append(notice("test_split_unused", folder=f"The {split} split", cause="It lacks labels."))
    class_names, number = _numbering(place, train.labels + test.labels, class_names, labels_from)
    first, second = (_split(place, records.images, number(records.labels)) for records in (train, test))
    facts: dict[str, Any] = {"class_names": class_names, "labels_from": labels_from, "notices": tuple(notices)}
    return Dataset(name=name, format=format, train=first, test=second, **facts)


def _unlabelled(records: Records) -> int:
    missing = list(missing_labels(records.labels))
    return sum(label in missing for label in records.labels)


def _numbering(
    place: Path, labels: list[Any], names: Sequence[str] | None, labels_from: str
) -> tuple[Sequence[str], Callable[[list[Any]], NDArray[np.int64]]]:
    if odd := [label for label in labels if not isinstance(label, int | str)][:1]:
        raise DataError(
            f"In {place}, {labels_from} holds {odd[0]!r:.40}, which is not one class. "
            "Choose another with --label_column, or use --workload."
        )
    if names is None:
        if len(classes := Classes(map(str, labels))) < 2:
            raise DataError(f"By {labels_from}, {place} has only one class. Give more of the dataset.")
        return classes.names, lambda some: classes.numbers(list(map(str, some)))
    if outside := sorted(set(map(str, labels)) - set(numbered(len(names)))):
        raise DataError(f"In {place}, the label {outside[0]} is outside 0 to {len(names) - 1}. Use an intact copy.")
    return names, lambda some: np.array(some, np.int64)


def _split(place: Path, images: list[Member] | NDArray[np.uint8], labels: NDArray[np.int64]) -> FileSplit | PixelSplit:
    return FileSplit(place, images, labels) if isinstance(images, list) else PixelSplit(images, labels)
