"""Every GPU figure, within a time limit. `make gpu-suite` runs it; --short is a small version that a CPU can run.

python benchmarks/gpu_suite.py --output benchmarks/results/gpu.json
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import fire
import torch
from contestants import Baseline, Figures, Ours
from race import BRIEF, FIXED_BATCH, Sides
from stored import in_turn, store

from ignite_bench.devices import has_half_hardware, has_tf32

BYTES_PER_COMPILING_RUN = 8 * 2**30


def plan(device: torch.device, short: bool) -> Sides:
    """By workload, precision and side, the most wanted first."""
    steps, warmup_steps, workers = (2, 1, 0) if short else (100, 10, min(8, len(os.sched_getaffinity(0))))
    workloads = {
        "wide_resnet50_2": (BRIEF, {"num_workers": workers}),
        "resnet50": (FIXED_BATCH, {"model": "resnet50", "batch_size": 32, "fixed_batch": True}),
    }
    precisions = ["fp32", *["tf32"] * has_tf32(device), "amp-fp16"]
    precisions += ["amp-bf16"] * has_half_hardware(device, "bfloat16")
    if short:
        small = {"model": "squeezenet1_1", "batch_size": 4}
        workloads, precisions = {"squeezenet1_1": (BRIEF | small, small)}, ["fp32"]
    eager: Sides = {}
    compiled: Sides = {}
    ranked: Sides = {}
    for name, (options, plain) in workloads.items():
        for precision in precisions:
            shared = {"precision": precision, "warmup_steps": warmup_steps}
            ours, label = options | shared | {"epoch_length": steps}, f"{name}, {precision}"
            eager[f"{label}: baseline"] = Baseline(plain | shared | {"steps": steps})
            eager[f"{label}: --stock"] = Ours(ours | {"stock": True, "num_workers": plain.get("num_workers")})
            eager[f"{label}: default"] = Ours(ours)
            if not short:
                compiled[f"{label}: --compile"] = Ours(ours | {"compile": True})
        backend, counts = ("nccl", range(1, torch.cuda.device_count() + 1)) if device.type == "cuda" else ("gloo", [2])
        for count in counts:  # at the last precision; an epoch of generated data has 24 steps on 8 GPUs
            length = {"epoch_length": min(steps, 50_000 // (256 * count))}
            ranked[f"{label}: {backend} x {count}"] = Ours(
                ours | length | {"backend": backend, "nproc_per_node": count}
            )
    return eager | ranked | compiled


def fill_compile_cache(compiled: Sides, deadline: float) -> None:
    """Several at once and untimed, as compiling takes longer than measuring."""
    at_once = min(torch.cuda.mem_get_info()[0] // BYTES_PER_COMPILING_RUN, len(os.sched_getaffinity(0)) // 2)
    halfway = (time.monotonic() + deadline) / 2
    with ThreadPoolExecutor(max(at_once, 1)) as pool:
        list(pool.map(lambda side: run_before(halfway, side, seed=0), compiled.values()))


def order(sides: Sides, rounds: int) -> list[tuple[int, str]]:
    """After the first round, the sides of a workload stay together, so that a round cut short still gives ratios."""
    workloads = list(dict.fromkeys(name.partition(": ")[0] for name in sides))
    later = [(number, name) for number, name in in_turn(sides, rounds) if number > 0]
    later.sort(key=lambda run: (run[0], workloads.index(run[1].partition(": ")[0])))
    return [(0, name) for name in sides] + later


def run_before(deadline: float, side: Baseline | Ours, seed: int) -> Figures:
    with suppress(subprocess.TimeoutExpired):
        if (seconds := deadline - time.monotonic()) > 0:
            return side.run(seed, timeout=seconds)
    return {"status": "out of time"}


def main(output: str | None = None, minutes: float = 9.5, rounds: int = 3, short: bool = False) -> None:
    """Rounds go on until the time is up. It takes two for an interval, so give it more minutes where you can."""
    deadline = time.monotonic() + 60 * minutes
    if not (short or torch.cuda.is_available()):
        sys.exit("PyTorch finds no GPU. Add --short to try the script on a CPU.")
    sides = plan(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"), short)
    runs: dict[str, list[Figures]] = {name: [{"status": "out of time"} for _ in range(rounds)] for name in sides}
    compiled = {name: side for name, side in sides.items() if side.options.get("compile")}
    for number, name in order(sides, rounds):
        if number == 0 and name == next(iter(compiled), None):
            fill_compile_cache(compiled, deadline)
        runs[name][number] = figures = run_before(deadline, sides[name], seed=number)
        print(f"round {number + 1}, {name}: {figures.get('samples_per_second', figures['status'])}", flush=True)
        if figures["status"] != "out of time":
            store(output, {"runs": runs})
    if {run["status"] for side in runs.values() for run in side} - {"out of time"} != {"completed"}:
        sys.exit("Some runs failed, or none had the time to complete.")


if __name__ == "__main__":
    fire.Fire(main)
