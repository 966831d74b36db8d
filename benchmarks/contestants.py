"""One run of ignite_bench or of a plain loop in a fresh process, and the figures that the tables need from it."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ignite_bench.records.command_line import as_typed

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
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "result.json")
            line = [sys.executable, "-m", "ignite_bench", "run", "--quiet", f"--seed={seed}", f"--output={path}"]
            line += [f"--{name}={as_typed(value)}" for name, value in self.options.items() if value is not None]
            subprocess.run(line, stdout=subprocess.DEVNULL, timeout=timeout, check=False)
            result = json.loads(path.read_text()) if path.exists() else {"status": "failed"}
        if result["status"] != "completed":
            return {"status": result["status"]}
        figures = {name: result["summary"].get(name) for name in ("samples_per_second", "peak_memory_bytes")}
        figures |= {name: result["summary"].get(name) for name in ("sync_bytes_per_step", "mfu", "limited_by")}
        figures |= {name: result.get(name) for name in ("status", "emulated", "phases")}
        figures["accuracy"] = result["metrics"].get("test", {}).get("accuracy")
        figures["diagnosis"] = {k: v for k, v in result.get("diagnosis", {}).items() if k != "findings"}
        return {name: value for name, value in figures.items() if value not in (None, {})}
