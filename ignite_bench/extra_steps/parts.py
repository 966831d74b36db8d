"""--diagnose: the loader alone, the step alone, and the device's matrix products. Every rank must take part."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import torch
from ignite.engine import Engine
from torch.nn.functional import cross_entropy

from ignite_bench.agreement import share_of_cores
from ignite_bench.analysis.diagnosis import Means, Parts, diagnose
from ignite_bench.data.dataset import Dataset
from ignite_bench.data.loader import Batch, Loader
from ignite_bench.data.loaders import gets_photo_crops
from ignite_bench.devices import has_half_hardware
from ignite_bench.engines.learner import Learner
from ignite_bench.engines.training import quiet_engine
from ignite_bench.extra_steps.flops import FlopCounter
from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.repeats import time_repeats
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.records.config import RunConfig
from ignite_bench.records.precisions import AMP_BY_DEVICE_TYPE, PRECISIONS
from ignite_bench.records.result import Record

SECONDS_PER_PART = 3
MOST_STEPS = 300
ROUNDS = 3
BATCHES_PER_WORKER = 8  # enough that the wait for the first counts for little
MATRIX_SIDES = {"cpu": (256, 2048), "cuda": (2048, 8192)}
LONG_PRODUCT_SECONDS = 0.05


def time_the_parts(
    learner: Learner, loader: Loader, data: Dataset, config: RunConfig, device: torch.device, run_seconds: float
) -> Record:
    steps = min(math.ceil(SECONDS_PER_PART / run_seconds), MOST_STEPS)
    batches = max(steps, BATCHES_PER_WORKER * max(from_all_ranks(config.num_workers)), ROUNDS)
    loader_seconds = _mean_step(lambda engine, batch: None, _later_epochs(loader), batches, device)
    batch = next(iter(loader))
    loader.pipeline.settle()

    resident, solo = [], []
    for _ in range(ROUNDS):  # in turn, so that drift is not taken for communication
        resident.append(_mean_step(learner.step, repeat(batch), math.ceil(steps / ROUNDS), device))
        if config.backend:
            with learner.sync.switched_off():
                solo.append(_mean_step(learner.step, repeat(batch), math.ceil(steps / ROUNDS), device))
    parts = Parts(
        run_seconds=run_seconds,
        loader_seconds=loader_seconds,
        resident_seconds=statistics.fmean(resident),
        solo_seconds=statistics.fmean(solo or resident),
        flops_per_step=count_flops(learner, batch),
        matrix_flops_per_second=matrix_rate(config, device),
    )
    amp_type = str(PRECISIONS[AMP_BY_DEVICE_TYPE[device.type]].half_type)
    means = Means(
        cores=share_of_cores(),
        has_half_hardware=has_half_hardware(device, amp_type),
        reads_photographs=gets_photo_crops(data, config),
    )
    return diagnose(parts, config.to_dict(), means)


def count_flops(learner: Learner, batch: Batch) -> int:
    """On the bare model: neither compiled nor wrapped for gradient sync."""
    images, labels = batch
    with FlopCounter() as counter:
        loss = cross_entropy(learner.precision.forward(learner.model, images).float(), labels)
        torch.autograd.grad(loss, [p for p in learner.model.parameters() if p.requires_grad], allow_unused=True)
    return int(counter.flops)


def matrix_rate(config: RunConfig, device: torch.device) -> float:
    """FLOP/s of the slowest rank. The side grows only while products are quick, as some types have no hardware."""
    half_type = None if config.emulate else PRECISIONS[config.precision].half_type
    side, largest = MATRIX_SIDES[device.type]
    rates = []
    while True:
        left, right = torch.randn(2, side, side, device=device, dtype=getattr(torch, half_type or "float32"))
        own = time_repeats(lambda left=left, right=right: torch.mm(left, right), device)  # type: ignore[misc]
        seconds = max(from_all_ranks(statistics.median(own)))
        rates.append(2 * side**3 / seconds)
        if side >= largest or seconds > LONG_PRODUCT_SECONDS:
            return max(rates)
        side *= 2


def _later_epochs(loader: Loader) -> Iterator[Batch]:
    """Repeating one shortened epoch would time the page cache, and not the storage."""
    while True:
        loader.epoch += 1
        yield from loader


def _mean_step(
    step: Callable[[Engine, Batch], object], batches: Iterable[Batch], steps: int, device: torch.device
) -> float:
    engine = quiet_engine(step)
    timer = EpochTimer(device).attach(engine)
    barrier()
    engine.run(batches, epoch_length=steps)
    return max(from_all_ranks(timer.epochs[0].seconds)) / steps
