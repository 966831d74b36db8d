"""Finding test images that are also in the training set, which make accuracy look better than it is."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ignite_bench.results.notices import notice
from ignite_bench.results.records import Notice
from ignite_bench.workloads.vision.datasets.dataset import Dataset, Encoded, FileSplit, PixelSplit, bytes_of, size_of
from ignite_bench.workloads.vision.datasets.reading import Reading

WORTH_A_WARNING = 0.01  # of the test images; well-known datasets have a few by accident
MOST_FILES_MEASURED = 100_000
MOST_FILES_COMPARED = 2000


def overlap_notices(data: Dataset, reading: Reading) -> list[Notice]:
    train, test = data.train, data.test
    repeats: list[bool] = []
    if isinstance(train, PixelSplit) and isinstance(test, PixelSplit) and len(test):
        seen = {hash(image.tobytes()) for image in train.images}
        repeats = [hash(image.tobytes()) in seen for image in test.images]
    elif isinstance(train, FileSplit) and isinstance(test, FileSplit):
        with suppress(OSError):  # the loader reports it, or skips it
            repeats = list(reading.progress("Looking for test images in the training set", _repeats(train, test)))
    if sum(repeats) < max(1, WORTH_A_WARNING * len(repeats)):
        return []
    return [notice("test_images_in_training", repeated=sum(repeats), checked=len(repeats))]


def _repeats(train: FileSplit, test: FileSplit) -> Iterator[bool]:
    """For a sample of the test images. Only files of one class and size are read."""
    random, measured = np.random.default_rng(0), 0
    sample = random.permutation(len(test))[:MOST_FILES_COMPARED]
    for label in random.permutation(np.unique(test.labels[sample])):
        by_size: dict[int, list[Encoded]] = defaultdict(list)
        for image in train.sources(members := np.flatnonzero(train.labels == label)):
            by_size[size_of(image)].append(image)
        contents: dict[int, set[int]] = {}
        for image in test.sources(sample[test.labels[sample] == label]):
            if (size := size_of(image)) not in contents:
                contents[size] = {hash(bytes_of(other)) for other in by_size[size][:MOST_FILES_COMPARED]}
            measured += len(by_size.pop(size, ()))
            yield bool(contents[size]) and hash(bytes_of(image)) in contents[size]
        if (measured := measured + len(members)) > MOST_FILES_MEASURED:
            return
