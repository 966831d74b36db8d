"""Recognising a dataset from its files. Each format is one finder in FINDERS."""

import os
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

from ignite_bench.common.errors import DataError
from ignite_bench.workloads.vision.datasets.archives import ARCHIVE_ENDINGS, Archive
from ignite_bench.workloads.vision.datasets.cifar import BINARY, CIFARS
from ignite_bench.workloads.vision.datasets.dataset import Found
from ignite_bench.workloads.vision.datasets.folders import KAGGLE_IMAGENET, holds_class_folders, read_class_folders
from ignite_bench.workloads.vision.datasets.listing import entries, subfolders
from ignite_bench.workloads.vision.datasets.parquet import cifar_in_parquet, parquet_files, read_parquet

CIFAR_LAYOUTS = [(cifar, ending) for cifar in CIFARS.values() for ending in ("", BINARY)]
LOOKED_FOR = (
    "CIFAR-100's files (train, test) and CIFAR-10's (data_batch_1 to 5, test_batch), also as .bin or in a .tar.gz; "
    "train*.parquet; and images in one folder per class"
)


Finder = Callable[[Path, bool], list[Found]]  # takes a folder, and whether the test split must have labels


def _cifar_files(folder: Path, needs_test: bool) -> list[Found]:
    layouts = [(cifar, ending) for cifar, ending in CIFAR_LAYOUTS if cifar.is_in(folder, ending)]
    return [Found(cifar.name, folder, partial(cifar.read, folder, ending)) for cifar, ending in layouts]


def _parquet(folder: Path, needs_test: bool) -> list[Found]:
    cifars = map(cifar_in_parquet, parquet_files(folder, "train")[:1])
    return [Found(cifar.name, folder, partial(read_parquet, folder, cifar)) for cifar in cifars]


def _class_folders(folder: Path, needs_test: bool) -> list[Found]:
    found = Found("folders", folder, partial(read_class_folders, folder, needs_test))
    return [found] if holds_class_folders(folder) else []


# One that raises DataError is passed over, as it may have met only a table of something else.
FINDERS: tuple[Finder, ...] = (_cifar_files, _parquet, _class_folders)


def _archive(path: Path, needs_test: bool) -> list[Found]:
    layouts = {name: (cifar, ending) for cifar, ending in CIFAR_LAYOUTS for name in cifar.data_files(ending)}
    if (member := (archive := Archive(path)).first_among(layouts)) is None:
        return []
    cifar, ending = layouts[member]
    return [Found(cifar.name, path, partial(cifar.read, path, ending, archive))]


def locate(path: Path, wanted: str | None, needs_test: bool) -> Found:
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path, or add --dataset cifar100 or cifar10 to download.")
    found, faults = _find_all(path, needs_test)
    matching = [candidate for candidate in found if wanted in (None, candidate.name)]
    if len(matching) == 1:
        return matching[0]
    if matching:
        remedy = "Choose with --dataset, or give" if len({one.name for one in matching}) > 1 else "Give"
        raise DataError(f"There is {_listing(matching)}. {remedy} the path of the one that you mean.")
    if found:
        raise DataError(f"--dataset {wanted} was asked for, but there is only {_listing(found)}. Change one of them.")
    if faults:  # with nothing else to use, a damaged archive or parquet file is the likely cause
        raise faults[0]
    raise DataError(f"Found no dataset in {path}. Looked for {LOOKED_FOR}.\n{_advice(path)}")


def _find_all(path: Path, needs_test: bool) -> tuple[list[Found], list[DataError]]:
    faults = []

    def find(places: list[Path], *finders: Finder) -> Iterator[Found]:
        for place, finder in product(places, finders):
            try:
                yield from finder(place, needs_test)
            except DataError as fault:
                faults.append(fault)

    packed = list(find(_archives(path), _archive))
    unpacked = (list(find([path], *FINDERS)) or list(find(_below(path), *FINDERS))) if path.is_dir() else []
    # An archive often lies beside its unpacked copy.
    return unpacked + [found for found in packed if found.name not in {one.name for one in unpacked}], faults


def _below(path: Path) -> list[Path]:
    folders = [path / name for name in subfolders(path)] + [path.joinpath(*KAGGLE_IMAGENET[i:]) for i in (0, 1)]
    return [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]


def _archives(path: Path) -> list[Path]:
    files = sorted(Path(entry) for entry in entries(path)) if path.is_dir() else [path]
    return [file for file in files if file.name.lower().endswith(ARCHIVE_ENDINGS) and file.is_file()]


def _listing(found: list[Found]) -> str:
    return " and ".join(f"{one.name} in {one.path}" for one in found)


def _advice(path: Path) -> str:
    for archive in _archives(path):
        command = shlex.join(["tar", "-xf", str(archive), "-C", str(archive.parent)])
        return f"Only CIFAR is read in place. Unpack this, and give the folder: {command}"
    if path.is_file():
        return "Give the folder that holds the dataset; unpack a zip file first."
    return "To download CIFAR, give a new or empty folder and --dataset cifar100 or cifar10."
