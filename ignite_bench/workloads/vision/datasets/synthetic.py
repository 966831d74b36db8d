"""Generated images of CIFAR's shape that a model can learn."""

import numpy as np

from ignite_bench.results.records import Record
from ignite_bench.workloads.vision.datasets.cifar import SIDE
from ignite_bench.workloads.vision.datasets.dataset import Dataset, PixelSplit, numbered

TRAIN_SAMPLES = 50_000
NOISE_LEVELS = 64
CHUNK = 2048


def synthetic_dataset(num_classes: int, test_samples: int) -> Dataset:
    """Each class is four horizontal bands of colour under noise, which survives cropping and flipping.

    The seed is fixed: like a real dataset, this one is the same for every run.
    """
    random = np.random.default_rng(0)
    colours = random.integers(0, 256 - NOISE_LEVELS, (num_classes, 4, 1, 3), dtype=np.uint8)

    def generate(samples: int) -> PixelSplit:
        labels = random.permutation(samples) % num_classes
        images = np.empty((samples, SIDE, SIDE, 3), np.uint8)
        for start in range(0, samples, CHUNK):
            chunk = images[start : start + CHUNK]
            bands = colours[labels[start : start + CHUNK]].repeat(SIDE, axis=2).repeat(SIDE // 4, axis=1)
            np.add(bands, random.integers(0, NOISE_LEVELS, chunk.shape, dtype=np.uint8), out=chunk)
        return PixelSplit(images, labels)

    train = generate(TRAIN_SAMPLES)
    facts: Record = {"class_names": numbered(num_classes), "labels_from": "the generator"}
    return Dataset(name="synthetic", format="generated", train=train, test=generate(test_samples), **facts)
