"""The figures of a result's summary."""

import statistics
from collections.abc import Sequence

import numpy as np

from ignite_bench.results.limits import find_limit, utilisation
from ignite_bench.results.records import Epoch, Summary
from ignite_bench.results.result import RunResult
from ignite_bench.results.stalls import stalled_seconds

PERCENTILES = (50, 90, 95, 99)


def summary_of(result: RunResult, full_epoch_samples: int | None) -> Summary:
    config = result.config
    steps = result.dataset.get("full_epoch_steps", 0)
    if config.get("workload") and result.epochs:  # its units may vary from step to step
        is_whole = any(epoch["steps"] >= steps for epoch in result.epochs)
        units_per_step = sum(epoch["samples"] for epoch in result.epochs) / len(result.step_seconds)
        summary = summarise(result.epochs, result.step_seconds, 0) | {"shortened": not (steps and is_whole)}
        if not is_whole and (rate := summary["samples_per_second"]):
            summary["estimated_full_epoch_seconds"] = steps * units_per_step / rate
    else:
        if full_epoch_samples is None:
            full_epoch_samples = steps * (config.get("global_batch_size") or 0)
        summary = summarise(result.epochs, result.step_seconds, full_epoch_samples)
    summary["peak_memory_bytes"] = None
    if latencies := [seconds for epoch in result.epochs for seconds in epoch.get("latency_seconds", ())]:
        summary["latency_seconds"] = {f"p{share}": float(np.percentile(latencies, share)) for share in PERCENTILES}
    summary |= utilisation(result.arithmetic, summary["samples_per_second"])
    summary |= find_limit(result.epochs, config, result.arithmetic)
    summary["stalled_seconds"] = stalled_seconds(result.step_seconds, result.epochs, config.get("num_workers") or 0)
    if target := config.get("target_accuracy"):
        summary |= time_to_accuracy(result.epochs, target, result.set_up_seconds)
    if result.set_up_seconds is not None and result.epochs and "test_seconds" in result.epochs[-1]:
        summary["total_seconds"] = _seconds_until(result.epochs, result.set_up_seconds)
    if price := config.get("price"):
        rate, seconds = summary["samples_per_second"], summary.get("seconds_to_accuracy")
        summary["cost_per_million_samples"] = price / 3600 * 1e6 / rate if rate else None
        summary["cost_to_accuracy"] = price / 3600 * seconds if seconds else None
    return summary


def summarise(epochs: Sequence[Epoch], step_seconds: Sequence[float], full_epoch_samples: int) -> Summary:
    """`full_epoch_samples` is what one pass over the training set would hold. Without steps, every figure is None."""
    finished = [epoch["seconds"] for epoch in epochs if epoch["complete"]]
    seconds = sum(epoch["seconds"] for epoch in epochs)
    rate = sum(epoch["samples"] for epoch in epochs) / seconds if epochs else None
    shortened = bool(epochs) and all(epoch["samples"] < full_epoch_samples for epoch in epochs)
    return {
        "mean_epoch_seconds": statistics.fmean(finished) if finished else None,
        "stdev_epoch_seconds": statistics.stdev(finished) if len(finished) > 1 else None,
        "shortened": shortened,
        "estimated_full_epoch_seconds": full_epoch_samples / rate if shortened and rate else None,
        "samples_per_second": rate,
        "median_step_seconds": statistics.median(step_seconds) if epochs else None,
        "p95_step_seconds": float(np.percentile(step_seconds, 95)) if epochs else None,
    }


def reaches(epoch: Epoch, accuracy: float | None) -> bool:
    return accuracy is not None and ((epoch.get("test") or {}).get("accuracy") or 0) >= accuracy


def time_to_accuracy(epochs: Sequence[Epoch], accuracy: float, set_up_seconds: float | None = None) -> Summary:
    count = next((number for number, epoch in enumerate(epochs, 1) if reaches(epoch, accuracy)), None)
    seconds = _seconds_until(epochs[:count], set_up_seconds) if count else None
    return {"seconds_to_accuracy": seconds, "epochs_to_accuracy": count}


def _seconds_until(epochs: Sequence[Epoch], set_up_seconds: float | None) -> float:
    """Measured training time. A recipe that times its set-up also counts the last evaluation."""
    training = sum(epoch["seconds"] for epoch in epochs)
    return training if set_up_seconds is None else set_up_seconds + training + epochs[-1].get("test_seconds", 0)
