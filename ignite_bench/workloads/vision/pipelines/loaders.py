"""The loaders of a rank, as a Feed."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.options.config import Settings
from ignite_bench.options.recipes import Recipe
from ignite_bench.results.notices import notice
from ignite_bench.results.records import DatasetFacts, Notice
from ignite_bench.workloads.batching import accumulated, rank_positions
from ignite_bench.workloads.vision.datasets.dataset import Dataset, FileSplit, NoiseSplit, PixelSplit
from ignite_bench.workloads.vision.datasets.images import SKIP_REMEDY
from ignite_bench.workloads.vision.pipelines.fixed_batch import FixedBatchPipeline
from ignite_bench.workloads.vision.pipelines.loader import BatchFormat, Loader, Pipeline
from ignite_bench.workloads.vision.pipelines.per_image import PerImagePipeline
from ignite_bench.workloads.vision.pipelines.plan import Plan, photo_plan, plain_plan, train_subset, training_plan
from ignite_bench.workloads.vision.pipelines.resident import AugmentedInTheStep, ResidentPipeline
from ignite_bench.workloads.vision.pipelines.transforms import PadAndCrop, PhotoCrop
from ignite_bench.workloads.vision.pipelines.workers import OnFault, Transform, Workers
from ignite_bench.workloads.workload import Inputs, Split


def gets_photo_crops(data: Dataset, recipe: Recipe) -> bool:
    """Generated images are only flipped and resized, so that no loader limits a synthetic run."""
    return isinstance(data.train, FileSplit) or (recipe.preprocessing.photo_crops and not data.synthetic)


class Loaders:
    scored_splits: tuple[Split, ...] = ("train", "test")

    def __init__(self, data: Dataset, settings: Settings, device: torch.device, rank: int = 0) -> None:
        self._data, self._settings, self._rank = data, settings, rank
        self.can_be_resident = not gets_photo_crops(data, settings.chosen_recipe)
        self._world_size = settings.world_size
        self._workers = Workers(settings.num_workers, device)
        self._format = BatchFormat(
            batch_size=settings.batch_size,
            image_size=settings.image_size,
            preprocessing=settings.chosen_recipe.preprocessing,
            memory_format=torch.channels_last if settings.channels_last else torch.contiguous_format,
            device=device,
        )
        steps = settings.epoch_length or data.full_epoch_steps(settings.global_batch_size)
        positions = rank_positions(steps, settings.step_size, rank, self._world_size)
        self._loader = Loader(*self._training(positions), len(positions), settings.batch_size)
        self.train = accumulated(self._loader, settings.accumulate)

    def evaluation(self, split: Split) -> Loader:
        """Built anew each time, so that it holds no device memory during training.

        Of the training set it takes as many images as the test set has, without augmentation.
        """
        total, size = len(self._data.train), len(self._data.test)
        indices = np.arange(size) if split == "test" else train_subset(total, size, self._settings.seed)
        # Shards differ in length rather than repeat an image.
        return self._plain(getattr(self._data, split).select(indices[self._rank :: self._world_size]))

    def training_sample(self, images: int) -> Loader:
        """Without augmentation, and the same on every rank. Not the first images, which may all be of one class."""
        split = self._data.train
        assert not isinstance(split, NoiseSplit)
        return self._plain(split.select(train_subset(len(split), images, self._settings.seed)))

    def prepare(self, inputs: Inputs) -> Inputs:
        pipeline = self._loader.pipeline
        return pipeline.augment(inputs) if isinstance(pipeline, AugmentedInTheStep) else inputs

    def waited_seconds(self) -> float:
        return self._workers.waited_seconds

    def findings(self) -> tuple[DatasetFacts, list[Notice]]:
        faults = set(self._data.skipped).union(*from_all_ranks(self._workers.faults))
        examples = [fault.removesuffix(SKIP_REMEDY).rstrip() for fault in sorted(faults)[:1]]
        notices = [notice("skipped_images", images=len(faults), example=example) for example in examples]
        return {"skipped_images": len(faults)}, notices

    def state_dict(self) -> dict[str, list[str]]:
        return {"skipped": sorted(self._workers.faults)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._workers.faults.update(state["skipped"])

    def close(self) -> None:
        self._workers.close()

    def _plain(self, split: PixelSplit | FileSplit) -> Loader:
        pipeline = self._pipeline(split, training=False)
        return Loader(pipeline, lambda epoch: plain_plan(len(split)), len(split), self._settings.batch_size)

    def _training(self, positions: NDArray[np.int64]) -> tuple[Pipeline, Callable[[int], Plan]]:
        split, settings = self._data.train, self._settings
        if isinstance(split, NoiseSplit):
            plan = plain_plan(len(positions))
            return FixedBatchPipeline(self._format, settings.num_classes, settings.seed, self._rank), lambda epoch: plan
        pipeline = self._pipeline(split, training=True)
        if isinstance(split, FileSplit) or not self.can_be_resident:
            return pipeline, partial(photo_plan, len(split), positions, settings.seed)
        side, recipe = split.images.shape[1], self._format.preprocessing
        return pipeline, partial(training_plan, len(split), positions, side, recipe, settings.seed)

    def _pipeline(self, split: PixelSplit | FileSplit, training: bool) -> Pipeline:
        settings, recipe = self._settings, self._format.preprocessing
        if settings.resident_data and isinstance(split, PixelSplit):
            return (AugmentedInTheStep if training and settings.cuda_graph else ResidentPipeline)(split, self._format)
        transform: Transform = PadAndCrop(recipe, settings.image_size)
        if not self.can_be_resident:
            transform = PhotoCrop(
                recipe=recipe,
                image_size=settings.image_size,
                training=training,
                as_uint8=settings.prefetch,
                fast_crops=settings.fast_crops,
            )
        on_fault = OnFault.FAIL if not settings.skip_corrupt else OnFault.REPLACE if training else OnFault.DROP
        return PerImagePipeline(split, transform, on_fault, self._workers, self._format)
