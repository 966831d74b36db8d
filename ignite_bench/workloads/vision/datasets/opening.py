"""From the path that the user gave, or none, to a dataset."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ignite_bench.common.errors import DataError
from ignite_bench.common.files import expanded
from ignite_bench.options.config import RunConfig
from ignite_bench.workloads.vision.datasets.cifar import CIFARS
from ignite_bench.workloads.vision.datasets.dataset import Dataset, NoiseSplit
from ignite_bench.workloads.vision.datasets.discovery import locate
from ignite_bench.workloads.vision.datasets.download import download
from ignite_bench.workloads.vision.datasets.listing import entries
from ignite_bench.workloads.vision.datasets.small_images import in_memory_if_small
from ignite_bench.workloads.vision.datasets.synthetic import synthetic_dataset


def open_dataset(config: RunConfig, device: torch.device) -> Dataset:
    """Writes nothing."""
    if config.dataset_path is None:
        return _generate(config, device)
    with _as_data_error(path := Path(config.dataset_path)):
        found = locate(expanded(path), config.dataset, needs_test=config.evaluate != "none")
        return in_memory_if_small(found.read(), config.skip_corrupt)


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
    return Dataset(name="synthetic", format="noise", num_classes=num_classes, train=train, test=NoiseSplit(0))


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
