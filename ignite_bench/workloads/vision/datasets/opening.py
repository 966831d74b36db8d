"""From the path that the user gave, or none, to a dataset."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ignite_bench.common.errors import DataError
from ignite_bench.common.files import expanded
from ignite_bench.options.config import RunConfig, options_with
from ignite_bench.options.option import Trait
from ignite_bench.results.records import Record
from ignite_bench.workloads.vision.datasets.cifar import CIFARS
from ignite_bench.workloads.vision.datasets.containers import files_in
from ignite_bench.workloads.vision.datasets.dataset import Dataset, Found, NoiseSplit, numbered
from ignite_bench.workloads.vision.datasets.discovery import locate
from ignite_bench.workloads.vision.datasets.download import download
from ignite_bench.workloads.vision.datasets.listing import entries
from ignite_bench.workloads.vision.datasets.overlap import overlap_notices
from ignite_bench.workloads.vision.datasets.reading import Reading
from ignite_bench.workloads.vision.datasets.small_images import in_memory_if_small
from ignite_bench.workloads.vision.datasets.synthetic import synthetic_dataset


def open_dataset(config: RunConfig, device: torch.device) -> Dataset:
    """Writes nothing."""
    if config.dataset_path is None:
        return _generate(config, device)
    reading = Reading(
        labels=config.labels,
        image_column=config.image_column,
        label_column=config.label_column,
        needs_test=config.evaluate != "none",
        skip_corrupt=config.skip_corrupt,
        quiet=config.quiet,
    )
    with _as_data_error(path := Path(config.dataset_path)):
        found = locate(expanded(path), config.dataset, reading)
        _check_label_options(config, found)
        data = in_memory_if_small(found.read(), reading)
        return replace(data, notices=(*data.notices, *overlap_notices(data, reading)))


def _check_label_options(config: RunConfig, found: Found) -> None:
    for name in options_with(Trait.PICKS_LABELS):
        has_columns = found.name not in CIFARS or any(files_in(found.path, (".parquet",)))
        if getattr(config, name) and not (found.name == "folders" if name == "labels" else has_columns):
            raise DataError(f"--{name} has no effect on {found.name} in {found.path}. Leave it out.")


def download_if_missing(config: RunConfig) -> None:
    if config.dataset_path is not None:
        path = expanded(config.dataset_path)
        name = config.dataset or _cifar_named_by(path)
        with _as_data_error(path):
            if name in CIFARS and (not path.exists() or (path.is_dir() and not any(entries(path)))):
                download(CIFARS[name], path, config.quiet)


def _generate(config: RunConfig, device: torch.device) -> Dataset:
    recipe = config.chosen_recipe
    num_classes = config.num_classes or recipe.num_classes
    if recipe.fixed_batch_steps is None:
        return synthetic_dataset(num_classes, test_samples=10_000 if device.type == "cuda" else 512)
    train = NoiseSplit(max(recipe.fixed_batch_steps, config.epoch_length or 0) * (config.global_batch_size or 1))
    facts: Record = {"class_names": numbered(num_classes), "labels_from": "the generator"}
    return Dataset(name="synthetic", format="noise", train=train, test=NoiseSplit(0), **facts)


@contextmanager
def _as_data_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error


def _cifar_named_by(path: Path) -> str | None:
    """The whole name must be CIFAR's: a missing "cifar100-subset" is a mistake, not a wish for the full set."""
    name = re.fullmatch(r"cifar[-_ ]?(100|10)([-_ ](python|batches-py|data|dataset))?", path.absolute().name.lower())
    return f"cifar{name[1]}" if name else None
