"""A dataset, whatever it was read from."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ignite_bench.results.records import DatasetFacts, Notice

Source = NDArray[np.uint8] | str  # an image's pixels, or the path of its file
SAMPLED_FILES = 16  # stored fingerprints depend on it


@dataclass(frozen=True)
class PixelSplit:
    """Small square images, in memory."""

    images: NDArray[np.uint8]  # (samples, height, width, 3)
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def sources(self, indices: NDArray[np.int64]) -> list[Source]:
        return list(self.images[indices])

    def select(self, indices: NDArray[np.int64]) -> "PixelSplit":
        return PixelSplit(self.images[indices], self.labels[indices])

    def content(self) -> list[bytes | memoryview]:
        return [str(self.images.shape).encode(), np.ascontiguousarray(self.images).reshape(-1).data]


@dataclass(frozen=True)
class FileSplit:
    """Images that are decoded each time they are shown."""

    folder: Path
    names: list[str]  # relative to `folder`
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def sources(self, indices: NDArray[np.int64]) -> list[Source]:
        return [f"{self.folder}/{self.names[index]}" for index in indices]

    def select(self, indices: NDArray[np.int64]) -> "FileSplit":
        return FileSplit(self.folder, [self.names[index] for index in indices], self.labels[indices])

    def sample(self) -> NDArray[np.int64]:
        """The indices of a few files, evenly spread."""
        return np.arange(0, len(self), len(self) // SAMPLED_FILES + 1)

    def content(self) -> list[bytes | memoryview]:
        """A sample only: reading every file would take as long as an epoch."""
        contents: list[bytes | memoryview] = []
        for index in self.sample():
            with suppress(OSError):  # the loader reports it, or skips it
                contents.append((self.folder / self.names[index]).read_bytes())
        return contents


@dataclass(frozen=True)
class NoiseSplit:
    """Stands for one batch of noise that is shown again and again."""

    samples: int

    def __len__(self) -> int:
        return self.samples

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.zeros(0, np.int64)

    def content(self) -> list[bytes | memoryview]:
        return []


Split = PixelSplit | FileSplit | NoiseSplit


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    format: str
    num_classes: int
    train: Split
    test: Split  # may be empty
    notices: tuple[Notice, ...] = ()
    skipped: tuple[str, ...] = ()  # why each image that was left out on reading is unreadable

    @property
    def synthetic(self) -> bool:
        return self.name == "synthetic"

    @property
    def highest_label(self) -> int:
        return int(max(self.train.labels.max(initial=0), self.test.labels.max(initial=0)))

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the images, the labels and their order, not on the names of the files."""
        digest = hashlib.sha256()
        for split in (self.train, self.test):
            for part in (*split.content(), split.labels.astype("<i8").data):
                digest.update(part)
        return digest.hexdigest()[:16]

    def full_epoch_steps(self, global_batch_size: int) -> int:
        return len(self.train) // global_batch_size

    def describe(self) -> DatasetFacts:
        return {
            "name": self.name,
            "format": self.format,
            "synthetic": self.synthetic,
            "num_classes": self.num_classes,
            "train_samples": len(self.train),
            "test_samples": len(self.test),
            "fingerprint": self.fingerprint,
            "skipped_images": len(self.skipped),
        }


class Found(NamedTuple):
    """A dataset that has been recognised, but not yet read."""

    name: str  # for --dataset
    path: Path
    read: Callable[[], Dataset]
