"""The three loaders of a rank."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ignite_bench.data.dataset import Dataset, FileSplit, NoiseSplit, PixelSplit
from ignite_bench.data.fixed_batch import FixedBatchPipeline
from ignite_bench.data.loader import Batch, BatchFormat, Inputs, Loader, Pipeline, as_batch
from ignite_bench.data.per_image import PerImagePipeline
from ignite_bench.data.plan import Plan, photo_plan, plain_plan, rank_positions, train_subset, training_plan
from ignite_bench.data.resident import AugmentedInTheStep, ResidentPipeline
from ignite_bench.data.transforms import PadAndCrop, PhotoCrop
from ignite_bench.data.workers import OnFault, Transform, Workers
from ignite_bench.records.config import RunConfig


def gets_photo_crops(data: Dataset, config: RunConfig) -> bool:
    """Generated images are only flipped and resized, so that no loader limits a synthetic run."""
    return isinstance(data.train, FileSplit) or (config.chosen_recipe.preprocessing.photo_crops and not data.synthetic)


class Loaders:
    def __init__(self, data: Dataset, config: RunConfig, device: torch.device, rank: int = 0) -> None:
        self._data, self._config, self._rank = data, config, rank
        self._world_size = config.global_batch_size // config.batch_size
        self._workers = Workers(config.num_workers, device)
        self._format = BatchFormat(
            batch_size=config.batch_size,
            image_size=config.image_size,
            preprocessing=config.chosen_recipe.preprocessing,
            memory_format=torch.channels_last if config.channels_last else torch.contiguous_format,
            device=device,
        )
        steps = config.epoch_length or data.full_epoch_steps(config.global_batch_size)
        positions = rank_positions(steps, config.batch_size, rank, self._world_size)
        self.train = Loader(*self._training(positions), len(positions), config.batch_size)

    @property
    def test(self) -> Loader:
        """Built anew each time, so that it holds no device memory during training."""
        return self._evaluation_loader("test", np.arange(len(self._data.test)))

    @property
    def train_subset(self) -> Loader:
        """As many training images as the test set has, without augmentation."""
        return self._evaluation_loader(
            "train", train_subset(len(self._data.train), len(self._data.test), self._config.seed)
        )

    @property
    def skipped(self) -> set[str]:
        """Why each image that this rank has skipped so far is unreadable."""
        return {*self._data.skipped, *self._workers.faults}

    def waited_seconds(self) -> float:
        """How long this process has waited for batches that are made on the host."""
        return self._workers.waited_seconds

    def prepare(self, inputs: Inputs) -> Batch:
        """Images and labels, from what `train` gives."""
        pipeline = self.train.pipeline
        return pipeline.augment(inputs) if isinstance(pipeline, AugmentedInTheStep) else as_batch(inputs)

    def state_dict(self) -> dict[str, list[str]]:
        return {"skipped": sorted(self._workers.faults)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._workers.faults.update(state["skipped"])

    def close(self) -> None:
        self._workers.close()

    def _training(self, positions: NDArray[np.int64]) -> tuple[Pipeline, Callable[[int], Plan]]:
        split, config = self._data.train, self._config
        if isinstance(split, NoiseSplit):
            plan = plain_plan(len(positions))
            return FixedBatchPipeline(self._format, config.num_classes, config.seed, self._rank), lambda epoch: plan
        pipeline = self._pipeline(split, training=True)
        if isinstance(split, FileSplit) or gets_photo_crops(self._data, config):
            return pipeline, partial(photo_plan, len(split), positions, config.seed)
        side, recipe = split.images.shape[1], self._format.preprocessing
        return pipeline, partial(training_plan, len(split), positions, side, recipe, config.seed)

    def _evaluation_loader(self, split_name: str, indices: NDArray[np.int64]) -> Loader:
        # Shards differ in length rather than repeat an image.
        shard = getattr(self._data, split_name).select(indices[self._rank :: self._world_size])
        pipeline = self._pipeline(shard, training=False)
        return Loader(pipeline, lambda epoch: plain_plan(len(shard)), len(shard), self._config.batch_size)

    def _pipeline(self, split: PixelSplit | FileSplit, training: bool) -> Pipeline:
        config, recipe = self._config, self._format.preprocessing
        if config.resident_data and isinstance(split, PixelSplit):
            return (AugmentedInTheStep if training and config.cuda_graph else ResidentPipeline)(split, self._format)
        transform: Transform = PadAndCrop(recipe, config.image_size)
        if gets_photo_crops(self._data, config):
            transform = PhotoCrop(
                recipe=recipe,
                image_size=config.image_size,
                training=training,
                as_uint8=config.prefetch,
                fast_crops=config.fast_crops,
            )
        on_fault = OnFault.FAIL if not config.skip_corrupt else OnFault.REPLACE if training else OnFault.DROP
        return PerImagePipeline(split, transform, on_fault, self._workers, self._format)
