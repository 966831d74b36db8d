"""What MFU needs: the arithmetic of one step, and the most that the devices could do."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from ignite_bench.common.errors import ConfigError
from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import DeviceTimer
from ignite_bench.machine.devices import device_name
from ignite_bench.machine.peak_rates import published_peak
from ignite_bench.machine.torch_state import leaving_no_trace, preserved_random_state
from ignite_bench.options.declarations import PrecisionSettings
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.results.records import Arithmetic
from ignite_bench.training.flops import FlopCounter
from ignite_bench.training.learner import Learner
from ignite_bench.workloads.batching import micro_batches
from ignite_bench.workloads.workload import Batch, Feed

MATRIX_SIDES = {"cpu": (256, 2048), "cuda": (2048, 8192)}
LONG_PRODUCT_SECONDS = 0.005
REPEATS = 8
TORCH_TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def describe_arithmetic(learner: Learner, feed: Feed) -> Arithmetic | None:
    """None if the extra pass does not fit, as can happen to a compiled model. Every rank must call it."""
    device, products = learner.device, number_type(learner.precision.settings)
    feed.train.epoch = 0  # as in warm-up
    barrier()  # ranks that share a CPU must share it for the measured rate too
    try:
        with preserved_random_state(device):
            peak, card = published_peak(device_name(device), products) or (matrix_rate(products, device), None)
            counter = count_flops(learner, feed.prepare(inputs := micro_batches(next(iter(feed.train)))[0]))
        own = (counter.flops, learner.objective.count(inputs), peak, card, counter.reads_values, counter.uncounted)
    except torch.OutOfMemoryError:
        own = None
    except RuntimeError as error:
        if "use_reentrant" not in str(error):  # such checkpointing allows no gradients but the parameters' own
            raise
        own = None
    feed.train.settle()
    ranks = from_all_ranks(own)
    if None in ranks:
        return None
    flops, samples, peaks, cards, reads_values, uncounted = zip(*filter(None, ranks), strict=True)
    return {
        "flops_per_sample": sum(flops) / max(1, sum(samples)),
        "number_type": products,
        "peak_flops_per_second": sum(peaks),
        "peak_published_for": None if None in cards else " and ".join(dict.fromkeys(cards)),
        "model_reads_values": any(reads_values),
        "uncounted_operators": sorted(set().union(*uncounted)),
    }


def count_flops(learner: Learner, batch: Batch) -> FlopCounter:
    """One pass of the bare model, neither compiled nor synchronised, with backward in training. It changes nothing."""
    model, counter = learner.model, FlopCounter(learner.device)
    forward = partial(learner.precision.forward, model)
    with leaving_no_trace(model, learner.device), counter:
        if model.training:
            loss, _ = learner.objective.loss(forward, batch)
            weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
            if not (
                loss.requires_grad and any(g is not None for g in torch.autograd.grad(loss, weights, allow_unused=True))
            ):
                raise ConfigError("The loss gives the model no gradient. Compute it from the model that it is passed.")
        else:
            learner.objective.infer(forward, batch)
    return counter


def matrix_rate(products: str, device: torch.device) -> float:
    """The best FLOP/s seen. The side grows only while products are quick, as some types have no hardware."""
    side, largest = MATRIX_SIDES[device.type]
    rates = []
    while True:
        left, right = torch.randn(2, side, side, device=device, dtype=TORCH_TYPES[products])
        seconds = best_seconds(lambda left=left, right=right: torch.mm(left, right), device)  # type: ignore[misc]
        if device.type == "cpu":
            # The same product as a 1x1 convolution. On AMD's CPUs, oneDNN does it up to twice as fast as MKL's mm.
            pixels, kernels = left.view(16, -1, 1, side).permute(0, 3, 1, 2), right[:, :, None, None]
            convolve = lambda pixels=pixels, kernels=kernels: functional.conv2d(pixels, kernels)  # noqa: E731
            seconds = min(seconds, best_seconds(convolve, device))
        rates.append(2 * side**3 / seconds)
        if side >= largest or seconds > LONG_PRODUCT_SECONDS:
            return max(rates)
        side *= 2


def best_seconds(action: Callable[[], object], device: torch.device) -> float:
    timer = DeviceTimer(device)
    for _ in range(REPEATS):
        action()
        timer.step()
    timer.pause()
    return min(timer.step_seconds)


def number_type(settings: PrecisionSettings) -> str:
    """Of the products. Emulation computes them in fp32."""
    spec = PRECISIONS[settings.precision]
    if spec.half_type and not settings.emulate:
        return "bf16" if spec.half_type == "bfloat16" else "fp16"
    return "tf32" if spec.tf32 else "fp32"
