"""Indexing class folders of ImageNet's size, and what the loader's workers then hold.

python benchmarks/indexing.py SCRATCH_FOLDER --output benchmarks/results/indexing.json
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fire
import psutil
import torch
from PIL import Image
from stored import store

from ignite_bench import RunConfig
from ignite_bench.handlers.memory import PeakMemory
from ignite_bench.machine.cgroups import usable_cores
from ignite_bench.machine.resources import RankShare
from ignite_bench.runner.resolution import resolve
from ignite_bench.workloads.feed import Feed

CLASSES = 1000
SIZES = (130_000, 1_300_000)
MIB = 2**20


def write_tree(root: Path, files: int) -> None:
    """Hard links with ImageNet's names, so that it takes little room."""
    for label in range(CLASSES):
        folder = root / "train" / f"n{label:08}"
        folder.mkdir(parents=True)
        Image.new("RGB", (120, 100)).save(first := folder / f"{folder.name}_0.JPEG")
        for number in range(1, files // CLASSES):
            os.link(first, f"{folder}/{folder.name}_{number}.JPEG")


def one(folder: str) -> dict[str, float]:
    device = torch.device("cpu")
    asked = RunConfig(dataset_path=folder, batch_size=8, num_workers=2)
    memory, before = PeakMemory(device), psutil.Process().memory_info().rss
    with memory.watch():
        start = time.perf_counter()
        settings, workload = resolve(asked, RankShare(device, usable_cores()))
        seconds = time.perf_counter() - start
    feed = Feed(workload, settings, device, rank=0)
    next(iter(feed))
    feed.source.settle()
    worker = max(child.memory_info().rss for child in psutil.Process().children())
    feed.close()
    return {"seconds": seconds, "index_mib": (memory.bytes - before) / MIB, "worker_mib": worker / MIB}


def main(folder: str, output: str | None = None, rounds: int = 3, measure: bool = False) -> None:
    if measure:
        print(json.dumps(one(str(folder))))
        return
    runs: dict[int, list[dict[str, float]]] = {files: [] for files in SIZES}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for files in SIZES:
            write_tree(Path(scratch, f"tree-{files}"), files)
        for files in SIZES * rounds:
            command = [sys.executable, __file__, f"{scratch}/tree-{files}", "--measure"]
            runs[files].append(json.loads(subprocess.check_output(command)))
    print(runs)
    store(output, {"runs": runs}, on_cpu=True)


if __name__ == "__main__":
    fire.Fire(main)
