"""Why mixed precision gained little, as far as the results show."""

from collections.abc import Iterator, Sequence
from itertools import product

from ignite_bench.comparison.pairing import speed_ratio
from ignite_bench.comparison.rows import Row
from ignite_bench.comparison.sides import Side
from ignite_bench.options.config import options_with
from ignite_bench.options.option import Trait
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.results.result import RunResult

LITTLE_GAIN = 1.2
MOST_SENTENCES = 3


def explain_little_gain(rows: Sequence[Row]) -> list[str]:
    """For each half-precision row that a full-precision one with the same other settings nearly matches."""
    halves, fulls = ([row for row in rows if row.speed and _is_half(row.side) is half] for half in (True, False))
    sentences = []
    for half, full in product(halves, fulls):
        if not _differ_only_in_precision(half.side, full.side):
            continue
        gain = speed_ratio(half.side, full.side).estimate
        if gain.value >= LITTLE_GAIN:
            continue
        size = "only a small" if gain.value > 1 and gain.excludes(1) else "little or no"
        start = f"{half.label} shows {size} gain over {full.label}"
        if causes := list(_causes(half.side, full.side)):
            sentences.append(f"{start}, and the results point to this: {'; '.join(causes)}.")
        elif gain.high is not None and gain.high < LITTLE_GAIN:  # otherwise noise may be all there is to explain
            sentences.append(f"{start}, and the results do not show why. Run it with --diagnose.")
    return sentences[:MOST_SENTENCES]


def _causes(half: Side, full: Side) -> Iterator[str]:
    half_type = PRECISIONS[half.settings["precision"]].half_type
    in_hardware = half.device.get("half_types")
    if in_hardware is not None and half_type not in in_hardware:
        yield f"the device has no {half_type} hardware"
    elif half.is_emulated:
        yield f"{half_type} was emulated, not computed in hardware"
    limits = [_limit(run) for run in half.timed]
    if 2 * limits.count("launches") > len(limits):
        yield "the GPU waited for the host to launch its kernels (try --cuda_graph or a larger batch on both sides)"
    if 2 * limits.count("input") > len(limits):
        yield "the device waited for input (try more --num_workers)"
    if full.settings["precision"] == "tf32":
        yield "TF32 already uses the tensor cores"


def _limit(run: RunResult) -> object:
    is_input_bound = run.diagnosis and run.diagnosis["verdict"] == "input-bound"
    return "input" if is_input_bound else run.summary.get("limited_by")


def _is_half(side: Side) -> bool | None:
    spec = PRECISIONS.get(side.settings["precision"])
    return None if spec is None else spec.half_type is not None


def _differ_only_in_precision(one: Side, other: Side) -> bool:
    names = (one.settings.keys() | other.settings.keys()) - {"precision", *options_with(Trait.FOLLOWS_PRECISION)}
    same_settings = all(one.settings.get(name) == other.settings.get(name) for name in names)
    return same_settings and one.machine["hardware"] == other.machine["hardware"]
