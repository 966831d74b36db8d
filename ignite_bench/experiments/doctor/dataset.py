"""A dataset's format, splits, classes and faults."""

from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from ignite_bench.common.errors import DataError
from ignite_bench.common.text import few, printable
from ignite_bench.experiments.doctor.section import Section
from ignite_bench.machine.cores import usable_cores
from ignite_bench.options.config import RunConfig
from ignite_bench.workloads.vision.datasets.cifar import CIFARS
from ignite_bench.workloads.vision.datasets.dataset import FileSplit, PixelSplit
from ignite_bench.workloads.vision.datasets.faults import UnreadableFile
from ignite_bench.workloads.vision.datasets.images import open_images
from ignite_bench.workloads.vision.datasets.opening import open_dataset

MOST_CLASSES_NAMED = 20


def examine_dataset(config: RunConfig, deep: bool) -> Section:
    section = Section(f"Dataset {config.dataset_path}")
    try:
        data = open_dataset(replace(config, skip_corrupt=True), torch.device("cpu"))
    except DataError as error:
        section.faults.append(str(error))
        return section
    section.rows += [
        ("Format", f"{data.name}, {data.format}" if data.name in CIFARS else data.format),
        ("Classes", printable(f"{data.num_classes:,}: {few(data.class_names, MOST_CLASSES_NAMED)}")),
        ("Labels", printable(f"from {data.labels_from}")),
    ]
    section.faults += [*(each["text"] for each in data.notices), *data.skipped]
    decoded = len(data.skipped)
    for name, split in (("Train", data.train), ("Test", data.test)):
        counts = np.bincount(split.labels)
        counts = counts[counts > 0]
        spread = f" in {len(counts):,} classes, {counts.min():,} to {counts.max():,} each" if len(counts) else ""
        section.rows.append((name, f"{len(split):,} images{spread}"))
        if isinstance(split, FileSplit):
            indices = np.arange(len(split)) if deep else split.sample()
            images = open_images(split.sources(indices), usable_cores())
            shown = tqdm(images, name, len(indices), leave=False, disable=None if deep else True)
            section.faults += [str(image) for image in shown if isinstance(image, UnreadableFile)]
        decoded += len(indices) if isinstance(split, FileSplit) else len(split)
    if isinstance(data.train, PixelSplit):
        section.rows.append(
            ("Images", f"{data.train.images.shape[1]} px, kept in memory; all {decoded:,} were checked")
        )
    else:
        checked = f"all {decoded:,} were checked" if deep else f"{decoded} were checked; --deep checks all"
        section.rows.append(("Images", f"decoded in workers; {checked}"))
    section.rows.append(("Fingerprint", data.fingerprint))
    return section
