"""--diagnose: the loader alone, the step alone, and when each gradient is ready. Every rank must take part."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import repeat
from typing import Any, NamedTuple

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_bench.handlers.clock import clock_for
from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.machine.devices import has_half_hardware
from ignite_bench.machine.peak_rates import matrix_rate
from ignite_bench.machine.resources import RankShare
from ignite_bench.machine.sampler import seconds_runnable
from ignite_bench.options.precisions import AMP_BY_DEVICE_TYPE, PRECISIONS
from ignite_bench.results.diagnosis import Means, Parts, diagnose
from ignite_bench.results.labels import unit_of
from ignite_bench.results.limits import is_counted_in_full
from ignite_bench.results.records import Gradients, Record
from ignite_bench.results.result import RunResult
from ignite_bench.training.learner import Learner
from ignite_bench.training.step import quiet_engine
from ignite_bench.workloads.feed import Feed, MicroBatches, units_in

SECONDS_PER_PART = 3
MOST_STEPS = 300
ROUNDS = 3
BATCHES_PER_WORKER = 8  # enough that the wait for the first counts for little
QUICK_STEP_SECONDS = 1


class MeanStep(NamedTuple):
    seconds: float
    blocked_seconds: float  # in which the thread neither ran nor was ready to


def time_the_parts(learner: Learner, share: RankShare, run: RunResult) -> Record:
    options, device = run.options, share.device
    loader, run_seconds = learner.feed, statistics.fmean(run.step_seconds)
    steps = min(math.ceil(SECONDS_PER_PART / run_seconds), MOST_STEPS)
    batches = max(steps, BATCHES_PER_WORKER * max(from_all_ranks(options.num_workers)), ROUNDS)
    loader_seconds = _mean_step(lambda engine, batch: None, later_epochs(loader), batches, device).seconds
    batch = next(iter(loader))
    loader.source.settle()

    resident, solo = [], []
    for _ in range(ROUNDS):  # in turn, so that drift is not taken for communication
        resident.append(_mean_step(learner.step, repeat(batch), math.ceil(steps / ROUNDS), device))
        if learner.sync.has_ranks and learner.sync.can_work_alone:
            with learner.sync.switched_off():
                solo.append(_mean_step(learner.step, repeat(batch), math.ceil(steps / ROUNDS), device))
    arithmetic = run.arithmetic
    assert arithmetic
    executed = arithmetic.get("hardware_flops_per_sample", arithmetic["flops_per_sample"])
    flops = round(executed * units_in(batch)) if is_counted_in_full(arithmetic) else None
    if arithmetic["peak_published_for"]:
        matrix_flops_per_second = min(from_all_ranks(matrix_rate(arithmetic["number_type"], device)))
    else:
        matrix_flops_per_second = arithmetic["peak_flops_per_second"] / run.world_size
    # A host also blocks while it waits for a GPU or for another rank, which is no idle time.
    computes_alone = device.type == "cpu" and not (learner.sync.has_ranks and (options.sync_bn or not solo))
    parts = Parts(
        run_seconds=run_seconds,
        loader_seconds=loader_seconds,
        resident_seconds=statistics.fmean(each.seconds for each in resident),
        solo_seconds=statistics.fmean(each.seconds for each in solo or resident),
        blocked_seconds=min(each.blocked_seconds for each in solo or resident) if computes_alone else 0,
        flops_per_step=flops,
        matrix_flops_per_second=matrix_flops_per_second,
        waited_for_launches=run.summary.get("limited_by") == "launches",
    )
    amp_type = str(PRECISIONS[AMP_BY_DEVICE_TYPE[device.type]].half_type)
    means = Means(
        cores=share.cores,
        has_half_hardware=has_half_hardware(device, amp_type),
        data_can_be_resident=loader.source.can_be_resident,
    )
    units_per_step = sum(epoch["samples"] for epoch in run.epochs) / len(run.step_seconds)
    return diagnose(parts, options, means, units_per_step, unit_of(run))


def later_epochs(loader: Feed) -> Iterator[MicroBatches]:
    """Repeating one shortened epoch would time the page cache, and not the storage."""
    while True:
        loader.epoch += 1
        yield from loader


def _mean_step(
    step: Callable[[Engine, MicroBatches], object], batches: Iterable[MicroBatches], steps: int, device: torch.device
) -> MeanStep:
    engine = quiet_engine(step)
    timer = EpochTimer(device, batch_size=lambda batch: 0).attach(engine)
    barrier()
    began, runnable = time.perf_counter(), seconds_runnable()
    engine.run(batches, epoch_length=steps)
    blocked = max(time.perf_counter() - began - (seconds_runnable() - runnable), 0)
    seconds, blocked = max(from_all_ranks((timer.epochs[0].seconds, blocked)))
    return MeanStep(seconds / steps, min(blocked, seconds) / steps)


def time_the_gradients(learner: Learner, step_seconds: float) -> Gradients | None:
    """When in a step each is ready, which tells how much of their exchange the backward pass can hide.

    None where no hook runs, as in inference and in the replay of a CUDA graph, and for a sharded model."""
    if not learner.sync.can_work_alone:
        return None
    clock, batch = clock_for(learner.device), next(iter(learner.feed))
    learner.feed.source.settle()
    marks: dict[Tensor, Any] = {}
    shares: dict[Tensor, list[float]] = {}

    def mark(weight: Tensor) -> None:
        marks[weight] = clock.mark()

    with ExitStack() as hooks, learner.sync.switched_off():
        for parameter in filter(lambda each: each.requires_grad, learner.model.parameters()):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(mark))
        for _ in range(3 if step_seconds < QUICK_STEP_SECONDS else 1):
            marks.clear()
            start = clock.mark()
            learner.step(None, batch)
            end = clock.mark()
            clock.synchronize()
            for weight, ready in marks.items():
                share = clock.seconds_between(start, ready) / clock.seconds_between(start, end)
                shares.setdefault(weight, []).append(share)
    ordered = sorted((round(statistics.median(own), 4), weight.nbytes) for weight, own in shares.items())
    return {"bytes": [size for _, size in ordered], "ready": [share for share, _ in ordered]} if ordered else None
