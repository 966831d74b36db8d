"""--diagnose: the loader alone, and the step alone. Every rank must take part."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import torch
from ignite.engine import Engine

from ignite_bench.agreement import share_of_cores
from ignite_bench.analysis.diagnosis import Means, Parts, diagnose
from ignite_bench.data.dataset import Dataset
from ignite_bench.data.loader import Inputs, Loader
from ignite_bench.data.loaders import Loaders, gets_photo_crops
from ignite_bench.devices import has_half_hardware
from ignite_bench.engines.arithmetic import matrix_rate
from ignite_bench.engines.learner import Learner
from ignite_bench.engines.training import quiet_engine
from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import OutOfMemory
from ignite_bench.records.precisions import AMP_BY_DEVICE_TYPE, PRECISIONS
from ignite_bench.records.result import Record, RunResult

SECONDS_PER_PART = 3
MOST_STEPS = 300
ROUNDS = 3
BATCHES_PER_WORKER = 8  # enough that the wait for the first counts for little


def time_the_parts(
    learner: Learner, loaders: Loaders, data: Dataset, config: RunConfig, device: torch.device, run: RunResult
) -> Record:
    loader, run_seconds = loaders.train, statistics.fmean(run.step_seconds)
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
    arithmetic = run.arithmetic
    if arithmetic is None:
        raise OutOfMemory("--diagnose needs one uncompiled step, which does not fit. Lower --batch_size.")
    if arithmetic["peak_published_for"]:
        matrix_flops_per_second = min(from_all_ranks(matrix_rate(config, device)))
    else:
        matrix_flops_per_second = arithmetic["peak_flops_per_second"] / run.world_size
    parts = Parts(
        run_seconds=run_seconds,
        loader_seconds=loader_seconds,
        resident_seconds=statistics.fmean(resident),
        solo_seconds=statistics.fmean(solo or resident),
        flops_per_step=round(arithmetic["flops_per_sample"] * config.batch_size),
        matrix_flops_per_second=matrix_flops_per_second,
        waited_for_launches=run.summary.get("limited_by") == "launches",
    )
    amp_type = str(PRECISIONS[AMP_BY_DEVICE_TYPE[device.type]].half_type)
    means = Means(
        cores=share_of_cores(),
        has_half_hardware=has_half_hardware(device, amp_type),
        reads_photographs=gets_photo_crops(data, config),
    )
    return diagnose(parts, config.to_dict(), means)


def _later_epochs(loader: Loader) -> Iterator[Inputs]:
    """Repeating one shortened epoch would time the page cache, and not the storage."""
    while True:
        loader.epoch += 1
        yield from loader


def _mean_step(
    step: Callable[[Engine, Inputs], object], batches: Iterable[Inputs], steps: int, device: torch.device
) -> float:
    engine = quiet_engine(step)
    timer = EpochTimer(device).attach(engine)
    barrier()
    engine.run(batches, epoch_length=steps)
    return max(from_all_ranks(timer.epochs[0].seconds)) / steps
