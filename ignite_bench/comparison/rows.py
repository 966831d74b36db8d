"""The figures of each side, against the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ignite_bench.comparison.differences import labels
from ignite_bench.comparison.intervals import Estimate, difference, geometric_mean, mean, ratio
from ignite_bench.comparison.scaling import Scaling, find_scaling
from ignite_bench.comparison.sides import Side, baseline_of, repeat_command
from ignite_bench.results.records import Record

NO_DIFFERENCE = "no significant difference"


@dataclass(frozen=True, kw_only=True)
class Row:
    number: int
    label: str
    side: Side
    is_baseline: bool
    speed: Estimate | None  # images per second
    speed_up: Estimate | None  # None for the baseline
    epoch_seconds: float | None
    peak_memory_bytes: float | None
    accuracy: float | None
    accuracy_change: Estimate | None
    scaling: Scaling | None

    @property
    def command(self) -> str | None:
        return repeat_command(self.side.typical, with_seed=not self.side.typical.sweep or "seed" in self.side.swept)

    def to_dict(self) -> Record:
        side = self.side
        return {
            "setting": self.label,
            **{name: side.typical.config.get(name) for name in ("model", "precision", "dataset_path", "batch_size")},
            "ranks": side.typical.world_size,
            "hardware": side.machine["hardware"],
            "runs": len(side.timed),
            "status": ", ".join(side.mishaps) or "completed",
            "caveats": ", ".join(side.caveats),
            "mean_epoch_seconds": self.epoch_seconds,
            **_with_ends("samples_per_second", self.speed),
            **_with_ends("speed_up", Estimate(1.0) if self.is_baseline and self.speed else self.speed_up),
            "peak_memory_bytes": self.peak_memory_bytes,
            "accuracy": self.accuracy,
            **_with_ends("accuracy_change", self.accuracy_change),
            "seconds_to_accuracy": side.seconds_to_accuracy,
            "scaling": self.scaling and self.scaling.kind,
            **_with_ends("scaling_efficiency", self.scaling.efficiency if self.scaling else None),
            "command": self.command,
        }


def make_rows(sides: Sequence[Side]) -> list[Row]:
    baseline, scaling, rows = baseline_of(sides), find_scaling(sides), []
    for number, (side, label) in enumerate(zip(sides, labels(sides), strict=True), 1):
        is_compared = side is not baseline and side.speeds and baseline.speeds
        epochs = side.summaries("mean_epoch_seconds")
        rows.append(
            Row(
                number=number,
                label=label,
                side=side,
                is_baseline=side is baseline,
                speed=geometric_mean(side.speeds) if side.speeds else None,
                speed_up=ratio(side.speeds, baseline.speeds) if is_compared else None,
                epoch_seconds=geometric_mean(epochs).value if epochs else None,
                peak_memory_bytes=max(side.summaries("peak_memory_bytes"), default=None),
                accuracy=fmean(side.accuracies.values()) if side.accuracies else None,
                accuracy_change=_accuracy_change(side, baseline) if is_compared else None,
                scaling=scaling.get(side),
            )
        )
    return rows


def _accuracy_change(side: Side, baseline: Side) -> Estimate | None:
    """Runs with one seed start from the same weights and see the same batches, so they are paired."""
    own, reference = side.accuracies, baseline.accuracies
    if not own or not reference:
        return None
    if own.keys() == reference.keys():
        return mean([own[seed] - reference[seed] for seed in own])
    return difference(list(own.values()), list(reference.values()))


def _with_ends(name: str, estimate: Estimate | None) -> Record:
    values = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
