"""Our default against the fastest of four peer settings, in turns. Run nothing else meanwhile.

python benchmarks/peers.py PATH/cifar-100-python --output benchmarks/results/peers.json
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import fire
import torch
from contestants import Baseline, Ours, in_turns
from race import FIXED_BATCH
from stored import store

from ignite_bench.machine.devices import has_half_hardware

HEAT_STEPS, STEPS = 3, 20
WITH_HEAP = "plain loop with our heap setting"


class Work(NamedTuple):
    model: str
    image_size: int
    batch_size: int
    precision: str

    def ours(self, path: str, steps: int) -> Ours:
        if self.image_size == 224:
            length = FIXED_BATCH | {"epoch_length": steps}
        else:  # in two epochs, as the subset holds only 19 batches
            length = {"dataset_path": path, "epoch_length": steps // 2, "max_epochs": 2, "evaluate": "none"}
        return Ours(self._asdict() | length | {"device": "cpu"})

    def plain(self, path: str, steps: int, channels_last: bool, script: str = "baseline.py") -> Baseline:
        data = {"fixed_batch": True} if self.image_size == 224 else {"folder": path}
        return Baseline(self._shared(steps, channels_last) | data, script)

    def peers(self, path: str, steps: int) -> dict[str, Baseline]:
        shape = {"image_size": self.image_size, "num_classes": 1000 if self.image_size == 224 else 100}
        sides = {}
        for words, channels_last in (("", False), (", channels-last", True)):
            sides[f"plain loop{words}"] = self.plain(path, steps, channels_last)
            sides[f"timm's way{words}"] = Baseline(self._shared(steps, channels_last) | shape, "timm_loop.py")
        return sides

    def _shared(self, steps: int, channels_last: bool) -> dict[str, object]:
        options = {name: getattr(self, name) for name in ("model", "batch_size", "precision")}
        return options | {"steps": steps, "warmup_steps": 2, "channels_last": channels_last}


WORKS = {
    "wide_resnet50_2, 32 px, batch 256, fp32": Work("wide_resnet50_2", 32, 256, "fp32"),
    "wide_resnet50_2, 32 px, batch 256, bf16": Work("wide_resnet50_2", 32, 256, "amp-bf16"),
    "resnet50, 224 px, batch 32, bf16": Work("resnet50", 224, 32, "amp-bf16"),
}


def native_works() -> dict[str, Work]:
    has_bf16 = has_half_hardware(torch.device("cpu"), "bfloat16")
    return {name: work for name, work in WORKS.items() if has_bf16 or work.precision == "fp32"}


def raced(sides: dict[str, Any], seed: int) -> dict[str, Any]:
    runs = in_turns(sides, seed)
    if failed := [side for side, run in runs.items() if run["status"] != "completed"]:
        sys.exit(f"{failed[0]} failed.")
    print({side: round(run["samples_per_second"], 1) for side, run in runs.items()}, flush=True)
    return runs


def main(path: str, output: str | None = None, rounds: int = 3, go_on: bool = False) -> None:
    """--go_on keeps the rounds that the output holds."""
    figures = json.loads(Path(output).read_text())["works"] if go_on and output else {}
    for number in range(rounds):
        for name, work in native_works().items():
            if name not in figures:
                figures[name] = {"heat": raced(work.peers(str(path), HEAT_STEPS), seed=0), "rounds": []}
            heat = figures[name]["heat"]
            fastest = max(heat, key=lambda side, heat=heat: heat[side]["samples_per_second"])
            if len(figures[name]["rounds"]) == number:
                sides = {
                    fastest: work.peers(str(path), STEPS)[fastest],
                    WITH_HEAP: work.plain(str(path), STEPS, "channels-last" in fastest, "baseline_with_heap.py"),
                    "default": work.ours(str(path), STEPS),
                }
                figures[name]["rounds"].append(raced(sides, seed=number))
                store(output, {"works": figures}, on_cpu=True)


if __name__ == "__main__":
    fire.Fire(main)
