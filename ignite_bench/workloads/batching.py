"""Which samples of an epoch go to which rank and step."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ignite_bench.common.errors import ConfigError
from ignite_bench.options.config import Settings
from ignite_bench.workloads.workload import Batch, Batches, Objective


class MicroBatches(list[Batch]):
    """The batches of one step under --accumulate."""


class _Accumulated:
    def __init__(self, batches: Batches, count: int) -> None:
        self._batches, self._count = batches, count
        self.epoch, self.settle = batches.epoch, batches.settle

    def __len__(self) -> int:
        return len(self._batches) // self._count

    def __iter__(self) -> Iterator[MicroBatches]:
        self._batches.epoch = self.epoch
        remaining = iter(self._batches)
        while step := MicroBatches(islice(remaining, self._count)):
            yield step


def accumulated(batches: Batches, count: int) -> Batches:
    return batches if count == 1 else _Accumulated(batches, count)


def micro_batches(step: Batch) -> list[Batch]:
    return step if isinstance(step, MicroBatches) else [step]


def units_in(objective: Objective, step: Batch) -> int:
    return sum(map(objective.count, step)) if isinstance(step, MicroBatches) else objective.count(step)


def rank_positions(steps: int, step_size: int, rank: int, world_size: int) -> NDArray[np.int64]:
    """A rank's slice of each global batch. Any number of ranks thus sees what one would at the global batch."""
    return np.arange(steps * world_size * step_size).reshape(steps, world_size, step_size)[:, rank].ravel()


def check_length(settings: Settings, samples: int, noun: str) -> None:
    if settings.global_batch_size > samples:
        ranks = f" on {settings.world_size} ranks" * (settings.world_size > 1)
        ranks += f" with --accumulate {settings.accumulate}" * (settings.accumulate > 1)
        raise ConfigError(
            f"--batch_size {settings.batch_size}{ranks} is larger than the training set of {samples:,} {noun}. "
            f"Use at most {samples // (settings.world_size * settings.accumulate)}."
        )
    if (settings.epoch_length or 0) > (steps := samples // settings.global_batch_size):
        raise ConfigError(
            f"--epoch_length {settings.epoch_length} is more than the training set gives at batch "
            f"{settings.global_batch_size}. Use at most {steps}, and --max_epochs for a longer run."
        )
