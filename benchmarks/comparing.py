"""The whole `compare` command on 1,000 files of 100 settings, each as long as the default run on all of CIFAR-100.

python benchmarks/comparing.py --output benchmarks/results/comparing.json
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fire
from stored import store

import ignite_bench

EXAMPLE = Path(__file__).parents[1] / "tests/fixtures/result-format-1.json"
STEPS = 1950


def main(output: str | None = None, rounds: int = 3) -> None:
    draws, result, seconds = random.Random(0), ignite_bench.load(EXAMPLE), []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1000):
            result.run_id, result.config["lr"] = str(number), number % 100 / 100
            result.step_seconds, result.step_losses = ([draws.gauss(1, 0.01) for _ in range(STEPS)] for _ in range(2))
            result.summary["samples_per_second"] = draws.gauss(100, 1)
            result.save(f"{folder}/{number}.json")
        for _ in range(rounds):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "ignite_bench", "compare", folder], stdout=subprocess.DEVNULL, check=True
            )
            seconds.append(time.perf_counter() - start)
    print(seconds)
    store(output, {"seconds": seconds}, on_cpu=True)


if __name__ == "__main__":
    fire.Fire(main)
