"""One run of ignite_bench or of a plain loop in a fresh process, and the figures that the tables need from it."""

import json
import math
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ignite_bench import RunConfig
from ignite_bench.experiments.trials import Trial, run_trial

Figures = dict[str, Any]


@dataclass(frozen=True)
class Baseline:
    options: dict[str, object]
    script: str = "baseline.py"

    def run(self, seed: int, timeout: float | None = None) -> Figures:
        line = [sys.executable, Path(__file__).with_name(self.script), f"--seed={seed}"]
        line += [f"--{name}={value}" for name, value in self.options.items()]
        done = subprocess.run(line, stdout=subprocess.PIPE, text=True, timeout=timeout, check=False)
        return {"status": "failed"} if done.returncode else {"status": "completed"} | json.loads(done.stdout)


@dataclass(frozen=True)
class Ours:
    options: dict[str, object]

    def run(self, seed: int, timeout: float | None = None) -> Figures:
        deadline = time.monotonic() + (timeout or math.inf)
        result = run_trial(Trial(RunConfig(seed=seed, **self.options)), deadline=deadline).to_dict()
        if result["status"] != "completed":
            print(f"Error: {result['error']}", file=sys.stderr)
            return {"status": "out of time" if time.monotonic() > deadline else result["status"]}
        figures = {name: result["summary"].get(name) for name in ("samples_per_second", "peak_memory_bytes")}
        figures |= {name: result["summary"].get(name) for name in ("sync_bytes_per_step", "mfu", "limited_by")}
        figures |= {name: result.get(name) for name in ("status", "emulated", "phases")}
        figures["accuracy"] = result["metrics"].get("test", {}).get("accuracy")
        figures["diagnosis"] = {k: v for k, v in result.get("diagnosis", {}).items() if k != "findings"}
        return {name: value for name, value in figures.items() if value not in (None, {})}
