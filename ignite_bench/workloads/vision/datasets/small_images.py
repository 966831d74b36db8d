"""Reading files of small images into memory, so that they take the resident path."""

from dataclasses import replace

import numpy as np

from ignite_bench.workloads.vision.datasets.dataset import Dataset, FileSplit, PixelSplit, Reading
from ignite_bench.workloads.vision.datasets.files import UnreadableFile
from ignite_bench.workloads.vision.datasets.images import open_images

LARGEST_SIDE = 96
MOST_BYTES = 4 * 2**30


def in_memory_if_small(data: Dataset, reading: Reading) -> Dataset:
    """Unchanged unless every image is a square of one small size."""
    train, test = data.train, data.test
    if not (isinstance(train, FileSplit) and isinstance(test, FileSplit)):
        return data
    side = _common_side(train, reading.skip_corrupt)
    if side is None or side > LARGEST_SIDE or (len(train) + len(test)) * side * side * 3 > MOST_BYTES:
        return data
    skipped: list[str] = []
    splits = []
    for files in (train, test):
        if (split := _decode_all(files, side, skipped, reading)) is None:
            return data
        splits.append(split)
    return replace(data, train=splits[0], test=splits[1], skipped=tuple(skipped))


def _common_side(files: FileSplit, skip_corrupt: bool) -> int | None:
    """Of a sample, which also shows early if the files are not images at all."""
    sides = set()
    for image in open_images(files.sources(files.sample()), threads=1):
        if not isinstance(image, UnreadableFile):
            sides |= set(image.size)
        elif not skip_corrupt:
            raise image
    return sides.pop() if len(sides) == 1 else None


def _decode_all(files: FileSplit, side: int, skipped: list[str], reading: Reading) -> PixelSplit | None:
    images, kept = np.empty((len(files), side, side, 3), np.uint8), list[int]()
    # One thread: for images this small, the time is in Python.
    decoded = open_images(files.sources(np.arange(len(files))), threads=1)
    for index, image in enumerate(reading.progress("Loading images", decoded, len(files))):
        if isinstance(image, UnreadableFile):
            if not reading.skip_corrupt:
                raise image
            skipped.append(str(image))
        elif image.size != (side, side):
            return None
        else:
            images[len(kept)] = np.asarray(image)
            kept.append(index)
    return PixelSplit(images[: len(kept)], files.labels[kept])
