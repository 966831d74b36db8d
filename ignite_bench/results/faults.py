"""The notices that follow from a result's own figures. They are derived anew for each state of a run."""

from collections.abc import Iterator

from ignite_bench.results.notices import notice
from ignite_bench.results.records import GpuReport, Notice
from ignite_bench.results.result import RunResult
from ignite_bench.results.stragglers import straggler_notices

MANY_SKIPPED_STEPS = 0.1
POWER_CAP = "power cap"  # a busy GPU is normally at it
FAULT_READINGS = ("other_processes", "uncorrected_ecc_errors", "corrected_ecc_errors")


def find_faults(result: RunResult, counted_steps: int) -> Iterator[Notice]:
    yield from straggler_notices(result.ranks)
    if lost := result.summary["stalled_seconds"]:
        seconds, samples = sum(result.step_seconds), sum(epoch["samples"] for epoch in result.epochs)
        yield notice(
            "stall", seconds=lost, share=lost / seconds, rate=samples / seconds, rate_without=samples / (seconds - lost)
        )
    if operators := result.arithmetic and result.arithmetic.get("uncounted_operators"):
        yield notice("uncounted_operators", operators=operators)
    if empty := [split for split, scores in result.metrics.items() if not scores["samples"]]:
        yield notice("nothing_evaluated", splits=empty)
    for gpu in result.telemetry:
        others, uncorrected, corrected = (gpu["samples"].get(name, [0]) for name in FAULT_READINGS)
        if reasons := [reason for reason in gpu["throttle_reasons"] if reason != POWER_CAP]:
            yield notice("gpu_throttled", rank=gpu["rank"], reasons=reasons)
        if any(others):
            yield notice("gpu_shared", rank=gpu["rank"], others=max(others))
        if any(uncorrected):
            yield notice("uncorrected_ecc", rank=gpu["rank"], errors=max(uncorrected))
        if corrected[-1] > corrected[0]:
            yield notice("corrected_ecc", rank=gpu["rank"], errors=corrected[-1] - corrected[0])
    if result.skipped_steps > MANY_SKIPPED_STEPS * counted_steps:
        yield notice("skipped_steps", skipped=result.skipped_steps, steps=counted_steps)


def only_faults(gpu: GpuReport) -> GpuReport:
    """Without the readings that no notice can come from."""
    return gpu | {
        "samples": {name: each for name, each in gpu["samples"].items() if name in FAULT_READINGS and any(each)}
    }


def without_shared_readings(gpu: GpuReport) -> GpuReport:
    """For a run that takes turns: the others are on its GPU by design, and their energy cannot be told from its own."""
    samples = {name: each for name, each in gpu["samples"].items() if name != "other_processes"}
    return gpu | {"samples": samples, "joules_per_image": None, "energy_from": None}
