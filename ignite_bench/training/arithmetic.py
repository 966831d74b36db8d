"""What MFU needs: the arithmetic of one step, and the most that the devices could do."""

from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.machine.peak_rates import TORCH_TYPES, peak_rate
from ignite_bench.options.declarations import PrecisionSettings
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.results.records import Arithmetic
from ignite_bench.training.learner import Learner


def describe_arithmetic(learner: Learner) -> Arithmetic:
    """From one step; each epoch then corrects it. Every rank must call it."""
    device, products = learner.device, from_all_ranks(_type_that_ran(learner))[0]
    barrier()  # ranks that share a CPU must share it for the measured rate too
    peak, card = peak_rate(products, device)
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


def number_type(settings: PrecisionSettings) -> str:
    """Of the products. Emulation computes them in fp32."""
    spec = PRECISIONS[settings.precision]
    if spec.half_type and not settings.emulate:
        return "bf16" if spec.half_type == "bfloat16" else "fp16"
    return "tf32" if spec.tf32 else "fp32"
