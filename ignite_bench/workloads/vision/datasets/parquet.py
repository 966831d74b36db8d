"""CIFAR as Hugging Face keeps it: parquet files of encoded images."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ignite_bench.common.errors import DataError
from ignite_bench.workloads.vision.datasets.cifar import CIFARS, SIDE, Cifar
from ignite_bench.workloads.vision.datasets.dataset import Dataset, PixelSplit
from ignite_bench.workloads.vision.datasets.faults import UnreadableFile
from ignite_bench.workloads.vision.datasets.images import DECODING_ERRORS, decode

LABEL_COLUMNS = {"cifar100": "fine_label", "cifar10": "label"}


def parquet_files(folder: Path, split: str) -> list[Path]:
    return sorted(folder.glob(f"{split}*.parquet"))


def cifar_in_parquet(path: Path) -> Cifar:
    with _opened(path) as file:
        columns = file.schema_arrow.names
    for name, label_column in LABEL_COLUMNS.items():
        if {"img", label_column} <= set(columns):
            return CIFARS[name]
    cause = f"its columns are {', '.join(columns)}, not CIFAR's img with label or fine_label"
    raise UnreadableFile.because(path, cause, "Save other datasets as class folders.")


def read_parquet(folder: Path, cifar: Cifar) -> Dataset:
    train, test = (_read_split(folder, split, cifar) for split in ("train", "test"))
    return Dataset(name=cifar.name, format="parquet", num_classes=cifar.num_classes, train=train, test=test)


def _read_split(folder: Path, split: str, cifar: Cifar) -> PixelSplit:
    images, labels, label_column = [], [], LABEL_COLUMNS[cifar.name]
    if not (paths := parquet_files(folder, split)):
        raise DataError(f"{folder} has no {split}*.parquet. Get a whole copy of {cifar.name}.")
    for path in paths:
        with _opened(path) as file:
            table = file.read(columns=["img", label_column])
            labels.append(cifar.check_labels(table[label_column].to_numpy(), len(table)))
            images += [_pixels(cell, row) for row, cell in enumerate(table["img"].to_pylist())]
    return PixelSplit(np.stack(images), np.concatenate(labels))


def _pixels(cell: Any, row: int) -> Any:
    try:
        image = decode(io.BytesIO(cell["bytes"] if isinstance(cell, dict) else cell))
    except (*DECODING_ERRORS, KeyError, TypeError) as error:
        raise ValueError(f"row {row} holds no readable image") from error
    if image.size != (SIDE, SIDE):
        raise ValueError(f"the image in row {row} has {image.width}x{image.height} pixels, not CIFAR's {SIDE}x{SIDE}")
    return np.asarray(image)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise DataError(f"Reading {path} needs pyarrow. Run: pip install pyarrow") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise UnreadableFile.because(path, error) from error
