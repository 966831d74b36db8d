"""What MFU needs: the arithmetic of one step, and the most that the devices could do."""

from collections.abc import Callable

import torch
from torch.nn import functional

from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import DeviceTimer
from ignite_bench.machine.devices import device_name
from ignite_bench.machine.peak_rates import published_peak
from ignite_bench.machine.torch_state import preserved_random_state
from ignite_bench.options.declarations import PrecisionSettings
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.results.records import Arithmetic
from ignite_bench.training.learner import Learner

MATRIX_SIDES = {"cpu": (256, 2048), "cuda": (2048, 8192)}
LONG_PRODUCT_SECONDS = 0.005
REPEATS = 8
TORCH_TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TORCH_TYPES |= {"fp64": torch.float64}


def describe_arithmetic(learner: Learner) -> Arithmetic:
    """From one step; each epoch then corrects it. Every rank must call it."""
    device, products = learner.device, from_all_ranks(_type_that_ran(learner))[0]
    barrier()  # ranks that share a CPU must share it for the measured rate too
    with preserved_random_state(device):
        peak, card = published_peak(device_name(device), products) or (matrix_rate(products, device), None)
    peaks, cards, seen = zip(*from_all_ranks((peak, card, learner.observation)), strict=True)
    units = max(1, sum(each.units for each in seen))
    arithmetic: Arithmetic = {
        "flops_per_sample": sum(each.flops.model for each in seen) / units,
        "hardware_flops_per_sample": sum(each.flops.hardware for each in seen) / units,
        "number_type": products,
        "peak_flops_per_second": sum(peaks),
        "peak_published_for": None if None in cards else " and ".join(dict.fromkeys(cards)),
        "model_reads_values": learner.sync.finds_unused or any(each.waits_for_device for each in seen),
        "uncounted_operators": sorted({name for each in seen for name in each.uncounted_operators}),
    }
    if causes := [each.why_not_counted for each in seen if each.why_not_counted]:
        arithmetic["not_counted"] = causes[0]
    return arithmetic


def _type_that_ran(learner: Learner) -> str:
    expected, seen = number_type(learner.settings), learner.observation.product_type
    if learner.settings.emulate or seen is TORCH_TYPES[expected]:
        return expected
    return next((name for name, dtype in TORCH_TYPES.items() if dtype is seen), expected)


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
