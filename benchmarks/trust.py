"""Can `compare` and --diagnose be believed? Run nothing else meanwhile.

python benchmarks/trust.py PATH/cifar-10-batches-py PATH/imagenet/train --output benchmarks/results/trust.json
"""

import tempfile
from pathlib import Path

import fire
import numpy as np
from input_pipeline import linked_many_times
from stored import store
from torch import nn

import ignite_bench
from ignite_bench.comparison.intervals import ratio

SMALL = {"model": "shufflenet_v2_x0_5", "batch_size": 16, "max_epochs": 1, "epoch_length": 25, "evaluate": "none"}
SMALL |= {"turns": False}  # turns.py checks sweeps that take turns
NOISES = ((0.03, 0.03), (0.01, 0.03), (0.1, 0.01))
SIMULATIONS = 20_000


def coverage(noise: float, other_noise: float) -> float:
    draws = np.random.default_rng(0)
    new, base = (speed * draws.normal(1, sd, (SIMULATIONS, 3)) for speed, sd in ((130, noise), (100, other_noise)))
    return 1 - float(np.mean([ratio(a, b).excludes(1.3) for a, b in zip(new.tolist(), base.tolist(), strict=True)]))


def interval(comparison: ignite_bench.Comparison) -> list[float]:
    row = comparison.to_dicts()[1]
    print(comparison.verdict, flush=True)
    return [row["speed_up"], row["speed_up_low"], row["speed_up_high"]]


def with_itself(cifar: Path, scratch: Path) -> list[float]:
    """Two names for one folder make two sides."""
    if not (twin := scratch / "twin").exists():
        twin.symlink_to(cifar.resolve())
    return interval(ignite_bench.sweep([cifar, twin], quiet=True, **SMALL))


def light_model(num_classes: int) -> nn.Module:
    layers = [nn.Conv2d(3, 64, 8, stride=8), nn.ReLU(), nn.Conv2d(64, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32, num_classes))


def slow_loader(photos: Path) -> dict[str, object]:
    """The prediction from JPEGs decoded without workers, and the truth from a run that has no loader."""
    shared = {"model": light_model, "batch_size": 32, "num_classes": 10, "max_epochs": 1, "lr": 0.01, "quiet": True}
    slow = ignite_bench.run(photos, num_workers=0, diagnose=True, momentum=0.9, **shared)
    free = ignite_bench.run(recipe="synthetic-resnet50", phases=False, **shared)
    gain = free.summary["samples_per_second"] / slow.summary["samples_per_second"]
    return {"verdict": slow.diagnosis["verdict"], "predicted": slow.diagnosis["predicted_gain"], "measured": gain}


def main(cifar: str, photos: str, output: str | None = None, comparisons: int = 10) -> None:
    figures: dict[str, object] = {"coverage": [[*noises, coverage(*noises)] for noises in NOISES]}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        figures["stock"] = interval(ignite_bench.sweep(str(cifar), stock=[True, False], quiet=True, **SMALL))
        (scratch / "photos").mkdir()
        many_photos = linked_many_times(Path(photos), scratch / "photos")
        figures["slow_loader"] = [slow_loader(many_photos) for _ in range(3)]
        print(figures, flush=True)
        figures["with_itself"] = [with_itself(Path(cifar), scratch) for _ in range(comparisons)]
    store(output, figures)


if __name__ == "__main__":
    fire.Fire(main)
