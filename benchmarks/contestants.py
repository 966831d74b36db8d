"""Runs of ignite_bench or of a plain loop in fresh processes, and the figures that the tables need from them."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ignite_bench import RunConfig
from ignite_bench.experiments.trials import Trial, run_trial
from ignite_bench.experiments.turns import take_turns

Figures = dict[str, Any]
FROM_THE_SUMMARY = (
    "samples_per_second",
    "peak_memory_bytes",
    "sync_bytes_per_step",
    "mfu",
    "limited_by",
    "total_seconds",
)


@dataclass(frozen=True)
class Baseline:
    options: dict[str, object]
    script: str = "baseline.py"

    def run(self, seed: int, timeout: float | None = None, **control: Any) -> Figures:
        line = [sys.executable, Path(__file__).with_name(self.script), f"--seed={seed}"]
        line += [f"--{name}={value}" for name, value in self.options.items()]
        line += [f"--progress_file={control['turns'].progress_file}"] if control else []
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, start_new_session=bool(control)) as process:
            try:
                if control:
                    control["started"]([process.pid])
                output, _ = process.communicate(timeout=timeout)
            finally:
                process.kill()
        return {"status": "failed"} if process.returncode else {"status": "completed"} | json.loads(output)


@dataclass(frozen=True)
class Ours:
    options: dict[str, object]

    def run(self, seed: int, timeout: float | None = None, **control: Any) -> Figures:
        deadline = time.monotonic() + (timeout or math.inf)
        result = run_trial(Trial(RunConfig(seed=seed, **self.options)), **control | {"deadline": deadline}).to_dict()
        if result["status"] != "completed":
            print(f"Error: {result['error']}", file=sys.stderr)
            return {"status": "out of time" if time.monotonic() > deadline else result["status"]}
        figures = {name: result["summary"].get(name) for name in FROM_THE_SUMMARY}
        figures |= {name: result.get(name) for name in ("status", "emulated", "phases")}
        figures["accuracy"] = result["metrics"].get("test", {}).get("accuracy")
        figures["diagnosis"] = {k: v for k, v in result.get("diagnosis", {}).items() if k != "findings"}
        return {name: value for name, value in figures.items() if value not in (None, {})}


def in_turns(sides: Mapping[str, Baseline | Ours], seed: int) -> dict[str, Any]:
    """All are alive together, and one at a time takes a step."""
    trials = [Trial(RunConfig(), name) for name in sides]
    figures = take_turns(trials, run=lambda trial, **control: sides[trial.label].run(seed, **control))
    return dict(zip(sides, figures, strict=True))
