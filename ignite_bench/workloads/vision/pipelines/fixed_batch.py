"""No input pipeline at all: one batch of noise that stays on the device."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np
import torch

from ignite_bench.workloads.vision.pipelines.loader import Batch, BatchFormat
from ignite_bench.workloads.vision.pipelines.plan import Plan


class FixedBatchPipeline:
    def __init__(self, format: BatchFormat, num_classes: int, seed: int, rank: int) -> None:
        random = np.random.default_rng([seed, rank])
        shape = (format.batch_size, 3, format.image_size, format.image_size)
        images = torch.from_numpy(random.standard_normal(shape, np.float32))
        labels = torch.from_numpy(random.integers(0, num_classes, format.batch_size))
        self._batch = format.finish(images.to(format.device)), labels.to(format.device)

    def batches(self, plan: Plan) -> Iterator[Batch]:
        return repeat(self._batch, len(plan) // len(self._batch[1]))

    def settle(self) -> None:
        """Nothing runs in the background."""
