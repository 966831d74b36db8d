"""From the parts of a step, each timed alone, to what limits the run."""

from dataclasses import asdict, dataclass, replace

from ignite_bench.common import units
from ignite_bench.options.config import StoredOptions
from ignite_bench.results.limits import BLOCKED_SHARE, launch_remedy
from ignite_bench.results.records import Record

# Input or communication is called the limit once it takes this share of a step. Less is hard to tell from noise.
LIMITING_SHARE = 0.2
UNEXPLAINED_SHARE = 0.15
LOW_USE = 0.3  # of the matrix-product rate


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Seconds per step, on the slowest rank."""

    run_seconds: float
    loader_seconds: float
    resident_seconds: float  # the step on a batch that is already on the device
    solo_seconds: float  # the same without gradient sync
    blocked_seconds: float = 0  # of those, on a CPU: asleep, or waiting for storage, the network or a lock
    flops_per_step: float | None  # on one rank; None if they could not all be counted
    matrix_flops_per_second: float
    waited_for_launches: bool = False  # as the run's backlog showed


@dataclass(frozen=True, kw_only=True)
class Means:
    """What decides which remedy is open."""

    cores: int  # a rank's share of the machine
    has_half_hardware: bool
    data_can_be_resident: bool


def diagnose(
    parts: Parts, options: StoredOptions, means: Means, units_per_step: float | None = None, unit: str = "images"
) -> Record:
    # The loader cannot cost more than it takes alone; any rest is the machine's drift.
    waiting = min(max(parts.run_seconds - parts.resident_seconds, 0), parts.loader_seconds)
    communication = max(parts.resident_seconds - parts.solo_seconds, 0)
    achieved = (parts.flops_per_step or 0) / parts.solo_seconds
    # The step's own products show that the device reaches at least their rate.
    parts = replace(parts, matrix_flops_per_second=max(parts.matrix_flops_per_second, achieved))
    use = achieved / parts.matrix_flops_per_second
    if parts.blocked_seconds >= max(BLOCKED_SHARE * parts.solo_seconds, waiting, communication):
        verdict, remedy = "wait", f"Without the {units.duration(parts.blocked_seconds)} for which the step is blocked"
        seconds = max(parts.resident_seconds - parts.blocked_seconds + waiting, parts.loader_seconds)
        advice = "--profile, which names the line that sleeps or waits for storage, the network or a lock"
    elif max(waiting, communication) < LIMITING_SHARE * parts.run_seconds:
        verdict, remedy = "compute", "With all arithmetic at the matrix-product rate"
        ideal = use * parts.solo_seconds + communication + waiting
        seconds, advice = max(ideal, parts.loader_seconds), _for_compute(options, means, use)
        if parts.waited_for_launches:
            verdict, remedy = "launch", "With no wait for launches, and all arithmetic at the matrix-product rate"
            advice = launch_remedy(options)
    elif waiting >= communication:
        verdict, remedy = "input", "With no wait for data"
        seconds, advice = parts.resident_seconds, _for_input(options, means)
    else:
        verdict, remedy = "communication", "With no gradient sync"
        seconds, advice = max(parts.solo_seconds + waiting, parts.loader_seconds), _for_communication(options)

    explained = parts.resident_seconds + waiting
    gain = max(explained / seconds, 1.0)  # a part that was timed in a slow moment is no ceiling
    rate = gain * (units_per_step or options.global_batch_size) / parts.run_seconds
    alone = f"the loader takes {units.duration(parts.loader_seconds)} a batch and the step "
    alone += units.duration(parts.resident_seconds)
    if options.backend and not (options.inference or options.shard):
        alone += f" ({units.duration(parts.solo_seconds)} without gradient sync"
        alone += ", but with --sync_bn's exchanges)" if options.sync_bn else ")"
    if abs(explained / parts.run_seconds - 1) > UNEXPLAINED_SHARE:
        alone += (
            ". That does not add up to the run's step, so the machine's speed has varied and these figures are rough"
        )
    found: Record = {
        "verdict": f"{verdict}-bound",
        "predicted_samples_per_second": rate,
        "predicted_gain": gain,
        "achieved_flops_per_second": achieved,
        "share_of_matrix_rate": use,
        "next": advice,
        **asdict(parts),
        "findings": [
            f"A step of the run took {units.duration(parts.run_seconds)}. Alone, {alone}.",
            f"{remedy}, it would reach {units.rate(rate, unit)}, {gain:.2f} times its speed.",
            f"The step alone does {units.flops(achieved)}, {use:.0%} of the "
            f"{units.flops(parts.matrix_flops_per_second)} measured for matrix products"
            f"{' in fp32, which emulation uses' if options.emulate else ''}.",
            f"Try next: {advice}",
        ],
    }
    if parts.flops_per_step is None:
        times, ceiling, _, next_step = found["findings"]
        found |= dict.fromkeys(("achieved_flops_per_second", "share_of_matrix_rate"))
        if verdict in ("compute", "launch"):
            found |= dict.fromkeys(("predicted_samples_per_second", "predicted_gain"))
            ceiling = "The step's arithmetic could not be counted, so there is no ceiling for its speed."
        found["findings"] = [times, ceiling, next_step]
    return found


def _for_input(options: StoredOptions, means: Means) -> str:
    if options.resident_data:
        return f"--batch_size {2 * options.batch_size}, as the data is on the device and its cost is per batch"
    if means.data_can_be_resident:
        return "--resident_data"
    if options.num_workers < means.cores:
        return f"--num_workers {min(means.cores, max(2, 2 * options.num_workers))}"
    if options.prefetch is False:
        return "--prefetch"
    return "more cores, faster storage or smaller files, as every core already has a loader worker"


def _for_communication(options: StoredOptions) -> str:
    if options.sync == "allreduce":
        return "--sync fp16, which sends half the bytes; `doctor --backend` tests the links"
    return f"--batch_size {2 * options.batch_size}, which sends the same bytes for twice the samples"


def _for_compute(options: StoredOptions, means: Means, use: float) -> str:
    if options.emulate:
        return "--precision fp32, as emulation only costs time"
    if options.stock:
        return "--stock=false"
    if options.precision in ("fp32", "tf32") and means.has_half_hardware:
        return "--precision amp"
    if options.device != "cpu" and not options.compile:
        return "--compile"
    if use < LOW_USE:
        return f"--batch_size {2 * options.batch_size}"
    return "a faster device, or more of them with --backend"
